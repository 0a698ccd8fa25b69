import re

import numpy as np
import pytest

from ortserve.workers import faults
from ortserve.workers.faults import DeviceError, classify
from tests.workers.models import floats, loaded

CUDA_CALL = (
    "[ONNXRuntimeError] : 1 : FAIL : /src/core/providers/cuda/cuda_call.cc:129 void "
    "onnxruntime::CudaCall(ERRTYPE, const char*) [with ERRTYPE = cudaError] {} ; GPU=0 ; "
    "hostname=node7 ; file=/src/core/providers/cuda/stream.cc ; line=36 ; expr=launch();"
)


@pytest.mark.parametrize(
    ("body", "b", "words"),
    [
        ("Add(a, b)", floats(5), "Add node.*broadcast.*3 by 5"),
        ("MatMul(a, b)", floats(5), "MatMul node.*dimension mismatch"),
        ("Reshape(a, b)", np.array([7]), r"Reshape node.*cannot be reshaped.*\{2,3\}"),
        ("Gather(a, b)", np.array([9]), "Gather node.*idx=9"),
        ("Concat<axis=0>(a, b)", floats(2, 5), "Concat node.*mismatched dimensions of 5 and 3"),
    ],
)
def test_a_rejection_says_what_was_wrong_and_nothing_of_the_server(tmp_path, capfd, body, b, words):
    kind = "float" if b.dtype == np.float32 else "int64"
    model = loaded(tmp_path, f"(float[] a, {kind}[] b) => (float[] y) {{ y = {body} }}")
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        model.run({"a": floats(2, 3), "b": b})
    fault, text = classify(caught.value)
    assert fault == "rejected"
    assert re.search(words, text), text
    assert not re.search(r"/|::|\.cc|\.h\b|ONNXRuntimeError", text), text
    assert capfd.readouterr().err == ""


def test_a_real_allocation_failure_is_a_memory_fault(tmp_path):
    model = loaded(tmp_path, "(int64[1] s) => (float[n] y) { y = ConstantOfShape(s) }")
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        model.run({"s": np.array([2**50])})
    assert classify(caught.value)[0] == "memory"


@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        ("CUDA failure 700: an illegal memory access was encountered", "device"),
        ("CUBLAS failure 13: the function failed to launch on the GPU", "device"),
        ("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", "device"),
        ("CUDA failure 2: out of memory", "memory"),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", "memory"),
        ("CUDNN failure 2000: CUDNN_STATUS_BAD_PARAM", "rejected"),
        ("CUDNN_FE failure 6: GRAPH_EXECUTION_PLAN_CREATION_FAILED", "rejected"),
        ("CUDNN_FE failure 8: HEURISTIC_QUERY_FAILED", "rejected"),
        ("CUDNN_FE failure 7: GRAPH_EXECUTION_FAILED", "device"),
    ],
)
def test_cuda_failures_are_told_apart_without_naming_the_host(failure, fault, monkeypatch):
    monkeypatch.setattr(faults, "device_works", lambda: False)
    found, text = classify(RuntimeError(CUDA_CALL.format(failure)))
    assert found == fault
    assert "node7" not in text
    assert "/src" not in text


@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        ("CUDA failure 1: invalid argument", "rejected"),
        ("CUDA failure 9: invalid configuration argument", "rejected"),
        ("CUDA error cudaErrorInvalidConfiguration:invalid configuration argument", "rejected"),
        ("CUDA failure 900: operation not permitted when stream is capturing", "internal"),
        ("CUBLAS failure 13: the function failed to launch on the GPU", "internal"),
    ],
)
def test_a_device_is_broken_only_if_a_trivial_operation_then_fails(failure, fault, monkeypatch):
    error = RuntimeError(CUDA_CALL.format(failure))
    for works, expected in ((True, fault), (False, "device")):
        monkeypatch.setattr(faults, "device_works", lambda works=works: works)
        assert classify(error)[0] == expected


def test_a_provider_that_does_not_start_keeps_its_advice():
    advice = "CUDAExecutionProvider did not start; `ortserve doctor` says what it lacks"
    assert classify(DeviceError(advice)) == ("device", advice)
