"""Runs the handlers in this process, on models that return their inputs."""

import asyncio
import json
from types import SimpleNamespace

from ortserve.app.formats.entry import Port, Signature
from ortserve.app.inference.model import Forms
from ortserve.app.protocol.exchange import Request
from ortserve.app.protocol.infer import infer
from ortserve.app.protocol.rows import predict
from ortserve.app.task_api.task import Task
from ortserve.workers.ipc.tensors import DTYPES


def port(name="x", datatype="FP32", shape=(-1, -1), **fields):
    return Port(name=name, datatype=datatype, shape=shape, **fields)


class Echo:
    """Stands in for both the model and the call, and keeps what it was fed."""

    name, version = "echo", "1"
    task = Task(None)
    entry = SimpleNamespace(load_spec="a graph")
    reply_parameters = None

    def __init__(self, *ports, batched=True, max_rows=None, shared=(), outputs=None):
        ports = {p.name: p for p in ports or [port()]}
        if outputs is None:
            outputs = [p for p in ports.values() if not p.optional and p.name not in shared]
        self.signature = Signature(
            inputs=ports, outputs={p.name: p for p in outputs}, batched=batched, max_rows=max_rows
        )
        self.traits = SimpleNamespace(shared_inputs=shared)
        self.all_outputs = tuple(self.signature.outputs)
        self.forms = Forms()
        self.feeds = []
        self.events = []

    def model(self, name, version):
        self.feeds, self.events = [], []
        return self

    def hold(self, size):
        pass

    def set_timeout(self, seconds):
        self.events.append(seconds)

    def refuse_if_hopeless(self, model):
        self.events.append("admission")

    async def infer(self, model, inputs, wanted):
        for name, array in inputs.items():
            assert array.dtype == DTYPES[self.signature.inputs[name].datatype]
        self.feeds.append(inputs)
        return {name: inputs[name] for name in wanted}

    async def infer_all(self, model, feeds, wanted):
        return [await self.infer(model, inputs, wanted) for inputs in feeds]

    def handle(self, handler, body, header_length=None):
        if not isinstance(body, bytes | memoryview):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        headers = {}
        if header_length is not None:
            headers[b"inference-header-content-length"] = str(header_length).encode()
        return handler(Request(self.name, None, headers, body, self, None))

    def reply(self, handler, body, header_length=None):
        return _LOOP.run_until_complete(self.handle(handler, body, header_length))

    def tensors(self, body):
        return json.loads(b"".join(self.reply(infer, body).chunks))["outputs"]

    def rows(self, instances):
        text = instances if isinstance(instances, str) else json.dumps(instances)
        reply = self.reply(predict, f'{{"instances": {text}}}')
        return json.loads(b"".join(reply.chunks))["predictions"]


_LOOP = asyncio.new_event_loop()


def body_of(data, shape, datatype="FP32"):
    """A request whose values are the JSON text `data`."""
    tensor = f'"name":"x","datatype":"{datatype}","shape":{list(shape)},"data":{data}'
    return f'{{"inputs":[{{{tensor}}}]}}'
