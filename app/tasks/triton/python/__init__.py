"""Triton's Python backend. Each instance of a `model.py` is a process that its ingress owns."""

import copy
import functools
import json
import weakref
from collections.abc import AsyncGenerator, Hashable, Iterator
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from ortserve.app.errors import RequestError, UserError
from ortserve.app.formats import triton_config
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.triton_config import Config
from ortserve.app.formats.triton_entry import configured_entry, python_file
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.machine import share
from ortserve.app.protocol.capabilities import Response
from ortserve.app.tasks.triton import ConfiguredTask, Reader
from ortserve.app.tasks.triton.python.instances import Instances
from ortserve.app.tasks.triton.python.leases import in_arena
from ortserve.app.tasks.triton.python.process import Process
from ortserve.app.tasks.triton.python.waiting import InstanceJob
from ortserve.workers.ipc.python_model import Initialize
from ortserve.workers.ipc.tensors import Tensors


class PythonModel(ConfiguredTask):
    @classmethod
    def complete(cls, entry: ModelEntry, read: Reader) -> ModelEntry:
        assert entry.triton
        file = python_file(Path(entry.folder), entry.triton)
        if b"auto_complete_config" in file.read_bytes():
            stamps = tuple(entry.files.ingress.items())
            text = _auto_complete(str(file), entry.name, json.dumps(entry.triton), stamps)
            config, where = triton_config.read_config(file.parents[1], text)
            completed = configured_entry(entry.name, file.parent, config, where)
            entry = replace(
                completed, files=entry.files, labels=entry.labels, warnings=entry.warnings
            )
        if not entry.outputs:
            raise UserError(
                f"{entry.name}: neither config.pbtxt nor auto_complete_config names an output"
            )
        return entry

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        config = copy.deepcopy(served.signature.config)
        self._ragged = {each["name"] for each in config["input"] if each["allow_ragged_batch"]}
        file = python_file(Path(served.entry.folder), config)
        seats = list(_seats(config))
        common = {
            "model_config": json.dumps(config),
            "model_repository": str(file.parents[1]),
            "model_version": served.entry.version,
            "model_name": served.entry.name,
        }
        processes = [Process(Initialize(str(file), common | seat, False)) for seat in seats]
        try:
            for process in processes:
                process.wait_until_initialized()
        except UserError:
            for process in processes:
                process.kill()
            raise
        self._instances = Instances(served, processes)
        weakref.finalize(self, self._instances.close_soon).atexit = False

    async def close(self) -> None:
        await self._instances.close()

    async def stream(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> AsyncGenerator[Response, None]:
        self._instances.attach(call.inference)
        rows = len(next(iter(inputs.values()))) if inputs and model.signature.batched else 1
        key = {n: None if n in self._ragged else a.shape[1:] for n, a in inputs.items()}
        placed = await in_arena(call.inference.slots, inputs, wait=bool(call.answered))
        level = model.level(call.priority)
        job = InstanceJob(call, placed, wanted, rows, tuple(sorted(key.items())), level)
        del placed
        call.submitted = call.submitted or job.queued
        call.rows += rows
        self._instances.waiting.add(job)
        response: Response | RequestError | None
        try:
            while True:
                response = await job.responses.get()
                if not isinstance(response, Response):
                    raise response
                call.answered = monotonic()
                call.run_seconds = call.answered - job.started
                yield response
                if response.final:
                    return
        finally:
            # An error's traceback refers to this frame, and the cycle would hold the slots.
            response = None
            self._instances.waiting.discard(job)
            if job.cancel:
                job.cancel()


@functools.lru_cache(256)
def _auto_complete(file: str, name: str, config: str, stamps: Hashable) -> str:
    process = Process(Initialize(file, {"model_name": name, "model_config": config}, True))
    try:
        return process.wait_until_initialized().config
    finally:
        process.kill()


def _seats(config: Config) -> Iterator[dict[str, str]]:
    """What `initialize` is told of each instance. The groups are filled in as Triton does."""
    default = triton_config.instance_group() | {"name": config["name"]}
    groups = config["instance_group"] = config["instance_group"] or [default]
    for number, group in enumerate(groups):
        usable = [gpu for gpu in group["gpus"] or share.gpus() if gpu in share.gpus()]
        if group["kind"] == "KIND_AUTO":
            group["kind"] = "KIND_GPU" if usable else "KIND_CPU"
        if group["kind"] == "KIND_GPU" and not usable:
            raise UserError(f"{config['name']} asks for a GPU that this server does not have")
        group["gpus"] = usable if group["kind"] == "KIND_GPU" else []
        group["name"] = group["name"] or f"{config['name']}_{number}"
        group["count"] = max(1, group["count"])
        for index in range(group["count"]):
            for device in group["gpus"] or [0]:
                yield {
                    "model_instance_kind": group["kind"].removeprefix("KIND_"),
                    "model_instance_name": f"{group['name']}_{index}",
                    "model_instance_device_id": str(device),
                }
