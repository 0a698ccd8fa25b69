"""Requests to ten repositories, and what is compared of each answer."""

import json
import queue
import shutil
import zlib
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.graphs import save, scale

HERE = Path(__file__).parent
# Each multiplies by its number.
GRAPHS = {"calls/double": 2, "fan_out/triple": 3, "image/network": 0.5, "branches/left": 10}


def write_repositories(root):
    shutil.copytree(HERE / "repositories", root, dirs_exist_ok=True)
    for model, factor in GRAPHS.items():
        save(scale(factor, ("batch", "length")), root / model / "1" / "model.onnx")
    return sorted(root.iterdir())


def f32(*rows):
    return np.array(rows, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def text(*rows):
    return np.array(rows, object)


def case(model, options=None, /, **inputs):
    return model, inputs, options or {}


FOUR, WIDE = f32(1.5, 2, 3, 4), np.arange(3 * 20_000, dtype=np.float32).reshape(3, -1)
CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"
PARAMETERS = {"parameters": {"word": "é", "number": -3, "flag": True}, "request_id": "first"}
CASES = {
    "both outputs": case("sum_difference", A=FOUR, B=FOUR * 3),
    "one output": case("sum_difference", {"outputs": ["SUM"]}, A=FOUR, B=FOUR),
    "unknown output": case("sum_difference", {"outputs": ["NOTHING"]}, A=FOUR, B=FOUR),
    "missing input": case("sum_difference", A=FOUR),
    "extra input": case("sum_difference", A=FOUR, B=FOUR, C=FOUR),
    "wrong shape": case("sum_difference", A=FOUR, B=FOUR[:3]),
    "wrong datatype": case("sum_difference", A=FOUR, B=i32(1, 2, 3, 4)),
    "unknown model": case("nothing", A=FOUR),
    "unknown version": case("sum_difference", {"model_version": "5"}, A=FOUR, B=FOUR),
    "reshaped output": case("row_sums", X=f32([1, 2, 3], [4, 5, 6])),
    "classes": case("row_sums", {"outputs": ["SCORES"], "classes": 2}, X=f32([1, 3, 2])),
    "too many rows": case("row_sums", X=np.ones((9, 2), "f4")),
    "empty rows": case("row_sums", X=np.ones((2, 0), "f4")),
    "any bytes": case("describe", TEXT=text([b"\xff\x00\x01\x00"], ["茶".encode()], [b""])),
    "optional input": case("describe", TEXT=text([b"ab"]), SUFFIX=text([b"c"])),
    "unequal rows": case("describe", TEXT=text([b"a"], [b"b"]), SUFFIX=text([b"c"])),
    **{
        f"error {how}": case("failing", HOW=text(how.encode()))
        for how in ("plain", "raise", "exception", "too few", *CODES.split(), "fine")
    },
    "arguments": case("introspect", X=i32(1)),
    "parameters": case("introspect", PARAMETERS, X=i32(1)),
    "reserved parameters": case("introspect", {"priority": 1, "timeout": 50_000_000}, X=i32(1)),
    "older version": case("introspect", {"model_version": "1"}, X=i32(1)),
    "completed": case("halve", X=np.array([[1.0, 3.0]])),
    "completed limit": case("halve", X=np.ones((4, 2))),
    "call": case("relay", X=f32([1, 2]), MODEL=text(b"double")),
    "large call": case("relay", X=WIDE, MODEL=text(b"double")),
    "call of no model": case("relay", X=f32([1, 2]), MODEL=text(b"nothing")),
    "bad call": case("relay", X=np.ones((9, 1), "f4"), MODEL=text(b"double")),
    "fan-out": case("by_row", X=f32([1, 2], [3, 4], [5, 6])),
    "large fan-out": case("by_row", X=WIDE),
    "three responses": case("count_up", N=i32(3)),
    "no response": case("count_up", N=i32(0)),
    "streamed error": case("count_up", N=i32(-1)),
    "final with outputs": case("square", X=i32(7)),
    "call of a decoupled model": case("add_up", N=i32(5)),
    "decoupled ensemble": case("count_down", N=i32(3)),
    "chain": case("classify", IMAGE=text([b"\xff\x00\x10"], [b"\x00\x01\xfe"])),
    "error in a step": case("classify", IMAGE=text([b"too long"])),
    "too many for an ensemble": case("classify", IMAGE=text(*[[b"abc"]] * 5)),
    "branches": case("diamond", X=f32([1, 2]), EXTRA=f32([0.5, 0.5])),
    "large branches": case("diamond", X=WIDE),
    "nested": case("nested", X=f32([1, 2], [3, 4])),
}


def summary(array):
    """Datatype, shape and values; of many values, a checksum."""
    if array.dtype.hasobject:
        values = [repr(item) for item in array.flat]
    else:
        values = array.ravel().tolist() if array.size < 100 else zlib.crc32(array.tobytes())
    return f"{np_to_triton_dtype(array.dtype)} {list(array.shape)} {values}"


def _outputs(result):
    response = result.get_response()
    if isinstance(response, dict):
        names = [output["name"] for output in response.get("outputs", ())]
    else:
        names = [output.name for output in response.outputs]
    return {name: summary(result.as_numpy(name)) for name in sorted(names)}


def _arguments(module, model, inputs, options):
    tensors = [
        module.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in inputs.items()
    ]
    options = dict(options)
    top = options.pop("classes", 0)
    wanted = [module.InferRequestedOutput(n, class_count=top) for n in options.pop("outputs", ())]
    return {"model_name": model, "inputs": tensors, "outputs": wanted or None, **options}


def _unary(module, address, described):
    with module.InferenceServerClient(address) as client:
        try:
            return _outputs(client.infer(**_arguments(module, *described)))
        except InferenceServerException as error:
            return error.status()


def _streamed(address, described):
    results, seen = queue.Queue(), []
    with tritonclient.grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: results.put(result or error))
        arguments = _arguments(tritonclient.grpc, *described)
        client.async_stream_infer(**arguments, enable_empty_final_response=True)
        while not isinstance(result := results.get(timeout=60), InferenceServerException):
            # Whether an empty response carries the final flag is a matter of timing on Triton.
            seen += filter(None, [_outputs(result)])
            if result.get_response().parameters["triton_final_response"].bool_param:
                return seen
    return [*seen, "error"]


def answers(http_address, grpc_address, name):
    """By HTTP, by gRPC and on a gRPC stream: the outputs, or the class of the error."""
    return {
        "http": _unary(tritonclient.http, http_address, CASES[name]),
        "grpc": _unary(tritonclient.grpc, grpc_address, CASES[name]),
        "stream": _streamed(grpc_address, CASES[name]),
    }


def recorded():
    return json.loads((HERE / "answers.json").read_text())
