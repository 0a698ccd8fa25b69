"""The live OpenAPI document is true, and a client generated from it works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ortserve.app.ingress.http.openapi import document
from tests.conformance.typed_models import write_models
from tests.serving import serving

TOOLS = Path(sys.executable).parent
CLIENTS = Path(__file__).parents[2] / "scripts" / "clients"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(*write_models(tmp_path_factory.mktemp("models"))) as server:
        yield server


def run(*command, cwd, **variables):
    environment = os.environ | {"NO_PROXY": "127.0.0.1", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_model_has_its_own_names_types_and_sizes(server):
    live = server.http.get("/openapi.json").json()
    schemas = live["components"]["schemas"]
    number = {"type": "number", "format": "float"}
    assert schemas["TallyInstance"]["properties"] == {
        "features": {"type": "array", "items": number, "minItems": 2, "maxItems": 2},
        "count": {"type": "integer", "format": "int64"},
        "label": {"type": "string"},
    }
    scores = schemas["ClassesPredictions"]["properties"]["predictions"]["items"]
    assert scores["additionalProperties"] == number
    assert schemas["RepeatInstance"]["required"] == ["text"]
    assert schemas["RepeatInstance"]["properties"]["suffix"]["type"] == ["string", "null"]
    names = [op["operationId"] for item in live["paths"].values() for op in item.values()]
    assert len(set(names)) == len(names)
    assert {"predict_tally", "infer_tally", "predict_model_3d_net_v2", "infer"} <= set(names)


@pytest.mark.parametrize("model", ["tally", "triple", "3d-net.v2", "classes"])
def test_examples_work(server, model):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in (f"/v1/models/{model}:predict", f"/v2/models/{model}/infer"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        response = server.http.post(path, json=example)
        assert response.status_code == 200, response.text


def test_a_key_is_asked_for_on_every_route_but_health():
    assert "security" not in document([], secured=False)
    secured = document([], secured=True)
    assert secured["security"] == [{"apiKey": []}]
    exempt = [path for path, item in secured["paths"].items() if "security" in item.get("get", {})]
    assert exempt == ["/v2/health/live", "/v2/health/ready"]


def test_model_control_is_off_and_says_how_to_turn_it_on(server):
    for action in ("load", "unload"):
        response = server.http.post(f"/v2/repository/models/triple/{action}")
        assert response.status_code == 403
        assert "--allow-model-control" in response.json()["error"]


def test_a_generated_python_client_gets_right_answers(server, tmp_path):
    (tmp_path / "openapi.json").write_bytes(server.http.get("/openapi.json").content)
    (tmp_path / "plain.yaml").write_text("post_hooks: []")
    options = "--path openapi.json --output-path served --meta none --config plain.yaml"
    run("openapi-python-client", "generate", *options.split(), "--fail-on-warning", cwd=tmp_path)
    printed = run(
        sys.executable, CLIENTS / "generated.py", server.url, cwd=tmp_path, PYTHONPATH="."
    )
    assert printed == (CLIENTS / "expected.txt").read_text()


def test_schemathesis_finds_no_500_and_no_reply_outside_the_document(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance,response_headers_conformance"
    examples = os.environ.get("SCHEMATHESIS_EXAMPLES", "5")
    phases = "examples,fuzzing" if examples == "5" else "examples,coverage,fuzzing"
    options = f"--checks {checks} --max-examples {examples} --phases {phases} --seed 1 --workers 1"
    options += " --generation-database none --suppress-health-check all --request-timeout 60"
    report = run(
        "schemathesis", "run", f"{server.url}/openapi.json", *options.split(), cwd=tmp_path
    )
    operations = sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
    assert f"Tested: {operations}" in report
