import os

import pytest

from ortserve.app.machine.gpus import usage
from tests import host_gpu

host_gpu.install()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Derived models stay out of the user's cache, and no test sees another run's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORTSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        # A bucket's client must never ask a cloud's metadata address, whatever a test forgets.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


def pytest_runtest_setup(item):
    """Under scripts/gpu, a GPU test that cannot run is a failure instead."""
    needed = os.environ.get("ORTSERVE_TESTS_NEED_GPU")
    if item.get_closest_marker("gpu") and not needed and not usage():
        pytest.skip("this machine has no GPU")
