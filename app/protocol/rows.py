"""POST /v1/models/{name}:predict: rows in, rows out, as TensorFlow Serving and KServe v1."""

import asyncio
import json
import re
from typing import Any

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import StreamsRows, TakesParameters, TakesRows
from ortserve.app.protocol.documents import NOTHING, Misshapen, explain, read_document
from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import JSON, Reply, Request
from ortserve.app.protocol.footprint import COUNTED_BYTES, hold_json_of, hold_objects, hold_tensors
from ortserve.app.protocol.instances import RowFeed, read_instances, split_rows
from ortserve.app.protocol.multipart import is_multipart, read_row
from ortserve.app.protocol.nesting import ALL_BUT_STRUCTURE, BLANK_BRACKETS
from ortserve.app.protocol.predictions import write_predictions
from ortserve.app.protocol.reading import MISFITS, SHORT_BYTES, packer, read_plain
from ortserve.app.protocol.scanning import SLICE_BYTES
from ortserve.workers.ipc.tensors import DATATYPES, Tensors


class InstancesBody(msgspec.Struct, gc=False):
    instances: msgspec.Raw


class _BodyWithParameters(InstancesBody, gc=False):
    parameters: msgspec.Raw = msgspec.Raw(b"null")


_BODY = msgspec.json.Decoder(InstancesBody)
_ROWS_BODY = msgspec.json.Decoder(_BodyWithParameters)
_PARAMETERS = msgspec.json.Decoder(dict[str, Any] | None)
_MAX_PARAMETER_BYTES = 1 << 16
_FORM = 'this route takes {"instances": [ROW, ...]}'
# A first row that is a string, or else an object, with its first key.
_FIRST_ROW = re.compile(rb'\[\s*(?:"|\{\s*("(?:[^"\\]|\\.)*"))')


async def predict(request: Request) -> Reply:
    call = request.call
    model = call.model(request.model, request.version)
    call.refuse_if_hopeless(model)
    if isinstance(model.task, TakesRows) and (reply := await _predict_with_task(request, model)):
        return reply
    signature = model.signature
    if len(request.body) > COUNTED_BYTES:
        await hold_tensors(call, request.body, signature, copies=1)
    try:
        body, lifted = await read_document(request.body, _BODY, NOTHING)
    except Misshapen as error:
        tensors = f'/v2/models/{model.name}/infer takes {{"inputs": [TENSOR, ...]}}'
        raise Invalid(f"{error}; {_FORM}, and {tensors}") from None
    text, structure, feeds = body.instances, None, None
    if len(text) <= SHORT_BYTES and not lifted:
        structure = (short := bytes(text)).translate(None, ALL_BUT_STRUCTURE)
        if form := model.forms.get(structure):
            name, rows, (shape, dtype, pack, decode) = form
            try:
                values = pack(*decode(b"[%b]" % short.translate(BLANK_BRACKETS)))
                feeds = [RowFeed(rows, {name: np.ndarray(shape, dtype, values)})]
            except MISFITS:
                pass
    if feeds is None:
        feeds = await read_instances(text, signature, model.traits.shared_inputs, lifted)
        if structure:
            _keep_form(model, structure, feeds)
    if feeds and model.entry.load_spec is None:
        results = [await _infer_with_task(request, model, feed) for feed in feeds]
    elif len(feeds) == 1:
        results = [await call.infer(model, feeds[0].tensors, model.all_outputs)]
    elif feeds:
        results = await call.infer_all(model, [feed.tensors for feed in feeds], model.all_outputs)
    else:
        return Reply([b'{"predictions":[]}'])
    if signature.max_rows:
        call.rows = sum(len(feed.rows) for feed in feeds)
    for outputs in results:
        hold_json_of(call, outputs)
    return Reply([b'{"predictions":', *await write_predictions(feeds, results, signature), b"}"])


