"""The chart's pods on a real kubelet, from the CPU image, asked through the Service."""

import contextlib
import json
import os
from pathlib import Path

import grpc
import numpy as np
import pytest

from tests import graphs, rpc, traps
from tests.bulk.test_command import finished_rows
from tests.deploy.chart import helm
from tests.deploy.kubernetes import apply, get, is_ready, kubectl, metric_of, metrics_adapter, pods
from tests.deploy.programs import run
from tests.deploy.traffic import ask_double, traffic
from tests.generation import REFERENCES, unpack
from tests.serving import ortserve, wait_until

DEPLOYMENT = "deployment/demo-ortserve"
SECONDS = 300
TICKS = 12
TICKER = f"""
import asyncio
from collections.abc import AsyncIterator

async def predict(models, start: int) -> AsyncIterator[float]:
    for number in range(start, start + {TICKS}):
        await asyncio.sleep(0.25)
        yield float((await models["double"](x=[[number] * 4]))["y"][0, 0])
"""


@pytest.fixture(scope="module")
def models():
    folder = Path(os.environ["CLUSTER"], "models")
    graphs.save(graphs.scale(2), folder / "double.onnx")
    traps.write_trap(folder, merged=False)
    unpack("llama", folder)
    (folder / "ticker").mkdir()
    (folder / "ticker/pipeline.py").write_text(TICKER)
    (folder / "broken.onnx").write_text("no model")
    run("chmod", "-R", "a+rX", folder)
    return folder


class Release:
    """The release `demo`, in a namespace of its own."""

    def __init__(self, name, models):
        apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}])
        self.namespace = f"--namespace={name}"
        self.values = {
            "image": {"repository": "localhost/ortserve", "tag": "cpu", "pullPolicy": "Never"},
            "modelVolume": {"hostPath": {"path": str(models)}},
            "resources": {"limits": {"memory": "1Gi"}, "requests": {"cpu": "10m"}},
            "workers": 1,
            "grpc": {"enabled": True},
        }

    def upgrade(self, **values):
        self.values |= values
        helm("upgrade", "--install", "demo", self.namespace, values=self.values)

    def pods(self):
        return pods(self.namespace)

    def settle(self, count, without=()):
        """Waits until `count` pods are ready, and all others have gone."""

        def settled():
            found = self.pods()
            whole = len(found) == count and all(map(is_ready, found.values()))
            return whole and found.keys().isdisjoint(without) and found

        return wait_until(settled, SECONDS)

    def address(self):
        return get("service/demo-ortserve", self.namespace)["spec"]["clusterIP"]


@pytest.fixture
def release(request, models):
    release = Release(request.node.name[:40].replace("_", "-").strip("-"), models)
    yield release
    for name in release.pods():
        with contextlib.suppress(AssertionError):
            print(kubectl("logs", name, release.namespace, "--tail=3"))
    run("helm", "uninstall", "demo", release.namespace)


def events(reply):
    assert reply.status_code == 200, reply.text
    *sent, last = (event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1])
    assert last == "[DONE]", last
    return [json.loads(event) for event in sent]


def ask_ticker(client, number):
    reply = client.post("/v1/models/ticker:predict", json={"instances": [{"start": number}]})
    assert events(reply) == [2 * n for n in range(number, number + TICKS)]
    return "right"


def ask_llama(client, _):
    known = REFERENCES["llama"][0]
    body = {"model": "llama", "prompt": known["prompt"], "max_tokens": len(known["tokens"])}
    reply = client.post("/v1/completions", json=body | {"temperature": 0, "stream": True})
    assert "".join(event["choices"][0]["text"] for event in events(reply)) == known["text"]
    return "right"


def grpc_asker(channel, streamed):
    stub = rpc.stub(channel)

    def ask(_, number):
        message = rpc.request("double", x=np.full((1, 4), number, np.float32))
        if streamed:
            parts = list(stub.ModelStreamInfer(iter([message] * 3), timeout=60))
            assert [part.error_message for part in parts] == [""] * 3
            replies = [part.infer_response for part in parts]
        else:
            replies = [stub.ModelInfer(message, timeout=60)]
        assert all(rpc.arrays(reply)["y"].tolist() == [[2 * number] * 4] for reply in replies)
        return "right"

    return ask


@contextlib.contextmanager
def nothing_lost(release):
    """Clients of every kind, which keep their connections and never retry."""
    address = release.address()
    with contextlib.ExitStack() as stack:
        unary, streaming = (
            stack.enter_context(grpc.insecure_channel(f"{address}:8001", rpc.OWN_CONNECTION))
            for _ in range(2)
        )
        kinds = {
            "HTTP": (ask_double, 4, 0.1),
            "HTTP, with pauses": (ask_double, 4, 2),
            "3 s streams": (ask_ticker, 4, 0),
            "generated streams": (ask_llama, 2, 1),
            "gRPC": (grpc_asker(unary, streamed=False), 1, 0.1),
            "gRPC streams": (grpc_asker(streaming, streamed=True), 1, 0.2),
        }
        seen = {
            kind: stack.enter_context(traffic(f"http://{address}", ask, clients=count, pause=pause))
            for kind, (ask, count, pause) in kinds.items()
        }
        yield
    print("", *(f"{kind}: {dict(outcomes)}" for kind, outcomes in seen.items()), sep="\n")
    assert all(set(outcomes) == {"right"} for outcomes in seen.values())


