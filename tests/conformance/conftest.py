import httpx
import pytest
import tritonclient.http as triton

from tests.conformance.repository import write_repository
from tests.serving import serving


@pytest.fixture(scope="session")
def repository_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_repository(root)
    with serving(root, "--allow-model-control", grpc=True) as server:
        yield server


@pytest.fixture
def address(repository_server):
    """The URL as tritonclient wants it: without a scheme."""
    return f"127.0.0.1:{repository_server.port}"


@pytest.fixture(scope="session")
def http(repository_server):
    with httpx.Client(base_url=repository_server.url, timeout=60, trust_env=False) as session:
        del session.headers["Accept-Encoding"]
        yield session


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address, concurrency=4, network_timeout=60) as session:
        yield session


@pytest.fixture
def reloadable(client):
    """The name of a model that a test may unload or reconfigure."""
    yield "reloadable"
    # An overriding config outlives a plain reload, so unload first.
    client.unload_model("reloadable")
    client.load_model("reloadable")
