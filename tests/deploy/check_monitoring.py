"""A real Prometheus, scraping the keyless port of a server that has an API key."""

import math
import re
import time

import httpx
import pytest
import yaml

from tests.deploy.programs import answers, run, running
from tests.deploy.queries import ALERTS, dashboard_queries
from tests.deploy.traffic import traffic
from tests.serving import MINILM, free_port, serving, wait_until


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def server(metrics_port):
    flags = ("--api-key=sesame", "--model-memory=2GiB", f"--metrics-port={metrics_port}")
    with serving(f"minilm={MINILM}", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def query(server, metrics_port, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    # The rules' unit tests cover how long each alert waits.
    (folder / "alerts.yaml").write_text(re.sub(r"for: \d+m", "for: 5s", ALERTS.read_text()))
    targets = [{"targets": [f"127.0.0.1:{metrics_port}"]}]
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": "ortserve", "static_configs": targets}],
    }
    (folder / "prometheus.yaml").write_text(yaml.dump(configuration))

    def query(text):
        url = f"http://{address}/api/v1/query"
        reply = httpx.get(url, params={"query": text}, trust_env=False).raise_for_status()
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    flags += [f"--web.listen-address={address}"]
    with running("prometheus", *flags, log=folder / "log", cwd=folder):
        wait_until(lambda: answers(f"http://{address}/-/ready"))
        wait_until(lambda: query("up") == [1])
        yield query


def embed(texts, words, deadline_ms):
    body = {"model": "minilm", "input": ["word " * words] * texts}
    headers = {"Authorization": "Bearer sesame", "X-Deadline-Ms": str(deadline_ms)}
    return lambda client, _: client.post("/v1/embeddings", json=body, headers=headers).status_code


def firing(query, alert):
    time.sleep(0.5)
    return query(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')


def test_under_light_load_every_panel_has_data_and_nothing_is_overloaded(server, query):
    with traffic(server.url, embed(1, 5, 30_000), clients=1, pause=0.3) as seen:
        time.sleep(10)
        asked = [pair for pair in dashboard_queries() if "ortserve_gpu_" not in pair[1]]
        for title, text in asked:
            values = query(text)
            assert values and all(map(math.isfinite, values)), f"{title}: {text} gave {values}"
    assert set(seen) == {200}
    assert not query('ALERTS{alertname=~"OrtserveOverloaded|OrtserveMissingDeadlines"}')
    print(f"\n{len(asked)} of {len(dashboard_queries())} queries have data; the rest need a GPU")


def test_promtool_accepts_the_metrics(server, metrics_port):
    text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False).text
    assert "ortserve_requests_total{" in text
    run("promtool", "check", "metrics", input=text)


def test_overload_fires_its_alerts(server, query):
    with traffic(server.url, embed(4, 120, 1000), clients=24, pause=0.3) as seen:
        for alert in ("OrtserveOverloaded", "OrtserveMissingDeadlines"):
            wait_until(lambda alert=alert: firing(query, alert), 90)
        print(f"\nload {query('ortserve_load')}, statuses {dict(seen)}")
    assert seen[429] and not firing(query, "OrtserveRequestsFailing")


def test_a_stopped_server_fires_its_alert(server, query):
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: firing(query, "OrtserveDown"))
