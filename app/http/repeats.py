"""Chooses the shorter way for a request of a known form. It never refuses one by itself."""

from collections.abc import Callable
from time import monotonic

from app.errors import RequestError
from app.http.coding import chosen_coding
from app.http.front import Front, read_deadline, refusal
from app.http.incoming import Incoming
from app.http.replies import Response
from app.inference.plans import key_for
from app.inference.repeats import RepeatCall
from app.protocol.infer import infer
from app.protocol.repeats import MOST_BODY_BYTES, dissect
from workers.tensors import Array


def start_repeat(
    front: Front, incoming: Incoming, done: Callable[[Incoming, Response | None], None]
) -> RepeatCall | None:
    """None, now or through `done`, leaves the request to `Front.respond`."""
    route, headers, body = incoming.route, incoming.headers, incoming.body
    inference = front.inference
    if (
        route.handler is not infer
        or not isinstance(body, bytes)
        or len(body) > MOST_BODY_BYTES
        or incoming.method != b"POST"
        or incoming.error
        or inference.refusing
        or front.follows_each
        or b"content-encoding" in headers
        or (b"accept-encoding" in headers and chosen_coding(headers[b"accept-encoding"]))
    ):
        return None
    started, timeout = monotonic(), front.settings.deadline
    try:
        model = inference.find(route.model, route.version)
        skeleton, arrays, tail = dissect(body, headers.get(b"inference-header-content-length"))
        if not (repeat := model.repeats.get(skeleton)):
            return None
        if b"x-deadline-ms" in headers:
            timeout = read_deadline(headers[b"x-deadline-ms"])
        call = RepeatCall(inference, model, started, repeat.timeout or timeout)
        if model.earliest_finish > call.deadline:
            return None
        berth = inference.jobs.take_berth(repeat.layout)
        if not repeat.fill(berth, arrays, tail):
            inference.jobs.return_berth(berth)
            return None
        if repeat.layout.reads_values:
            berth.part.key = key_for(repeat.layout.plan, model.findings, berth.inputs) or 0
    except RequestError:
        return None

    def deliver(ending: list[Array] | RequestError | None) -> None:
        if isinstance(ending, list):
            done(incoming, Response(200, repeat.header_lines, (repeat.reply(ending),)))
        else:
            done(incoming, refusal(incoming, ending) if ending else None)

    call.rows, incoming.started = repeat.rows, started
    call.submit(berth, deliver)
    return call