SERVED = ["/models/double.onnx", "/models/ticker", "/models/llama"]


def test_an_upgrade_a_deleted_pod_and_scaling_down_lose_no_request(release):
    release.upgrade(models=SERVED)
    first = release.settle(2)
    with nothing_lost(release):
        release.upgrade(podLabels={"step": "second"})
        second = release.settle(2, without=first)
        busiest = max(second, key=lambda name: metric_of(second[name], "ortserve_requests_total"))
        kubectl("delete", "pod", busiest, release.namespace, "--wait=false")
        third = release.settle(2, without=[busiest])
        # Kubernetes would remove the newest, to which no client has had to move.
        [older] = third.keys() & second.keys()
        cheapest = "controller.kubernetes.io/pod-deletion-cost=-1"
        kubectl("annotate", "pod", older, release.namespace, cheapest)
        release.upgrade(server={"replicas": 1})
        release.settle(1, without=[older])


def test_a_bad_version_stalls_its_rollout_while_the_old_pod_serves(release):
    release.upgrade(models=SERVED, server={"replicas": 1})
    good = release.settle(1)

    def failure():
        new = [pod for name, pod in release.pods().items() if name not in good]
        assert not any(map(is_ready, new))
        states = (each for pod in new for each in pod["status"].get("containerStatuses", []))
        return next((each["lastState"].get("terminated") for each in states), None)

    with nothing_lost(release):
        release.upgrade(models=[*SERVED, "/models/broken.onnx"])
        assert "broken" in wait_until(failure, SECONDS)["message"]
        with pytest.raises(AssertionError, match="timed out"):
            kubectl("rollout", "status", DEPLOYMENT, release.namespace, "--timeout=3s")
        run("helm", "rollback", "demo", release.namespace)
        assert release.settle(1).keys() == good.keys()


def ask_slowly(client, number):
    traps.assert_right(traps.post(client, number, traps.SLOW), number)
    return "right"


def test_the_autoscaler_adds_a_pod_for_the_load_and_removes_it(release, tmp_path):
    scaling = {"kind": "hpa", "minReplicas": 1, "maxReplicas": 2, "scaleDownSeconds": 10}
    with metrics_adapter(tmp_path) as adapter:
        release.upgrade(models=[*SERVED, "/models/trap"], autoscaling=scaling)
        release.settle(1)
        with nothing_lost(release):
            wait_until(lambda: len(adapter.loads) > 2, SECONDS)
            assert len(release.pods()) == 1, adapter.loads
            with traffic(f"http://{release.address()}", ask_slowly, clients=2, pause=0) as seen:
                both = release.settle(2)
                release.upgrade(service={"annotations": {"step": "second"}})
                assert release.pods().keys() == both.keys()
            release.settle(1)
    print(f"ortserve_load from {min(adapter.loads):.2f} to {max(adapter.loads):.2f}; {dict(seen)}")
    assert set(seen) == {"right"}


def test_the_bulk_job_gives_one_machines_output_though_a_pod_is_killed(release, models, tmp_path):
    data = models.with_name("data")
    data.mkdir()
    data.chmod(0o777)
    rows = ({"x": [n, 1, 2, 3], "code": [traps.SLOW // 10]} for n in range(400))
    (data / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    bulk = {"enabled": True, "volume": {"hostPath": {"path": str(data)}}, "shards": 2}
    bulk |= {"input": "rows.jsonl", "output": "answers.jsonl"}
    release.upgrade(models=["/models/trap"], server={"enabled": False}, bulk=bulk)
    finish = ("wait", "jobs", "--all", release.namespace, "--for=condition=Complete")

    def first_shard():
        statuses = (pod["status"] for name, pod in release.pods().items() if "-0-" in name)
        running = [status for status in statuses if status["phase"] == "Running"]
        return running and running[0]["containerStatuses"][0]["containerID"].partition("//")[2]

    container = wait_until(first_shard, SECONDS)
    wait_until(lambda: finished_rows(data / "answers.shard-00000-of-00002.jsonl"), SECONDS)
    run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container)
    kubectl(*finish, f"--timeout={SECONDS}s")
    phases = sorted(pod["status"]["phase"] for pod in release.pods().values())
    assert phases == ["Failed", "Succeeded", "Succeeded"]
    logs = (kubectl("logs", name, release.namespace) for name in release.pods())
    assert any("were done before" in log for log in logs)

    release.upgrade(bulk=bulk | {"merge": True})
    kubectl(*finish, f"--timeout={SECONDS}s")
    alone = tmp_path / "alone.jsonl"
    done = ortserve("predict", models / "trap", "--input", data / "rows.jsonl", "--output", alone)
    assert done.returncode == 0, done.stderr
    assert (data / "answers.jsonl").read_bytes() == alone.read_bytes()
    assert len(alone.read_text().splitlines()) == 400
