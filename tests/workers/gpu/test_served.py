"""ResNet-50 and MiniLM through a real server's bound path, against ONNX Runtime on the CPU.

A GPU gets the models at full size. Any other machine gets small ones, on host memory.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks.gpu.report import Part, report
from benchmarks.networks import minilm, resnet50
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.ipc.tensors import DATATYPES
from tests.serving import outputs_of, serving

ON_GPU = [
    pytest.param(("cuda", "fp32", False, 1e-3), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("cuda", "fp32", True, 1e-2), id="cuda-tf32", marks=pytest.mark.gpu),
    pytest.param(("cuda", "fp16", True, 5e-2), id="cuda-fp16", marks=pytest.mark.gpu),
]


@pytest.fixture(
    scope="module", params=[pytest.param(("cpu", "fp32", True, 1e-3), id="host"), *ON_GPU]
)
def served(request, tmp_path_factory):
    device, precision, tf32, tolerance = request.param
    folder = tmp_path_factory.mktemp("served")
    small = device == "cpu"
    sizes = {"layers": 1, "hidden": 12, "vocabulary": 99, "positions": 48} if small else {}
    paths = {
        "resnet": resnet50(
            folder / "resnet/model.onnx", **{"side": 8, "width": 2} if small else {}
        ),
        "minilm": minilm(folder / "minilm/model.onnx", **sizes),
    }
    for path in paths.values():
        path.with_name("model.yaml").write_text(f"tf32: {json.dumps(tf32)}\n")
    environment = {"ORTSERVE_REHEARSE_GPU": "1", "ORTSERVE_CACHE": str(folder / "cache")}
    flags = "--device", device, "--precision", precision
    with serving(*(path.parent for path in paths.values()), *flags, env=environment) as server:
        yield server, paths, tolerance


def post(server, model, inputs):
    """Binary tensors, to be answered in JSON."""
    tensors = [
        {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in inputs.items()
    ]
    header = json.dumps({"inputs": tensors}).encode()
    return server.http.post(
        f"/v2/models/{model}/infer",
        content=header + b"".join(array.tobytes() for array in inputs.values()),
        headers={"Inference-Header-Content-Length": str(len(header))},
    )


def images(session, rng):
    shape = rng.integers(1, 4), *session.get_inputs()[0].shape[1:]
    return {"pixel_values": rng.standard_normal(shape, np.float32)}


def sentences(session, rng):
    ids = rng.integers(0, 99, (rng.integers(1, 4), rng.integers(2, 48)))
    mask = np.ones_like(ids)
    mask[0, rng.choice([0, -1, -1])] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.mark.parametrize(("model", "make"), [("resnet", images), ("minilm", sentences)])
def test_concurrent_requests_equal_the_cpus_answers(served, model, make):
    server, paths, tolerance = served
    assert f"{model}: batches run by IO binding" in server.log()
    session = onnxruntime.InferenceSession(paths[model], providers=["CPUExecutionProvider"])
    rng = np.random.default_rng(0)
    requests = [make(session, rng) for _ in range(64)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda inputs: outputs_of(post(server, model, inputs)), requests))
    (name,) = (output.name for output in session.get_outputs())
    for inputs, answer in zip(requests, answers, strict=True):
        assert relative_error(answer, {name: session.run(None, inputs)[0]}) < tolerance


def test_a_part_that_fails_or_hangs_ends_no_other():
    programs = {"hangs": "import time; time.sleep(600)", "fails": "1 / 0", "passes": "pass"}
    parts = [Part(title, 60, ("-c", program)) for title, program in programs.items()]
    text, good = report(parts, seconds=120.2)
    verdicts = re.findall(r"^\| [a-z]+ \| (.*) \| \d+ \|$", text, re.M)
    assert verdicts == ["ran out of time", "failed", "passed"]
    assert "ZeroDivisionError" in text and not good


@pytest.mark.timeout(400)
def test_the_gpu_script_runs_to_its_last_figure_on_the_host_api():
    script = Path(__file__).parents[3] / "scripts/gpu"
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([script, "--rehearse"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.strip().startswith("8 ")]
    assert len(rows) == 2
    assert all("-" not in row and float(row[-1]) < 1e-3 for row in rows)
    served = re.findall(r"^\| .*, fp32 \| [18] \| (\S+) \| (\S+) \| (\S+) \|", result.stdout, re.M)
    assert len(served) == 4
    assert all("0" not in rates for rates in served)
    assert re.search(r"^\| MiniLM, fp32 \| [\d.]+( \| [1-9][\d,]*){2} \|$", result.stdout, re.M)
