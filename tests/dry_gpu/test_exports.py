"""Ordinary exports through a real server and the real CUDA provider, with no flags.

A dry GPU's outputs are zeros, so the answers of the same logic are checked on host memory.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import numpy as np
import pytest
import uvloop

from benchmarks.exports import write_export
from benchmarks.fleet import write_fleet
from benchmarks.networks import resnet50
from ortserve.app.bench.generator import LoadPattern, http_request
from ortserve.app.bench.inputs import encode
from ortserve.workers.runners.gpu.overlap import DEPTH
from tests.dry_gpu import DryGpu
from tests.graphs import save, scale, tensor
from tests.serving import MINILM, serving, wait_until
from tests.traps import metric
from tests.workers.exported import request_for
from tests.workers.models import minilm

pytestmark = pytest.mark.timeout(400)
MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    """The models and their rewrites take gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@contextlib.contextmanager
def dry_server(folder, *models, **settings):
    gpu = DryGpu(folder, **settings)
    with serving(*models, env=gpu.environment, wait=False) as server:
        wait_until(server.is_ready, 300)
        yield server, gpu
        assert not gpu.counts()["violations"], server.log()
        assert "\x1b" not in server.log()


def send(server, gpu, model, feed, connections, count):
    """What the device was asked for during these requests, all of which must be answered."""
    url = f"{server.url}/v2/models/{model}/infer"
    requests, before = [http_request(url, *encode(feed, True))], gpu.counts()
    measured = uvloop.run(LoadPattern(url, requests).closed_loop(connections, 120, most=count))
    assert measured.statuses == {200: count}, server.log()
    asked = gpu.counts()
    asked.subtract(before)
    return asked


def assert_replays(server, gpu, model, feed):
    # A new shape waits for the CPU's answers, and runs without a bucket of its own until then.
    wait_until(lambda: send(server, gpu, model, feed, 1, 8)["replays"] == 8)
    # Those replays may be a larger bucket's. Its own is captured once, at a moment that nothing
    # shows, and the checks of that capture can fall into two rounds.
    rounds = [send(server, gpu, model, feed, 1, 20) for _ in range(3)]
    assert sum(asked["captures"] for asked in rounds) <= DEPTH, server.log()
    asked = min(rounds, key=itemgetter("replays", "pageable_copies", "plans", "launches"))
    assert (asked["replays"], asked["pageable_copies"], asked["plans"]) == (20, 0, 0), server.log()
    # A padded request that is too large to be gathered has its rows cleared first.
    assert asked["launches"] <= 20 * len(feed)


@pytest.mark.parametrize("name", ["sst2", "e5", "gpt2", "vit", "mpnet", "roberta"])
def test_steady_traffic_replays_a_graph_with_no_pageable_copy(folder, name):
    path = write_export(name, folder)
    with dry_server(folder, path.parent) as (server, gpu):
        assert_replays(server, gpu, name, request_for(path, 3, 21))
        assert "whole masks" not in server.log() and "dropped" not in server.log()


def test_an_output_whose_size_nobody_foresees_takes_no_pageable_copy(folder):
    """optimum's DINOv2, whose channels are as free as its sides."""
    path = write_export("dinov2", folder)
    feed = {"pixel_values": np.ones((2, 3, 224, 224), np.float32)}
    with dry_server(folder, path.parent) as (server, gpu):
        assert_replays(server, gpu, "dinov2", feed)
        assert " rows of size 3 x 224 x 224," in server.http.get("/status").text


def test_no_family_or_exporter_leaves_a_copy_that_forbids_graphs(folder):
    command = sys.executable, "-m", "tests.dry_gpu.capturable"
    environment = os.environ | DryGpu(folder).environment
    assert subprocess.check_output(command, env=environment, text=True) == ""


def test_the_plain_form_and_rows_padded_on_the_left_get_graphs_too(folder):
    path = write_export("mpnet", folder)
    (path.parent / "model.yaml").write_text("forms: none\n")
    with dry_server(folder, path.parent) as (server, gpu):
        feed = request_for(path, 2, 21)
        feed["attention_mask"][0, :4] = 0
        assert_replays(server, gpu, "mpnet", feed)


def test_slow_plans_neither_mislead_the_scheduler_nor_keep_images_from_graphs(folder):
    path = write_export("resnet", folder)
    with dry_server(folder, path.parent, plan_ms=27) as (server, gpu):
        # Each shape takes 53 plans, and so 1.4 s.
        assert gpu.counts()["plans"] <= 14 * 53
        assert_replays(server, gpu, "resnet", request_for(path, 1, 224))
        assert_replays(server, gpu, "resnet", request_for(path, 1, 100))
        send(server, gpu, "resnet", request_for(path, 1, 224), 64, 3000)
        assert metric(server, "ortserve_batch_rows_count") < 3000 / 4


