"""An ingress's gRPC server. All of them share one port, which the parent keeps for them."""

import asyncio
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from starlette.types import ASGIApp
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.certificates import Certificates
from ortserve.app.errors import NotFound, RequestError, Unavailable, Unimplemented
from ortserve.app.inference.gate import NOTICE_SECONDS
from ortserve.app.ingress.grpc import codec
from ortserve.app.ingress.grpc.control import OPEN_METHODS, Control, response_bytes
from ortserve.app.ingress.grpc.core import Core, Handler, Rpc
from ortserve.app.ingress.grpc.front import STALL_SECONDS, Front
from ortserve.app.ingress.grpc.infer import SERVICE, Stream, model_infer
from ortserve.app.settings import Settings

_HEALTH = "grpc.health.v1.Health"
_Health = health_pb2.HealthCheckResponse
# Of 10 ms each. Counted in steps, since a loop that was not run has seen no calls either.
LULL_STEPS = 10
LONGEST_HOLD_SECONDS = 1.0
_OPTIONS = {
    "grpc.so_reuseport": 1,
    "grpc.max_send_message_length": -1,
    # Past these, gRPC cancels calls at random. Overload is for admission to answer.
    "grpc.server.max_pending_requests": 1 << 16,
    "grpc.server.max_pending_requests_hard_limit": 1 << 16,
    "grpc.server_handshake_timeout_ms": int(STALL_SECONDS * 1e3),
    # Clients may ping as they like, and a peer that has vanished frees what it held.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": 60_000,
}


class GrpcServer:
    def __init__(self, settings: Settings, front: Front, control: ASGIApp) -> None:
        self._front = front
        self._control = Control(control)
        self._streams: set[Stream] = set()
        limit = {"grpc.max_receive_message_length": min(settings.max_body, (1 << 31) - 1)}
        methods = pb.DESCRIPTOR.services_by_name[SERVICE.partition(".")[2]].methods_by_name
        handlers: dict[str, Handler] = {
            **{f"/{SERVICE}/{name}": partial(self._control_call, name) for name in methods},
            f"/{SERVICE}/ModelInfer": partial(model_infer, front),
            f"/{SERVICE}/ModelStreamInfer": self._stream,
            f"/{_HEALTH}/Check": self._check,
            f"/{_HEALTH}/Watch": self._watch,
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": self._reflect,
        }
        self._core = Core(handlers, _OPTIONS | limit)

    async def serve(self, address: str, certificates: Certificates | None) -> None:
        self._core.start(address, certificates and _credentials(certificates))
        await self._front.end_stalled()

    async def drain(self) -> None:
        """Sends clients elsewhere with GOAWAY, and returns once all that was taken is answered."""
        await asyncio.sleep(NOTICE_SECONDS)
        # gRPC cancels a call that crosses its GOAWAY. Replies are held back until calls have
        # stopped coming, so that a client which waits for its replies has none under way.
        front, loop = self._front, asyncio.get_running_loop()
        front.released, latest = asyncio.Event(), loop.time() + LONGEST_HOLD_SECONDS
        quiet = 0
        while quiet < LULL_STEPS and loop.time() < latest:
            before = front.calls
            await asyncio.sleep(0.01)
            quiet = quiet + 1 if front.calls == before else 0
        stopping = self._core.stop()
        await asyncio.sleep(0.01)
        front.released.set()
        while front.open_requests or not front.gate.closed:
            await asyncio.sleep(0.01)
        for stream in self._streams:
            stream.end(Unavailable("the server is shutting down"))
        # Replies may still be on their way.
        await asyncio.wait([stopping], timeout=STALL_SECONDS)

    async def _stream(self, rpc: Rpc) -> None:
        await Stream(self._front, rpc).serve(self._streams)

    async def _control_call(self, name: str, rpc: Rpc) -> Any:
        front = self._front
        try:
            if name not in OPEN_METHODS:
                front.check_key(rpc)
            if (method := self._control.methods.get(name)) is None:
                raise Unimplemented(f"this server does not support {name}")
            request = codec.parse(getattr(pb, f"{name}Request"), await front.receive(rpc))
            return response_bytes(getattr(pb, f"{name}Response"), await method(request))
        except Exception as error:
            raise front.aborted(rpc, name, error) from None

    async def _health_service(self, rpc: Rpc) -> str:
        data = await self._front.receive(rpc)
        return str(codec.parse(health_pb2.HealthCheckRequest, data).service)

    def _health(self, service: str) -> int:
        if service not in ("", SERVICE):
            return int(_Health.SERVICE_UNKNOWN)
        return int(_Health.NOT_SERVING if self._front.inference.problem else _Health.SERVING)

    async def _check(self, rpc: Rpc) -> Any:
        try:
            status = self._health(await self._health_service(rpc))
            if status == _Health.SERVICE_UNKNOWN:
                raise NotFound(f"the services are '' and '{SERVICE}'")
        except RequestError as error:
            raise self._front.aborted(rpc, "Check", error) from None
        return _Health(status=status).SerializeToString()

    async def _watch(self, rpc: Rpc) -> None:
        told = None
        try:
            service = await self._health_service(rpc)
            while True:
                if (status := self._health(service)) != told:
                    await rpc.write(_Health(status=(told := status)).SerializeToString())
                self._front.gate.check_open()
                await asyncio.sleep(0.1)
        except RequestError as error:
            raise self._front.aborted(rpc, "Watch", error) from None

    async def _reflect(self, rpc: Rpc) -> None:
        servicer = reflection.ReflectionServicer((SERVICE, _HEALTH, reflection.SERVICE_NAME))
        try:
            self._front.check_key(rpc)
            while (data := await rpc.read()) is not None:
                request = codec.parse(reflection_pb2.ServerReflectionRequest, data)
                (response,) = servicer.ServerReflectionInfo([request], None)
                await rpc.write(response.SerializeToString())
        except RequestError as error:
            raise self._front.aborted(rpc, "ServerReflectionInfo", error) from None


def _credentials(certificates: Certificates) -> Any:
    used = None

    def renewed() -> Any:
        """gRPC calls it before each handshake. None keeps what it has."""
        nonlocal used
        if (pems := certificates.pems) is used:
            return None
        used = pems
        return grpc.ssl_server_certificate_configuration([(pems.key, pems.cert)], pems.client_ca)

    mutual = certificates.pems.client_ca is not None
    return grpc.dynamic_ssl_server_credentials(renewed(), renewed, mutual)
