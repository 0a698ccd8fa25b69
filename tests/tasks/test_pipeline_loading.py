"""Importing a pipeline, and reading its annotations."""

import base64
import dataclasses
import gc
import json
import sys
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry, Port, ServedModel, Signature
from ortserve.app.protocol.multipart import from_base64
from ortserve.app.tasks import prepare
from ortserve.app.tasks.pipeline.importing import import_pipeline
from ortserve.app.tasks.pipeline.types import Types
from ortserve.app.tasks.pipeline.values import to_array, to_json
from ortserve.workers.ipc.traits import ModelTraits


class Holder:
    pass


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return folder


def load(folder, inputs=()):
    entry = ModelEntry(name="p", task="pipeline", folder=str(folder), load_spec=None)
    signature = Signature(inputs={n: Port(name=n, datatype="FP32", shape=(1,)) for n in inputs})
    traits = ModelTraits(inputs=(), outputs=())
    return prepare(ServedModel(load_id=1, entry=entry, traits=traits, signature=signature))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\ndef broken(:\n", "pipeline.py, line 2: SyntaxError"),
        ("\nimport no_such_module\n", "pipeline.py, line 2: ModuleNotFoundError"),
        ("import json\njson.loads('{')\n", "pipeline.py, line 2: JSONDecodeError"),
        ("import sibling\n", "sibling.py, line 3: ZeroDivisionError"),
        ("raise SystemExit('bye')\n", "pipeline.py, line 1: SystemExit: bye"),
        ("x = 1\n", "has no `async def predict"),
        ("\ndef predict(models): pass\n", "line 2: predict must be an `async def`"),
        ("def predict(models): yield 1\n", "line 1: predict must be an `async def`"),
        ("async def predict(): pass\n", "first parameter must be `models`"),
        ("async def predict(models, *rest): pass\n", "`rest` cannot be passed by name"),
        ("async def predict(models, x: 'Nope'): pass\n", "line 1: the signature.*Nope"),
        ("class C: pass\nasync def predict(models, x: C): pass\n", "line 2: .*C cannot travel"),
    ],
)
def test_a_mistake_is_reported_with_its_place(tmp_path, source, words):
    with pytest.raises(UserError, match=words):
        load(write(tmp_path, {"pipeline.py": source, "sibling.py": "\n\n1 / 0\n"}))


@pytest.mark.parametrize(("inputs", "words"), [("xyz", "`z`, which is no"), ("x", "`y` needs")])
def test_declared_inputs_must_fit_the_parameters(tmp_path, inputs, words):
    with pytest.raises(UserError, match=words):
        load(write(tmp_path, {"pipeline.py": "async def predict(models, x, y): pass"}), inputs)


def test_a_file_from_windows_with_postponed_annotations_loads(tmp_path):
    source = (
        "from __future__ import annotations\nfrom dataclasses import dataclass\n"
        "@dataclass\nclass Größe:\n    n: int\n"
        "async def predict(models: OnlyForTypeCheckers, x: int) -> Größe: pass\n"
    )
    saved = source.replace("\n", "\r\n").encode("utf-8-sig")
    _, result = load(write(tmp_path, {"pipeline.py": saved})).row_schemas
    assert result["properties"]["n"]["type"] == "integer"


def test_siblings_belong_to_their_own_pipeline_and_shadow_nothing(tmp_path):
    source = (
        "import app, lib.deep\nfrom . import app as same\ndef late():\n  import z\n  return z.N"
    )
    holder = Holder()
    modules = [
        import_pipeline(
            write(
                tmp_path / str(n),
                {
                    "pipeline.py": source,
                    "app.py": f"N = {n}",
                    "lib/deep.py": "from app import N",
                    "z.py": f"N = -{n}",
                },
            ),
            holder,
        )
        for n in (1, 2)
    ]
    assert [(m.app.N, m.lib.deep.N, m.late()) for m in modules] == [(1, 1, -1), (2, 2, -2)]
    assert modules[0].same is modules[0].app
    assert "app" not in sys.modules
    del holder
    gc.collect()
    assert not any(module.__name__ in sys.modules for module in modules)


def test_a_package_named_app_in_the_folder_is_the_authors(tmp_path):
    files = {"app/rules.py": "X = 3", "pipeline.py": "from app.rules import X"}
    assert import_pipeline(write(tmp_path, files | {"app/__init__.py": ""}), Holder()).X == 3


def test_a_plain_folder_does_not_hide_an_installed_package(tmp_path):
    files = {"pipeline.py": "import numpy", "numpy/convert.py": ""}
    holder = Holder()
    assert import_pipeline(write(tmp_path, files), holder).numpy is np


