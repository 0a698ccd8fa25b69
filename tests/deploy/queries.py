"""The PromQL in the dashboard and the alert rules."""

import json

import yaml

from tests.deploy.chart import CHART

ALERTS = CHART / "alerts.yaml"
_CHOICES = {"$__rate_interval": "1m", "$namespace": ".*", "$job": ".*", "$model": ".*"}


def dashboard_queries():
    """Each with its panel's title, as Grafana sends it when every variable is set to All."""
    text = (CHART / "dashboard.json").read_text()
    for variable, choice in _CHOICES.items():
        text = text.replace(variable, choice)
    panels = json.loads(text)["panels"]
    return [(panel["title"], target["expr"]) for panel in panels for target in panel["targets"]]


def alert_queries():
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    return [(rule["alert"], rule["expr"]) for rule in group["rules"]]
