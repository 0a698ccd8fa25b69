"""Server-sent events, each of which holds JSON."""

from ortserve.app.protocol.exchange import Reply, Request

EVENT_STREAM = b"text/event-stream; charset=utf-8"


def event(json: bytes) -> bytes:
    return b"data: %b\n\n" % json


async def send_event(request: Request, json: bytes, name: str = "") -> None:
    """Returns once the client has room for more. An error after the first becomes an event."""
    model = request.call.label
    data = b"event: %b\n%b" % (name.encode(), event(json)) if name else event(json)
    await request.stream.write(EVENT_STREAM, model.version_header if model else b"", data)


async def end_events(request: Request) -> Reply:
    await send_event(request, b"[DONE]")
    return Reply([], EVENT_STREAM)
