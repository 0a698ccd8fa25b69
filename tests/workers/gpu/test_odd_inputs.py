"""Requests of odd sizes, at random places in the arena, under CUDA's rules: real or dry."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from benchmarks.exports import write_export
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.ipc.arena import PIECE
from tests.dry_gpu import DryGpu, lack
from tests.graphs import build, constant, node, save, tensor
from tests.serving import outputs_of, serving
from tests.traps import metric
from tests.workers.exported import request_for
from tests.workers.gpu.test_served import post


def write_pooler(path):
    """Images of any size in, and two numbers for each out."""
    nodes = [node("Conv", ["x", "k"], ["c"], strides=[8, 8]), node("GlobalMaxPool", ["c"], ["y"])]
    values = [tensor("x", "FP32", ("n", 3, "h", "w"))], [tensor("y", "FP32", ("n", 2, 1, 1))]
    kernel = constant("k", np.random.default_rng(0).standard_normal((2, 3, 3, 3)))
    return save(build(nodes, *values, [kernel]), path)


class Served:
    def __init__(self, server, paths, computes):
        self.server, self.paths, self.computes = server, paths, computes
        self._sources = {name: onnxruntime.InferenceSession(path) for name, path in paths.items()}

    def ask(self, model, feed):
        """Returns the status, once a 200 has been compared with the CPU's answer."""
        if (reply := post(self.server, model, feed)).status_code == 200:
            self._compare(model, feed, outputs_of(reply))
        return reply.status_code

    def _compare(self, model, feed, answer):
        rows = len(next(iter(feed.values())))
        # The CPU cannot run every model on no rows.
        feed = feed if rows else {n: np.ones((1, *a.shape[1:]), a.dtype) for n, a in feed.items()}
        outputs = self._sources[model].run(list(answer), feed)
        expected = {name: array[:rows] for name, array in zip(answer, outputs, strict=True)}
        assert [a.shape for a in answer.values()] == [a.shape for a in expected.values()]
        assert not self.computes or relative_error(answer, expected) < 1e-2

    def assert_unharmed(self):
        log = self.server.log()
        assert not metric(self.server, "ortserve_worker_restarts_total"), log
        assert "ERROR" not in log and "dropped" not in log and "leaves its" not in log, log


@pytest.fixture(scope="module", params=["dry", pytest.param("cuda", marks=pytest.mark.gpu)])
def served(request, tmp_path_factory):
    folder, dry = tmp_path_factory.mktemp("odd"), request.param == "dry"
    if dry and (problem := lack()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no dry GPU: {problem}")
    paths = {name: write_pooler(folder / name / "model.onnx") for name in ("images", "unbound")}
    paths["texts"] = write_export("roberta", folder)
    (folder / "unbound/model.yaml").write_text("binding: false\n")
    models = [f"{name}={path.parent}" for name, path in paths.items()]
    environment = DryGpu(folder, forms_win=1).environment if dry else {}
    with serving(*models, "--device", "cuda", "--max-body", "64MiB", env=environment) as server:
        yield Served(server, paths, computes=not dry)


def images(*shape, seed=0):
    return {"x": np.random.default_rng(seed).random(shape, np.float32)}


def test_a_request_across_the_edge_of_a_locked_piece_is_answered(served):
    # The first locks a piece. The second has no bucket, so ONNX Runtime copies it.
    for model in ("images", "unbound"):
        assert served.ask("images", images(1, 3, 224, 224)) == 200
        assert served.ask(model, feed := images(32, 3, 232, 232)) == 200
        assert feed["x"].nbytes > PIECE
    served.assert_unharmed()


def test_a_request_with_no_rows_gets_an_answer_with_none(served):
    assert served.ask("texts", request_for(served.paths["texts"], 0, 5)) == 200
    assert served.ask("images", images(0, 3, 20, 20)) == 200
    assert "refused" not in served.server.log()
    served.assert_unharmed()


def test_bad_requests_get_400_and_leave_the_next_one_alone(served):
    path = served.paths["texts"]
    good = request_for(path, 2, 9)
    bad = [
        *(request_for(path, *size) for size in ((2, 0), (0, 0), (1, 600))),
        good | {"input_ids": good["input_ids"] + 10**6},
        good | {"attention_mask": good["attention_mask"][:, :4]},
    ]
    for feed in bad:
        assert (served.ask("texts", feed), served.ask("texts", good)) == (400, 200), feed
    for shape in ((1, 3, 0, 9), (1, 3, 1, 1), (1, 4, 9, 9)):
        assert served.ask("images", images(*shape)) == 400, shape
    served.assert_unharmed()


def test_random_sizes_at_random_offsets_are_all_answered(served):
    def ask(seed):
        rng = np.random.default_rng(seed)
        if seed % 3 == 0:
            rows, length = rng.choice([0, 1, 2, 5]), rng.integers(1, 70)
            feed = request_for(served.paths["texts"], rows, length, seed)
            feed["attention_mask"][:, rng.integers(1, length + 1) :] = 0
            return served.ask("texts", feed)
        sides = rng.choice([(224, 224), (3, 3), *rng.integers(3, 400, (2, 2))])
        rows = rng.integers(0, min(70_000, PIECE // (12 * sides.prod())))
        return served.ask(["images", "unbound"][seed % 3 - 1], images(rows, 3, *sides, seed=seed))

    # Requests that are in flight together push each other through the arena.
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(60))) == [200] * 60
    served.assert_unharmed()
