import os

import pytest

from app.machine.gpus import usage


def pytest_runtest_setup(item):
    """Under scripts/gpu, a GPU test that cannot run is a failure instead."""
    needed = os.environ.get("ORTSERVE_TESTS_NEED_GPU")
    if item.get_closest_marker("gpu") and not needed and not usage():
        pytest.skip("this machine has no GPU")
