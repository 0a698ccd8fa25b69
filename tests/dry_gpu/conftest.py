import os

import pytest

from tests.dry_gpu import lack


@pytest.fixture(autouse=True, scope="package")
def needs_a_dry_gpu():
    if problem := lack():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no dry GPU: {problem}")
