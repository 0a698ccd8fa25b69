"""The task that docs/design.md shows, saved as one file into a copy of the product."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.graphs import save, scale
from tests.serving import ortserve, serving

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    """The environment in which `ortserve` runs the copy."""
    root = tmp_path_factory.mktemp("product")
    shutil.copytree(ROOT / "src/ortserve", root / "ortserve")
    section = (ROOT / "docs/design.md").read_text().partition("## Adding a task")[2]
    path, code = re.search(r"`(app/tasks/\w+\.py)`.*?```python\n(.*?)```", section, re.S).groups()
    (root / "ortserve" / path).write_text(code)
    table = root / "ortserve/app/formats/architectures.py"
    rule = re.search(r"Rule\(.*?\)", section)[0]
    table.write_text(table.read_text().replace("RULES = (", f"RULES = ({rule},"))
    return {"PYTHONPATH": str(root)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "words"
    folder.mkdir()
    save(scale(2, ("batch", 1)), folder / "model.onnx")
    (folder / "words.json").write_text('{"scale": 10}')
    (folder / "config.json").write_text('{"architectures": ["BertForWordLengths"]}')
    return folder


@pytest.fixture(scope="module")
def server(product, folder):
    with serving(folder, env=product) as server:
        yield server


def predict(server, rows):
    return server.http.post("/v1/models/words:predict", json={"instances": rows})


def test_it_is_recognised_and_answers_on_its_own_route(server):
    assert server.http.get("/status").json()["models"][0]["task"] == "word-lengths"
    assert server.http.post("/words/words", content="café").json() == {"score": 80}
    assert server.http.post("/words/other", content="a").status_code == 404
    assert server.http.get("/words/words").status_code == 405


@pytest.mark.parametrize("rows", [["a", "abc"], [{"word": "a"}, {"word": "abc"}]])
def test_it_takes_its_own_rows(server, rows):
    assert predict(server, rows).json() == {"predictions": [{"score": 20}, {"score": 60}]}


def test_it_still_takes_tensors(server):
    assert predict(server, [[3]]).json() == {"predictions": [[6]]}
    assert predict(server, [{"x": [3]}]).json() == {"predictions": [[6]]}
    assert server.infer("words", x=np.float32([[3]]))["y"].tolist() == [[6]]


def test_its_errors_are_the_clients(server):
    reply = predict(server, ["a", 5])
    assert (reply.status_code, reply.json()) == (400, {"error": "each row must be a word"})


def test_it_is_typed_in_openapi_and_has_an_example_that_works(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["WordsInstance"]["required"] == ["word"]
    example = server.http.get("/page/example", params={"model": "words"}).json()
    reply = server.http.post(example["path"], content=example["body"])
    assert reply.json() == {"predictions": [{"score": 80}]}


@pytest.mark.parametrize("remote", [False, True])
def test_predict_reads_its_column(server, product, folder, tmp_path, remote):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("word\na\nabc\n")
    model = ["words", "--url", server.url] if remote else [folder, "--workers", 1]
    done = ortserve(
        "predict", *model, "--input", source, "--output", output, env=os.environ | product
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["score"] for line in output.read_text().splitlines()] == [20, 60]
