"""Two replicas behind haproxy, with the configuration in deploy/."""

import contextlib
import os
import re

from tests import graphs
from tests.deploy.programs import ROOT, answers, running
from tests.deploy.traffic import ask_double, traffic
from tests.serving import free_port, serving, wait_until

RESTARTS = 4


def answered_by(replica):
    found = re.search(r'outcome="ok"} (\S+)', replica.http.get("/metrics").text)
    return float(found[1]) if found else 0


def test_replicas_restarted_in_turn_under_load_fail_no_request(tmp_path):
    model = graphs.save(graphs.scale(2), tmp_path / "double.onnx")
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(model)) for _ in range(2)]
        ports = {
            "LISTEN": free_port(),
            "REPLICA_A": replicas[0].port,
            "REPLICA_B": replicas[1].port,
        }
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        command = ("haproxy", "-db", "-f", ROOT / "deploy/haproxy.cfg")
        stack.enter_context(running(*command, log=tmp_path / "log", env=os.environ | addresses))
        url = f"http://{addresses['LISTEN']}"
        wait_until(lambda: answers(f"{url}/v2/health/ready"))
        with traffic(url, ask_double, clients=16, pause=0.03) as seen:
            for turn in range(RESTARTS):
                wait_until(lambda: all(answered_by(replica) > 200 for replica in replicas))
                old = replicas[turn % 2]
                old.process.terminate()
                assert old.process.wait(60) == 0, old.log()
                replicas[turn % 2] = stack.enter_context(serving(model, port=old.port))
            wait_until(lambda: all(answered_by(replica) > 200 for replica in replicas))
    print(f"\n{RESTARTS} restarts: {dict(seen)}")
    assert set(seen) == {"right"}
