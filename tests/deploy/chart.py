"""Renders the chart."""

import json
from pathlib import Path

import yaml

from tests.deploy.programs import ROOT, need, run

CHART = ROOT / "deploy/ortserve"
VARIANTS = yaml.safe_load(Path(__file__).with_name("variants.yaml").read_text())


def helm(*arguments, values, **options):
    need("helm")
    return run("helm", *arguments, CHART, "--values=-", input=json.dumps(values), **options)


def render(values, release="demo"):
    text = helm("template", "--namespace=models", release, values=values)
    return [document for document in yaml.safe_load_all(text) if document]


def only(documents, kind):
    [document] = [document for document in documents if document["kind"] == kind]
    return document


def pod_of(documents, kind="Deployment"):
    return only(documents, kind)["spec"]["template"]["spec"]


def arguments_of(container, **environment):
    """As the kubelet expands them."""
    pieces = [argument.split("$$") for argument in container["args"]]
    for name, value in environment.items():
        pieces = [[part.replace(f"$({name})", value) for part in parts] for parts in pieces]
    return ["$".join(parts) for parts in pieces]
