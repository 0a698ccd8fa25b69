import pytest

from tests.bulk.files import linear
from tests.graphs import save


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save(linear(), tmp_path_factory.mktemp("model") / "linear.onnx")
