"""A certificate authority for tests, and a server that demands its certificates."""

import contextlib
import ssl

import grpc
import httpx
import trustme

from tests.rpc import OWN_CONNECTION
from tests.serving import free_port, serving, wait_until


class Authority:
    def __init__(self, folder):
        self.ca, self.cert, self.key = (folder / f"{n}.pem" for n in ("ca", "cert", "key"))
        self.replace()

    def replace(self):
        """Writes the files of a new authority over those of the last."""
        authority = trustme.CA()
        own, self.client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
        authority.cert_pem.write_to_path(self.ca)
        own.cert_chain_pems[0].write_to_path(self.cert)
        own.private_key_pem.write_to_path(self.key)

    def client_context(self):
        context = ssl.create_default_context(cafile=self.ca)
        self.client.configure_cert(context)
        return context

    def channel(self, address, certificate=True):
        own = self.client.private_key_pem.bytes(), self.client.cert_chain_pems[0].bytes()
        credentials = grpc.ssl_channel_credentials(
            self.ca.read_bytes(), *own if certificate else ()
        )
        return grpc.secure_channel(address, credentials, OWN_CONNECTION)


@contextlib.contextmanager
def secure_serving(authority, *arguments):
    port = free_port()
    files = "--tls-cert", authority.cert, "--tls-key", authority.key
    flags = *files, "--tls-client-ca", authority.ca, "--metrics-port", port
    with serving(*arguments, *flags, wait=False, grpc=True) as server:

        def is_ready():
            assert server.process.poll() is None, server.log()
            with contextlib.suppress(httpx.TransportError):
                return server.http.get(f"http://127.0.0.1:{port}/v2/health/ready").is_success

        wait_until(is_ready, 150)
        yield server
