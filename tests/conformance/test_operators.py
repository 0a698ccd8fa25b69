"""ONNX's own operator cases give over HTTP and gRPC what they give on plain ONNX Runtime.

A seeded sample runs by default, and every case with ONNX_CASES=all.
"""

import collections
import importlib
import os
import pkgutil
import random
import warnings

import grpc
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.case import node as node_cases

from ortserve.workers.ipc.tensors import DATATYPES, pack_strings
from tests import rpc
from tests.conformance.wire import Answer, binary_input, infer, json_input
from tests.graphs import save
from tests.serving import serving

EVERY_CASE = os.environ.get("ONNX_CASES") == "all"
SAMPLE = 40
MODELS_PER_SERVER = 150


def collect_cases(every=EVERY_CASE):
    modules = sorted(module.name for module in pkgutil.iter_modules(node_cases.__path__))
    rng = random.Random(5)
    # Importing a module computes its cases, which for some takes seconds.
    with warnings.catch_warnings(action="ignore"):
        for name in modules if every else rng.sample(modules, 25):
            importlib.import_module(f"{node_cases.__name__}.{name}")
    cases = sorted(node_cases._NodeTestCases, key=lambda case: case.name)
    rng.shuffle(cases)
    return cases


def tensors_of(case):
    """Inputs and expected outputs by name, or None where the protocol cannot carry them."""
    sides = []
    graph = case.model.graph
    for declared, values in zip((graph.input, graph.output), case.data_sets[0], strict=True):
        if not all(info.type.HasField("tensor_type") for info in declared):
            return None
        arrays = [
            onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
            for v in values
        ]
        arrays = [a.astype(object) if a.dtype.kind == "U" else a for a in arrays]
        if not all(array.dtype in DATATYPES for array in arrays):
            return None
        sides.append({info.name: array for info, array in zip(declared, arrays, strict=True)})
    return sides


def assert_matches(case, actual, expected):
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], array, rtol=case.rtol, atol=case.atol)
        elif array.dtype.kind == "O":
            texts = [v.decode() if isinstance(v, bytes) else v for v in actual[name].flat]
            assert texts == list(array.flat)
        else:
            np.testing.assert_array_equal(actual[name], array)


def passes_plainly(case, inputs, expected):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        model = case.model.SerializeToString()
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # Twice, since a case that draws random numbers passes only on a session's first run.
        for _ in range(2):
            outputs = session.run(list(expected), inputs)
            assert_matches(case, dict(zip(expected, outputs, strict=True)), expected)
    except Exception:
        return False
    return True


def check_served(http, case, inputs, expected):
    as_json, as_binary, blob = [], [], b""
    for name, array in inputs.items():
        described = name, DATATYPES[array.dtype], list(array.shape)
        packed = pack_strings(array) if array.dtype.hasobject else array.tobytes()
        as_json.append(json_input(*described, array.ravel().tolist()))
        as_binary.append(binary_input(*described, len(packed)))
        blob += packed
    for response in (
        infer(http, case.name, as_json),
        infer(http, case.name, as_binary, blob, parameters={"binary_data_output": True}),
    ):
        assert_matches(case, Answer(response).arrays, expected)


def check_over_grpc(stub, case, inputs, expected):
    has_fields = all(DATATYPES[array.dtype] in rpc.CONTENTS for array in inputs.values())
    for typed in {False, has_fields}:
        reply = stub.ModelInfer(rpc.request(case.name, typed, **inputs), timeout=60)
        assert_matches(case, rpc.arrays(reply), expected)


@pytest.mark.timeout(1800 if EVERY_CASE else 180)
def test_operator_cases_pass_wherever_plain_onnx_runtime_passes(tmp_path):
    counts = collections.Counter()
    eligible = []
    for case in collect_cases():
        if not EVERY_CASE and len(eligible) == SAMPLE:
            break
        if (tensors := tensors_of(case)) is None:
            counts["types that the protocol lacks"] += 1
        elif not passes_plainly(case, *tensors):
            counts["fail on plain ONNX Runtime"] += 1
        else:
            eligible.append((case, *tensors))
    failures = {}
    for start in range(0, len(eligible), MODELS_PER_SERVER):
        group = eligible[start : start + MODELS_PER_SERVER]
        files = [save(case.model, tmp_path / f"{case.name}.onnx") for case, *_ in group]
        with serving(*files, grpc=True) as server, rpc.channel(server) as channel:
            for case, inputs, expected in group:
                try:
                    check_served(server.http, case, inputs, expected)
                    check_over_grpc(rpc.stub(channel), case, inputs, expected)
                    counts["pass"] += 1
                except (AssertionError, grpc.RpcError) as error:
                    failures[case.name] = str(error)[:300]
    print(dict(counts))
    assert failures == {}
    assert counts["pass"] >= SAMPLE