class Page(BaseModel):
    scan: bytes
    pages: list["Page"] = []


@dataclasses.dataclass
class Answer:
    kind: Literal["a", "b"]
    first: Page | None


async def annotated(
    models,
    page: Page,
    files: list[bytes] | None = None,
    grid: NDArray[np.uint8] | None = None,
    json: Annotated[int, Field(ge=1)] = 5,
    _either: str | bytes = "",
) -> list[Answer]:
    pass


def test_bytes_are_decoded_at_any_depth_and_raw_ones_pass():
    row = {
        "page": {"scan": "AP8=", "pages": [{"scan": {"b64": "AQ=="}}]},
        "files": ["YQ==", b"YQ=="],
        "grid": [[1, 2]],
        "_either": "YQ==",
    }
    arguments = Types(annotated, {}).arguments(row)
    grid = arguments.pop("grid")
    assert (grid.dtype, grid.tolist()) == (np.uint8, [[1, 2]])
    page = Page(scan=b"\0\xff", pages=[Page(scan=b"\1")])
    assert arguments == {"page": page, "files": [b"a", b"YQ=="], "json": 5, "_either": "YQ=="}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"page": {"scan": "not base64!"}}, "page.scan: not base64"),
        ({"page": {}}, "page.scan: Field required"),
        ({"json": 0}, "json: Input should be greater"),
        ({"jsno": 1}, "jsno: Extra inputs"),
        ({"grid": [256]}, "grid: it holds values that uint8 cannot"),
        ({"grid": [1.5]}, "grid: it holds values"),
        ({"grid": [[1], []]}, "grid: its rows differ"),
        ({"grid": ["1"]}, "grid: expected numbers"),
    ],
)
def test_a_wrong_row_names_its_parameter(change, words):
    with pytest.raises(ValueError, match=words):
        Types(annotated, {}).arguments({"page": {"scan": ""}} | change)


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        ([1e300], np.dtype("float32"), "values that float32 cannot"),
        ([70_000], np.dtype("float16"), "values that float16 cannot"),
        ([1, "a"], None, "only numbers, or only strings"),
        ([1, None], None, "only numbers, or only strings"),
    ],
)
def test_no_value_changes_on_its_way_into_an_array(value, dtype, words):
    with pytest.raises(ValueError, match=words):
        to_array(value, dtype)


def test_infinity_and_nan_stay_what_they_are():
    values = [np.inf, -np.inf, np.nan, 0.5]
    np.testing.assert_array_equal(to_array(values, np.dtype("float16")), values)


def test_open_keywords_do_not_let_a_row_give_models():
    async def predict(models, **rest):
        pass

    with pytest.raises(ValueError, match="models: a row cannot"):
        Types(predict, {}).arguments({"models": 1})


def test_a_tagged_union_decodes_only_the_variant_that_was_sent():
    class Picture(BaseModel):
        kind: Literal["picture"]
        content: bytes

    class Words(BaseModel):
        kind: Literal["words"]
        content: str

    async def predict(models, parts: list[Picture | Words], rows: list[NDArray[np.float16]]):
        pass

    parts = [{"kind": kind, "content": "YQ=="} for kind in ("picture", "words")]
    arguments = Types(predict, {}).arguments({"parts": parts, "rows": [[1]]})
    assert [part.content for part in arguments["parts"]] == [b"a", "YQ=="]
    assert arguments["rows"][0].dtype == np.float16


def test_schemas_stand_alone_and_describe_what_travels():
    row, result = Types(annotated, {}).schemas
    assert "$ref" not in json.dumps([row, result])
    assert (row["required"], row["properties"]["json"]["default"]) == (["page"], 5)
    assert row["properties"]["page"]["properties"]["scan"]["format"] == "byte"
    answer = to_json([Answer("a", Page(scan=b"\xff\xfe"))])
    assert answer == [{"kind": "a", "first": {"scan": "//4=", "pages": []}}]
    jsonschema.validate(answer, result)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate([{"kind": "c", "first": None}], result)


def test_numpy_results_become_plain_values():
    result = {np.int64(1): (np.float32(0.5), np.bool_(True)), "a": np.array([[b"a"]], object)}
    assert json.dumps(to_json(result)) == '{"1": [0.5, true], "a": [["YQ=="]]}'


@pytest.mark.parametrize("encode", [base64.encodebytes, base64.urlsafe_b64encode])
def test_base64_is_read_as_tools_write_it(encode):
    data = bytes(range(256))
    assert (
        from_base64(encode(data).decode()) == from_base64(encode(data).decode().strip("=")) == data
    )
