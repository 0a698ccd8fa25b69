import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests import graphs
from tests.deploy.programs import need, run
from tests.deploy.queries import ALERTS, alert_queries, dashboard_queries
from tests.serving import serving

CASES = Path(__file__).with_name("alert_cases.yaml")


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    model = graphs.save(graphs.scale(2), tmp_path_factory.mktemp("models") / "double.onnx")
    with serving(model, "--model-memory", "1GiB") as server:
        server.infer("double", x=np.ones((1, 4), np.float32))
        return server.http.get("/metrics").text


def test_promtool_accepts_the_metrics(metrics):
    need("promtool")
    assert "ortserve_requests_total{" in metrics
    run("promtool", "check", "metrics", input=metrics)


def test_every_query_names_metrics_and_labels_that_the_server_has(metrics):
    labels = {}
    for family in text_string_to_metric_families(metrics):
        # Without a GPU, its families have no samples.
        if family.name.startswith("ortserve_gpu_"):
            labels[family.name] = set()
        labels |= {sample.name: set(sample.labels) for sample in family.samples}
    labels["up"] = set()
    for title, query in dashboard_queries() + alert_queries():
        names = set(re.findall(r"\b(?:ortserve_\w+|up)\b", query))
        assert names and names <= labels.keys(), title
        used = {*re.findall(r'(\w+)[=!]~?=?"', query)}
        used |= {*re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))}
        for name in names:
            assert used <= labels[name] | {"namespace", "job", "instance"}, title


def test_the_dashboards_queries_parse(tmp_path):
    need("promtool")
    rules = [{"record": f"q{n}", "expr": query} for n, (_, query) in enumerate(dashboard_queries())]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_each_alert_fires_when_it_should_and_not_otherwise():
    need("promtool")
    cases = [
        c for test in yaml.safe_load(CASES.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(name, fires) for name, _ in alert_queries() for fires in (True, False)}
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", CASES)
