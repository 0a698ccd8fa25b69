"""An ingress's gRPC server. All of them share one port, which the parent keeps for them."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc
from starlette.types import ASGIApp
from tritonclient.grpc import service_pb2 as pb

from app.certificates import Certificates
from app.errors import NotFound, RequestError, Unavailable, Unimplemented
from app.grpc import codec
from app.grpc.control import OPEN_METHODS, Control, response_bytes
from app.grpc.front import STALL_SECONDS, Front
from app.grpc.infer import SERVICE, Stream, model_infer
from app.inference.gate import NOTICE_SECONDS
from app.settings import Settings

_HEALTH = "grpc.health.v1.Health"
_Health = health_pb2.HealthCheckResponse
_FOR_EVER = 1e8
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
        self._server = grpc.aio.server(options=list((_OPTIONS | limit).items()))
        # To gRPC every method reads a stream. It would otherwise take in a whole message before
        # the key is checked, and wait for ever for one that stalls.
        unary = grpc.stream_unary_rpc_method_handler
        streaming = grpc.stream_stream_rpc_method_handler
        methods = pb.DESCRIPTOR.services_by_name[SERVICE.partition(".")[2]].methods_by_name
        inference = {name: unary(partial(self._control_call, name)) for name in methods}
        inference["ModelInfer"] = unary(partial(model_infer, front))
        inference["ModelStreamInfer"] = streaming(self._stream)
        health = {"Check": unary(self._check), "Watch": streaming(self._watch)}
        for service, handlers in ((SERVICE, inference), (_HEALTH, health)):
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_Reflection(front), self._server)

    async def serve(self, address: str, certificates: Certificates | None) -> None:
        if certificates:
            self._server.add_secure_port(address, _credentials(certificates))
        else:
            self._server.add_insecure_port(address)
        await self._server.start()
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
        stopping = asyncio.create_task(self._server.stop(_FOR_EVER))
        await asyncio.sleep(0.01)
        front.released.set()
        while front.open_requests or not front.gate.closed:
            await asyncio.sleep(0.01)
        for stream in self._streams:
            stream.end(Unavailable("the server is shutting down"))
        # Replies may still be on their way.
        await asyncio.wait([stopping], timeout=STALL_SECONDS)

    async def _stream(self, _: object, context: Any) -> None:
        await Stream(self._front, context).serve(self._streams)

    async def _control_call(self, name: str, _: object, context: Any) -> Any:
        front = self._front
        try:
            if name not in OPEN_METHODS:
                front.check_key(context)
            if (method := self._control.methods.get(name)) is None:
                raise Unimplemented(f"this server does not support {name}")
            request = codec.parse(getattr(pb, f"{name}Request"), await front.receive(context))
            return response_bytes(getattr(pb, f"{name}Response"), await method(request))
        except Exception as error:
            return await front.abort(context, name, error)

    async def _health_service(self, context: Any) -> str:
        data = await self._front.receive(context)
        return str(codec.parse(health_pb2.HealthCheckRequest, data).service)

    def _health(self, service: str) -> int:
        if service not in ("", SERVICE):
            return int(_Health.SERVICE_UNKNOWN)
        return int(_Health.NOT_SERVING if self._front.inference.problem else _Health.SERVING)

    async def _check(self, _: object, context: Any) -> Any:
        try:
            status = self._health(await self._health_service(context))
            if status == _Health.SERVICE_UNKNOWN:
                raise NotFound(f"the services are '' and '{SERVICE}'")
        except RequestError as error:
            return await self._front.abort(context, "Check", error)
        return _Health(status=status).SerializeToString()

    async def _watch(self, _: object, context: Any) -> None:
        told = None
        try:
            service = await self._health_service(context)
            while True:
                if (status := self._health(service)) != told:
                    await context.write(_Health(status=(told := status)).SerializeToString())
                self._front.gate.check_open()
                await asyncio.sleep(0.1)
        except RequestError as error:
            await self._front.abort(context, "Watch", error)


class _Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, front: Front) -> None:
        super().__init__((SERVICE, _HEALTH, reflection.SERVICE_NAME))
        self._front = front

    async def ServerReflectionInfo(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        try:
            self._front.check_key(context)
        except RequestError as error:
            await self._front.abort(context, "ServerReflectionInfo", error)
        async for response in super().ServerReflectionInfo(requests, context):
            yield response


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
