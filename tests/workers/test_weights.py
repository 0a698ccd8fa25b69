import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.workers.models import Loaded, parse

BRANCH = """y = If(on) <
    then_branch = a () => (float[n,64] p) { p = Gather(table, ids) },
    else_branch = b () => (float[n,64] q) { r = Cast<to=1>(ids) q = Unsqueeze(r, one) }>"""


@pytest.mark.parametrize("place", ["graph", "branch"])
@pytest.mark.parametrize("new_bytes", [0, 4096 * 64 * 4], ids=["cut short", "zeros"])
def test_weights_that_are_overwritten_in_place_change_no_answer(tmp_path, place, new_bytes):
    body = "y = Gather(table, ids)" if place == "graph" else BRANCH
    model = parse(f"(int64[n] ids, bool on) => (float[n,64] y) <int64[1] one = {{1}}> {{ {body} }}")
    graph = model.graph if place == "graph" else model.graph.node[0].attribute[0].g
    graph.initializer.append(numpy_helper.from_array(np.full((4096, 64), 3, "f4"), "table"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    served = Loaded(tmp_path / "model.onnx")
    (tmp_path / "weights").write_bytes(bytes(new_bytes))
    [answer] = served.run({"ids": np.array([4000]), "on": np.array(True)})
    assert answer["y"].tolist() == [[3] * 64]
