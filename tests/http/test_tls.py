"""TLS, client certificates and several keys, with a real authority's files."""

import socket
import ssl

import httpx
import numpy as np
import pytest
import trustme

from tests import rpc
from tests.certificates import Authority, secure_serving
from tests.conformance.wire import Answer, binary_input, infer
from tests.graphs import save, scale
from tests.serving import ortserve, wait_until

KEYS = ("first key", "second")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(scale(1, ("batch", "length")), tmp_path_factory.mktemp("model") / "same.onnx")


@pytest.fixture(scope="module")
def server(model, authority):
    keys = ("--api-key", KEYS[0], "--api-key", KEYS[1])
    with secure_serving(authority, model, *keys, "--max-body", "80MiB") as started:
        yield started


def client(server, context, key=KEYS[0]):
    headers = {"Authorization": f"Bearer {key}"}
    url = f"https://127.0.0.1:{server.port}"
    return httpx.Client(base_url=url, verify=context, headers=headers, timeout=60, trust_env=False)


def grpc_code(server, authority, key=KEYS[0], certificate=True):
    with authority.channel(server.grpc_address, certificate) as channel:
        metadata = [("authorization", f"Bearer {key}")]
        return rpc.status_of(channel, "ServerMetadata", b"", metadata=metadata)[0]


def test_each_key_opens_and_no_other(server, authority):
    for key, status in (*((key, 200) for key in KEYS), ("first", 401), ("".join(KEYS), 401)):
        with client(server, authority.client_context(), key) as http:
            assert http.get("/v2").status_code == status
        code = grpc_code(server, authority, key)
        assert code == ("OK" if status == 200 else "UNAUTHENTICATED")


def test_on_grpc_only_health_needs_no_key(server, authority):
    with authority.channel(server.grpc_address) as channel:
        for method in ("ModelInfer", "ModelStreamInfer", "ModelConfig", "RepositoryIndex"):
            assert rpc.status_of(channel, method, b"")[0] == "UNAUTHENTICATED"
        reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        assert rpc.status_of(channel, reflection, b"")[0] == "UNAUTHENTICATED"
        for method in ("ServerLive", "ServerReady", "/grpc.health.v1.Health/Check"):
            assert rpc.status_of(channel, method, b"")[0] == "OK"


def test_a_64_mb_body_is_right(server, authority):
    x = np.random.default_rng(0).random((4, 4 << 20), np.float32)
    tensor = binary_input("x", "FP32", x.shape, x.nbytes)
    with client(server, authority.client_context()) as http:
        reply = infer(http, "same", [tensor], x.tobytes(), parameters={"binary_data_output": True})
    assert np.array_equal(Answer(reply).arrays["y"], x)
    with authority.channel(server.grpc_address) as channel:
        metadata = [("authorization", "Bearer second")]
        reply = rpc.stub(channel).ModelInfer(rpc.request("same", x=x), metadata=metadata)
    assert np.array_equal(rpc.arrays(reply)["y"], x)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server, authority):
    plain = socket.create_connection(("127.0.0.1", server.port), 30)
    with authority.client_context().wrap_socket(plain, server_hostname="127.0.0.1") as tls:
        tls.sendall(
            b"POST /v2/models/same/infer HTTP/1.1\r\nauthorization: Bearer second\r\n"
            b"content-length: 999999999\r\n\r\n"
        )
        assert tls.recv(4096).startswith(b"HTTP/1.1 413")
    assert "Traceback" not in server.log()


def test_clients_without_a_certificate_of_the_authority_are_refused(server, authority):
    for certificate in (None, trustme.CA().issue_cert("stranger")):
        context = ssl.create_default_context(cafile=authority.ca)
        if certificate:
            certificate.configure_cert(context)
        with client(server, context) as http, pytest.raises(httpx.TransportError):
            http.get("/v2/health/live")
    with pytest.raises(httpx.TransportError):
        server.http.get("/v2/health/live")
    assert grpc_code(server, authority, certificate=False) == "UNAVAILABLE"


def test_renewal_needs_no_restart_and_a_broken_pair_is_not_used(server, authority):
    def opens(context):
        try:
            with client(server, context) as http:
                return http.get("/v2").status_code == 200
        except httpx.TransportError:
            return False

    old, ingresses = authority.client_context(), server.children("app.ingress")
    with client(server, old) as connected:
        assert connected.get("/v2").status_code == 200
        trustme.CA().issue_cert("127.0.0.1").private_key_pem.write_to_path(authority.key)
        wait_until(lambda: "is not the key of" in server.log())
        assert opens(old)
        authority.replace()
        wait_until(lambda: opens(authority.client_context()))
        assert connected.get("/v2").status_code == 200
    assert grpc_code(server, authority) == "OK"
    old.load_verify_locations(authority.ca)
    assert not opens(old), "the earlier authority's clients must be out"
    assert server.children("app.ingress") == ingresses


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tls-cert cert.pem", "both --tls-cert and --tls-key"),
        ("--tls-cert cert.pem --tls-key nothing.pem", "nothing.pem cannot be read"),
        ("--tls-cert key.pem --tls-key cert.pem", "must be a certificate and its private key"),
    ],
)
def test_a_mistake_in_the_files_stops_the_start(model, authority, flags, message):
    result = ortserve("serve", model, *flags.split(), cwd=authority.cert.parent)
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())


def test_the_variable_holds_a_key_on_each_line(monkeypatch):
    from ortserve.app.cli.serve import _keys

    monkeypatch.setenv("ORTSERVE_API_KEY", "open sesame\r\n\r\nsecond\n")
    assert _keys(None) == ("open sesame", "second")
    assert _keys(["flag"]) == ("flag",)
