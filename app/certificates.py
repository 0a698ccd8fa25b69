"""The server's TLS files, read again as they are renewed. A pair that does not load is not used."""

import asyncio
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from ortserve.app.errors import UserError
from ortserve.app.settings import Tls
from ortserve.workers.ipc.logs import log

POLL_SECONDS = 1.0


class Pems(NamedTuple):
    cert: bytes
    key: bytes
    client_ca: bytes | None


class Certificates:
    def __init__(self, files: Tls) -> None:
        """Raises UserError."""
        self._files = files
        self.pems = self._read()
        self._context = self._load()
        # A listener keeps one context for good, so each handshake is handed on to the newest.
        self.listening_context = self._context
        self.listening_context.sni_callback = self._use_newest

    async def follow(self, *, announce: bool) -> NoReturn:
        complaint = ""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                renewed = await asyncio.to_thread(self._renew)
            except UserError as error:
                if announce and complaint != str(error):
                    log.error("the earlier TLS certificate stays in use: %s", error)
                complaint = str(error)
            else:
                complaint = ""
                if renewed and announce:
                    log.info("the TLS files have changed, and new connections use them")

    def _renew(self) -> bool:
        if (pems := self._read()) == self.pems:
            return False
        context = self._load()
        # gRPC takes the bytes, which must be those that were just checked.
        if pems != self._read():
            return False
        self.pems, self._context = pems, context
        return True

    def _use_newest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._context

    def _read(self) -> Pems:
        cert, key, client_ca = self._files.cert, self._files.key, self._files.client_ca
        try:
            authority = Path(client_ca).read_bytes() if client_ca else None
            return Pems(Path(cert).read_bytes(), Path(key).read_bytes(), authority)
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}") from None

    def _load(self) -> ssl.SSLContext:
        files = self._files

        def no_password() -> NoReturn:
            raise UserError(f"--tls-key {files.key} has a passphrase; give the key without one")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(files.cert, files.key, no_password)
        except OSError as error:
            if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise UserError(f"{files.key} is not the key of {files.cert}") from None
            raise UserError(
                f"--tls-cert {files.cert} and --tls-key {files.key} must be a certificate "
                f"and its private key, in PEM form: {error}"
            ) from None
        if files.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            # A ticket would let a client in again after its authority was taken out of the file.
            context.options |= ssl.OP_NO_TICKET
            context.num_tickets = 0
            try:
                context.load_verify_locations(files.client_ca)
            except OSError:
                raise UserError(
                    f"--tls-client-ca {files.client_ca} must hold certificates in PEM form"
                ) from None
        return context