def test_the_fused_bias_comes_in_while_requests_are_answered(folder):
    path = resnet50(folder / "resnet/model.onnx", side=32, width=8)
    feed = {"pixel_values": np.ones((1, 3, 32, 32), np.float32)}
    # Kernels so slow that no noise can hide the launches that it saves.
    with dry_server(folder, path.parent, slowdown=5, plan_ms=5) as (server, gpu):
        before = send(server, gpu, "resnet", feed, 1, 50)

        def is_fused():
            send(server, gpu, "resnet", feed, 1, 200)
            return "as fast with fused bias" in server.log()

        wait_until(is_fused, 240)
        after = send(server, gpu, "resnet", feed, 1, 50)
        assert after["replays"] == 50 and after["busy_ns"] < 0.8 * before["busy_ns"], server.log()


def test_minilm_holds_little_and_eight_copies_fit_a_small_device(folder):
    with dry_server(folder / "large", MINILM) as (server, gpu):
        assert gpu.counts()["bytes"] <= 1536 * MIB
    (folder / "small").mkdir()
    (folder / "small/cache").symlink_to(folder / "large/cache")
    copies = [f"m{number}={MINILM}" for number in range(8)]
    with dry_server(folder / "small", *copies, memory_gb=8) as (server, gpu):
        for number in range(8):
            assert_replays(server, gpu, f"m{number}", request_for(minilm(), 3, 21))


def test_a_device_too_small_for_a_batch_serves_it_in_smaller_buckets(folder):
    path = write_export("resnet", folder)
    with dry_server(folder, path.parent, memory_gb=0.5) as (server, gpu):
        asked = send(server, gpu, "resnet", request_for(path, 40, 224), 2, 12)
        assert asked["replays"] > 2 * 12


def test_an_input_that_no_node_reads_and_a_closed_binding(folder):
    for name, manifest in (("unread", ""), ("closed", "binding: false\n")):
        model = scale(2)
        model.graph.input.append(tensor("unused", "INT64", ("batch", 4)))
        save(model, folder / name / "model.onnx").with_name("model.yaml").write_text(manifest)
    feed = {"x": np.ones((1, 4), np.float32), "unused": np.ones((1, 4), np.int64)}
    with dry_server(folder, folder / "unread", folder / "closed") as (server, gpu):
        assert_replays(server, gpu, "unread", feed)
        assert not send(server, gpu, "closed", feed, 1, 20)["replays"]


@pytest.mark.parametrize(("slowdown", "idle"), [(0.001, True), (3000, False)])
def test_the_status_tells_the_devices_time_from_the_workers(folder, slowdown, idle):
    path = save(scale(2), folder / "m/model.onnx")
    with dry_server(folder, path.parent, slowdown=slowdown) as (server, gpu):
        send(server, gpu, "m", {"x": np.ones((1, 4), np.float32)}, 16, 3000)
        status = server.http.get("/status").json()
        share = status["recent"]["gpu_busy"] / status["workers"][0]["busy"]
        assert (share < 0.5) == idle
        assert not idle or "Add GPUs" not in status["bottleneck"]["advice"]


def test_models_take_turns_within_their_share_of_the_device_and_spoil_no_capture(folder):
    write_fleet(folder / "fleet", 4, megabytes=16)
    feed = {"x": np.ones((1, 256), np.float32)}
    with dry_server(folder, folder / "fleet", "--model-memory", "50MiB") as (server, gpu):

        def ask(number):
            for rows in (1, 2, 2, 2, 2, 4, 4, 4, 4):
                server.infer(f"m{number}", x=feed["x"].repeat(rows, 0))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(ask, [0, 1, 2, 3] * 3))
        # At most three fit. Together they may have needed one eviction; in turn they need another.
        for number in range(4):
            ask(number)
        assert_replays(server, gpu, "m0", feed)
        (worker,) = server.children("workers")
        assert metric(server, "ortserve_model_evictions_total") >= 2
        counted = metric(server, "ortserve_worker_model_bytes")
        assert gpu.counts(worker.pid)["bytes"] == pytest.approx(counted, abs=4 * MIB)
        assert 30e6 < gpu.counts(worker.pid)["peak_bytes"] < 54 * MIB
