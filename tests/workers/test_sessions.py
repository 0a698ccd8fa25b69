from types import SimpleNamespace

import onnxruntime as ort
import pytest

from ortserve.workers.faults import DeviceError, LoadError
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.runner import Device
from ortserve.workers.sessions import CPU, CUDA, open_session, placement
from ortserve.workers.study.outline import GraphIndex
from tests.graphs import scale
from tests.workers.models import parse, x_to_y

MODEL = scale(2).SerializeToString()


def options(threads, **settings):
    load_spec = LoadSpec(name="m", path="", **settings)
    return open_session(MODEL, load_spec, Device("cpu", threads)).get_session_options()


def test_a_provider_that_cannot_start_is_an_error_and_never_the_cpu():
    # No machine has this GPU.
    with pytest.raises((DeviceError, LoadError)):
        load_spec, device = LoadSpec(name="m", path=""), Device("cuda", 1)
        open_session(MODEL, load_spec, device, provider_options={"device_id": "99"})


@pytest.mark.parametrize(("asked", "given"), [("0", 2), ("1", 1), ("64", 2)])
def test_threads_never_outnumber_the_workers_cores(asked, given):
    assert options(2, parameters={"intra_op_thread_count": asked}).intra_op_num_threads == given


def test_the_recipe_reaches_the_session():
    found = options(1, graph_level="basic", parameters={"enable_mem_arena": "0"})
    assert found.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert not found.enable_cpu_mem_arena
    with pytest.raises(LoadError, match="execution_mode must be a whole number"):
        options(1, parameters={"execution_mode": "fast"})


@pytest.mark.parametrize(
    ("operator", "name", "warns"),
    [
        ("Concat", "made by a rewrite", False),
        ("NonMaxSuppression", "made by a rewrite", True),
        ("Floor", "on_shape", False),
        ("Mul", "on_values", True),
    ],
)
def test_nodes_that_a_gpu_worker_leaves_on_the_cpu_are_named(tmp_path, operator, name, warns):
    body = "s = Shape(x) f = Cast<to=1>(s) [on_shape] w = Floor(f) [on_values] y = Mul(x, w)"
    reads_values = GraphIndex(parse(x_to_y(body)), tmp_path).reads_values()

    def part(provider, op_type):
        nodes = [SimpleNamespace(op_type=op_type, name=name)]
        return SimpleNamespace(ep_name=provider, get_nodes=lambda: nodes)

    parts = [part(CUDA, "Conv"), part(CPU, operator)]
    session = SimpleNamespace(get_provider_graph_assignment_info=lambda: parts)
    line = placement(session, Device("cuda", 1), reads_values)
    assert (line.answer, line.warning) == ("1 on the GPU, 1 on the CPU", warns)
    assert operator in line.reason
