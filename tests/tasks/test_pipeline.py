"""Pipelines behind a real server."""

import asyncio
import base64
import textwrap

import numpy as np
import pytest

from tests.graphs import save, scale
from tests.serving import infer_body, ortserve, serving, wait_until

PIPELINES = {
    "chain": """
        import asyncio
        import numpy as np
        from settings import OFFSET

        async def predict(models, value: float, copies: int = 1) -> list[float]:
            strided = np.full((1, 8), value, np.float32)[:, ::2]
            own = await asyncio.gather(*(models["double"](x=strided) for _ in range(copies)))
            shared = await asyncio.gather(*(models["triple"](x=o["y"]) for o in own))
            return [outputs["y"][0, 0] + OFFSET for outputs in shared]
    """,
    "outer": """
        async def predict(models, name: str, value: float):
            arguments = {"name": name} if name == "outer" else {}
            return {"inner": await models[name](value=value, **arguments), "has": "nope" in models}
    """,
    "reverse": """
        async def predict(models, data: bytes) -> bytes:
            return data[::-1]
    """,
    "files": """
        async def predict(models, raw: bytes, coded: bytes):
            return {"joined": raw + coded, "swapped": coded + raw}
    """,
    "tensors": """
        async def predict(models, x, gain: float, word: str):
            y = (await models["triple"](x=x))["y"] * gain
            return {"y": y if gain else y[0], "shout": [word.upper()]}
    """,
    "faulty": """
        import asyncio, sys
        import numpy as np

        async def leave():
            sys.exit(3)

        async def refuse():
            raise ValueError("not in a group either")

        async def predict(models, how: str) -> int:
            x = np.ones((1, 4), np.float32)
            match how:
                case "value": raise ValueError("<b>no</b> such thing")
                case "file": open("/nowhere/secret.txt")
                case "exit": sys.exit(3)
                case "exit in a task": await asyncio.gather(leave())
                case "exit in a thread": await asyncio.to_thread(sys.exit)
                case "cancel": raise asyncio.CancelledError
                case "group":
                    async with asyncio.TaskGroup() as group:
                        group.create_task(refuse())
                case "model": models["tripel"]
                case "name": await models["triple"](z=x)
                case "unnamed": await models["triple"](x)
                case "dtype": await models["triple"](x=np.ones((1, 4)))
                case "rank": await models["triple"](x=x[0])
                case "size": await models["triple"](x=x[:, :3])
                case "annotation": return "seven"
                case "object": return object()
                case "hang": await asyncio.Event().wait()
            return (await models["triple"](x=[[1, 2, 3, 4]]))["y"].astype(int).sum()
    """,
}
TENSORS = """
inputs:
  - {name: x, datatype: FP32, shape: [-1, 4]}
  - {name: gain, datatype: FP32, shape: [1]}
  - {name: word, datatype: BYTES, shape: [1]}
outputs:
  - {name: y, datatype: FP32, shape: [-1, 4]}
  - {name: shout, datatype: BYTES, shape: [1]}
"""
FILES = """
inputs:
  - {name: raw, datatype: UINT8, shape: [-1]}
  - {name: coded, datatype: BYTES, shape: [1]}
outputs:
  - {name: joined, datatype: UINT8, shape: [-1]}
  - {name: swapped, datatype: BYTES, shape: [1]}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for name, source in PIPELINES.items():
        (root / name).mkdir()
        (root / name / "pipeline.py").write_text(textwrap.dedent(source))
    (root / "chain" / "settings.py").write_text("OFFSET = 1\n")
    (root / "tensors" / "model.yaml").write_text(TENSORS)
    (root / "files" / "model.yaml").write_text(FILES)
    save(scale(2), root / "chain" / "double.onnx")
    save(scale(3), root / "triple.onnx")
    return root


@pytest.fixture(scope="module")
def server(root):
    folders = [root / name for name in PIPELINES]
    with serving(root / "triple.onnx", *folders, "--allow-model-control") as server:
        yield server


def post(server, name, *rows, **options):
    return server.http.post(f"/v1/models/{name}:predict", json={"instances": rows}, **options)


def predict(server, name, *rows):
    reply = post(server, name, *rows)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def test_rows_reach_own_and_shared_models_and_keep_their_order(server):
    rows = [{"value": n, "copies": 1 + n % 3} for n in range(200)]
    assert predict(server, "chain", *rows) == [[6 * n + 1] * (1 + n % 3) for n in range(200)]


def test_a_pipelines_own_model_has_no_route(server):
    body = infer_body(x=np.ones((1, 4), np.float32))
    for name in ("double", "chain%2Fdouble"):
        assert server.http.post(f"/v2/models/{name}/infer", json=body).status_code == 404


def test_a_pipeline_calls_another_but_not_for_ever(server):
    assert predict(server, "outer", {"name": "chain", "value": 2}) == [
        {"inner": [13], "has": False}
    ]
    reply = post(server, "outer", {"name": "outer", "value": 2})
    assert (reply.status_code, "16 deep" in reply.text) == (500, True)


def test_bytes_travel_as_standard_base64(server):
    data = bytes(range(256))
    (answer,) = predict(server, "reverse", {"data": base64.b64encode(data).decode()})
    assert base64.b64decode(answer, validate=True) == data[::-1]


def test_a_wrong_row_is_named_with_its_parameter(server):
    reply = post(server, "chain", {"value": 1}, {"value": "much"})
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("row 1: value: ")


def test_declared_tensors_are_served_on_both_routes(server):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    word = np.array(["süß"], object)
    outputs = server.infer("tensors", x=x, gain=np.array([2], np.float32), word=word)
    assert (outputs["y"].tolist(), outputs["shout"].tolist()) == ((6 * x).tolist(), ["SÜSS"])
    (row,) = predict(server, "tensors", {"x": x.tolist(), "gain": 2, "word": "a"})
    assert row == {"y": (6 * x).tolist(), "shout": ["A"]}
    body = infer_body(x=x, gain=np.zeros(1, np.float32), word=word)
    reply = server.http.post("/v2/models/tensors/infer", json=body)
    assert reply.status_code == 500
    assert "expected shape [-1, 4], got [4]" in reply.json()["error"]


def test_bytes_are_raw_in_a_uint8_tensor_and_base64_in_a_string_one(server):
    raw, coded = np.array([255, 216], np.uint8), np.array(["AAE="], object)
    outputs = server.infer("files", raw=raw, coded=coded)
    assert outputs["joined"].tobytes() == b"\xff\xd8\0\1"
    assert [base64.b64decode(text) for text in outputs["swapped"]] == [b"\0\1\xff\xd8"]


def test_a_pipeline_without_tensors_points_to_its_route(server):
    reply = server.http.post("/v2/models/chain/infer", json={"inputs": []})
    assert (reply.status_code, ":predict" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("how", "status", "words"),
    [
        ("value", 400, "<b>no</b> such thing"),
        ("group", 400, "not in a group either"),
        ("size", 400, "the pipeline's call of models['triple']"),
        ("file", 500, "raised FileNotFoundError"),
        ("exit", 500, "raised SystemExit"),
        ("exit in a task", 500, "raised SystemExit"),
        ("exit in a thread", 500, "raised SystemExit"),
        ("cancel", 500, "raised CancelledError"),
        ("model", 500, "no models['tripel'], only "),
        ("name", 500, "takes x, and was given z"),
        ("unnamed", 500, "by name"),
        ("dtype", 500, "takes float32, and was given float64"),
        ("rank", 500, "takes shape [batch, 4], and was given [4]"),
        ("annotation", 500, "what its annotation says"),
        ("object", 500, "no JSON form"),
    ],
)
async def test_a_fault_ends_its_own_request_alone(server, root, how, status, words):
    ingresses = server.children("app.ingress")
    async with server.async_client() as client:
        before, failed, after = await asyncio.gather(
            *(
                client.post("/v1/models/faulty:predict", json={"instances": [{"how": way}]})
                for way in ("fine", how, "fine")
            )
        )
    assert before.json()["predictions"] == after.json()["predictions"] == [30]
    assert failed.status_code == status
    assert words in failed.json()["error"]
    assert not any(secret in failed.text for secret in (str(root), "secret", "Traceback"))
    assert server.children("app.ingress") == ingresses


def test_the_log_has_the_line_that_failed(server):
    post(server, "faulty", {"how": "file"})
    wait_until(lambda: 'faulty/pipeline.py", line 15' in server.log(), 10)


def test_a_pipeline_that_waits_for_ever_meets_its_deadline(server):
    reply = post(server, "faulty", {"how": "hang"}, headers={"X-Deadline-Ms": "100"})
    assert reply.status_code == 504


def test_a_reload_imports_afresh_and_a_broken_one_changes_nothing(server, root):
    def reload(source):
        (root / "chain" / "settings.py").write_text(source)
        return server.http.post("/v2/repository/models/chain/load")

    try:
        assert reload("OFFSET = 2\n").is_success
        assert predict(server, "chain", {"value": 1}) == [[8]]
        broken = reload("OFFSET = two\n")
        assert (broken.status_code, str(root) in broken.text) == (400, False)
        assert predict(server, "chain", {"value": 1}) == [[8]]
    finally:
        reload("OFFSET = 1\n")


def test_a_mistake_stops_the_start_with_its_line(tmp_path):
    (tmp_path / "pipeline.py").write_text("import math\n\nmath.tau()\n")
    done = ortserve("serve", tmp_path, "--port", 0, "--device", "cpu", "--workers", 1)
    assert done.returncode != 0
    assert "pipeline.py, line 3: TypeError" in done.stderr
    assert "Traceback" not in done.stderr