async def _infer_with_task(request: Request, model: Model, feed: RowFeed) -> Tensors:
    """No worker divides these rows, and the user's code counts on its max_batch_size."""
    if (most := model.signature.max_rows) and len(feed.rows) > most:
        raise Invalid(f"expected 1 to {most} instances (max_batch_size), got {len(feed.rows)}")
    outputs: Tensors = await model.task.infer(request.call, model, feed.tensors, model.all_outputs)
    if missing := set(model.all_outputs) - outputs.keys():
        raise Invalid(f"the model left out {min(missing)!r}; use /v2/models/{model.name}/infer")
    return outputs


def _keep_form(model: Model, structure: bytes, feeds: list[RowFeed]) -> None:
    """Bare rows of numbers that have the same brackets and commas will make the same feed."""
    if len(feeds) == 1 and feeds[0].stacked and b"{" not in structure:
        ((name, array),) = feeds[0].tensors.items()
        short = packer(array.shape, DATATYPES[array.dtype])
        if short and array.size == structure.count(b",") + 1:
            model.forms.keep(structure, (name, feeds[0].rows, short))


async def _predict_with_task(request: Request, model: Model) -> Reply | None:
    """None where the rows are tensors."""
    task: TakesRows = model.task
    if is_multipart(request.headers.get(b"content-type", b"")):
        row, others = await asyncio.to_thread(read_row, request, task.row_schemas[0])
        if isinstance(task, TakesParameters):
            return await _answer(request, model, task.with_parameters(others), [row])
        return await _answer(request, model, task, [row | others])
    try:
        body, _ = await read_document(request.body, _ROWS_BODY, NOTHING, lift=False)
    except Misshapen as error:
        raise Invalid(f"{error}; {_FORM}") from None
    if model.entry.load_spec and _are_tensors(body.instances, model):
        return None
    await hold_objects(request.call, body.instances)
    cells = await split_rows(body.instances) if len(body.instances) > SLICE_BYTES else None
    try:
        if cells is None:
            rows = read_plain(body.instances)
        else:
            # One by one, since a thread that is inside the parser holds the loop too.
            rows = await asyncio.to_thread(lambda: [read_plain(cell) for cell in cells])
    except (ValueError, RecursionError) as error:
        raise Invalid(f"instances: {explain(error, body.instances)}") from None
    if not isinstance(rows, list):
        raise Invalid("instances must be an array, with one entry for each row")
    if isinstance(task, TakesParameters):
        task = task.with_parameters(read_parameters(body.parameters))
    return await _answer(request, model, task, rows)


def read_parameters(text: msgspec.Raw) -> dict[str, Any]:
    if len(text) > _MAX_PARAMETER_BYTES:
        raise Invalid(f"the parameters may take at most {_MAX_PARAMETER_BYTES} bytes")
    try:
        return _PARAMETERS.decode(text) or {}
    except (ValueError, RecursionError) as error:
        raise Invalid(f"parameters: {explain(error, text)}") from None


async def _answer(request: Request, model: Model, task: TakesRows, rows: list[Any]) -> Reply:
    if isinstance(task, StreamsRows) and task.streams and request.headers.get(b"accept") != JSON:
        if len(rows) != 1:
            raise Invalid(
                f"{model.name!r} streams the results of one row; for several, send "
                "'Accept: application/json'"
            )
        await task.stream_row(request.call, rows[0], lambda one: send_event(request, _json(one)))
        return await end_events(request)
    pieces = []
    for prediction in await task.predict_rows(request.call, model, rows):
        pieces.append(_json(prediction))
        if len(pieces[-1]) > SLICE_BYTES // 8:
            await asyncio.sleep(0)
    return Reply([b'{"predictions":[%b]}' % b",".join(pieces)])


def _json(value: Any) -> bytes:
    # The standard library's encoder, because it alone writes NaN and integers of any size.
    return json.dumps(value, separators=(",", ":")).encode()


def _are_tensors(instances: msgspec.Raw, model: Model) -> bool:
    """A task's own row is a string, or an object that does not start with an input's name."""
    first = _FIRST_ROW.match(memoryview(instances))
    return not first or bool(
        first[1]
        and json.loads(str(first[1], "utf-8", "replace"), strict=False) in model.signature.inputs
    )
