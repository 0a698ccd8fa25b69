"""An ingress's gRPC server. All of them share one port, which the parent keeps for them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.certificates import Certificates
from ortserve.app.errors import NotFound, Unavailable
from ortserve.app.ingress.gate import CONTROL_BYTES, Gate
from ortserve.app.ingress.grpc import codec
from ortserve.app.ingress.grpc.control import OPEN_METHODS, answer_control
from ortserve.app.ingress.grpc.core import Core, Method, Rpc
from ortserve.app.ingress.grpc.front import STALL_SECONDS, GrpcFront
from ortserve.app.ingress.grpc.infer import SERVICE, InferStream, model_infer

_HEALTH = "grpc.health.v1.Health"
_Health = health_pb2.HealthCheckResponse
# Of 10 ms each. Counted in steps, since a loop that was not run has seen no calls either.
LULL_STEPS = 10
LONGEST_HOLD_SECONDS = 1.0
# A stream that was opened just before the GOAWAY has this long to send its requests.
LAST_STREAM_SECONDS = 0.5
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
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._front = front = GrpcFront(gate)
        gate.inference.grpc_counts = lambda: (front.calls, front.open_requests)

        def in_task(answer: Callable[[Rpc, bytes], Any], needs_key: bool = False) -> Method:
            return front.unary(lambda rpc, data: front.run(rpc, answer(rpc, data)), needs_key)

        methods = {
            f"/{SERVICE}/{name}": in_task(
                lambda rpc, data: answer_control(gate, rpc.method, data),
                needs_key=name not in OPEN_METHODS,
            )
            for name in pb.DESCRIPTOR.services_by_name[SERVICE.partition(".")[2]].methods_by_name
        } | {
            f"/{SERVICE}/ModelInfer": front.unary(partial(model_infer, front)),
            f"/{SERVICE}/ModelStreamInfer": front.streaming(
                lambda r: InferStream(front, r).serve()
            ),
            f"/{_HEALTH}/Check": in_task(self._check),
            f"/{_HEALTH}/Watch": in_task(self._watch),
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": front.streaming(_reflect),
        }
        slots = gate.inference.slots
        largest = min(gate.settings.max_body, slots.largest, (1 << 31) - 1)
        self._core = Core(methods, _OPTIONS | {"grpc.max_receive_message_length": largest}, slots)

    async def serve(self, address: str, certificates: Certificates | None) -> None:
        self._core.start(address, certificates and _credentials(certificates))
        await self._front.end_stalled()

    async def drain(self) -> None:
        """Sends clients elsewhere with GOAWAY, and returns once all that was taken is answered."""
        # gRPC cancels a call that crosses its GOAWAY. Replies are held back until calls have
        # stopped coming, so that a client which waits for its replies has none under way.
        front, loop = self._front, asyncio.get_running_loop()
        front.postponed, latest = [], loop.time() + LONGEST_HOLD_SECONDS
        quiet = 0
        while quiet < LULL_STEPS and loop.time() < latest:
            before = front.calls
            await asyncio.sleep(0.01)
            quiet = quiet + 1 if front.calls == before else 0
        stopping = self._core.stop()
        await asyncio.sleep(0.01)
        postponed, front.postponed = front.postponed, None
        for finish in postponed:
            finish()
        await asyncio.sleep(LAST_STREAM_SECONDS)
        front.closed = True
        while front.open_requests or front.receiving:
            await asyncio.sleep(0.01)
        for rpc in list(front.running):
            if rpc.method == "ModelStreamInfer":
                front.fail(rpc, Unavailable("the server is shutting down"))
        # Replies may still be on their way.
        await asyncio.wait([stopping], timeout=STALL_SECONDS)

    def _health(self, data: bytes) -> Any:
        request = codec.parse(health_pb2.HealthCheckRequest, data, CONTROL_BYTES)
        if request.service not in ("", SERVICE):
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status="NOT_SERVING" if self._gate.inference.problem else "SERVING")

    async def _check(self, _: Rpc, data: bytes) -> Any:
        if (health := self._health(data)).status == _Health.SERVICE_UNKNOWN:
            raise NotFound(f"the services are '' and '{SERVICE}'")
        return health.SerializeToString()

    async def _watch(self, rpc: Rpc, data: bytes) -> None:
        told = None
        while True:
            if (health := self._health(data)) != told:
                rpc.write((told := health).SerializeToString())
            self._gate.check_open()
            await asyncio.sleep(0.1)


async def _reflect(rpc: Rpc) -> None:
    servicer = reflection.ReflectionServicer((SERVICE, _HEALTH, reflection.SERVICE_NAME))
    while (data := await rpc.read()) is not None:
        request = codec.parse(reflection_pb2.ServerReflectionRequest, data, CONTROL_BYTES)
        (response,) = servicer.ServerReflectionInfo([request], None)
        rpc.write(response.SerializeToString())
        while rpc.is_backed_up():
            await asyncio.sleep(0.01)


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
