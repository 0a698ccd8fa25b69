"""Runs an encoder on one source, and leaves its output on the device."""

from typing import Any

import numpy as np

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.arena import copyable
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners.gpu.device_api import Memory
from ortserve.workers.sessions import open_session

_MASK = "attention_mask"


def encoder_feed(names: list[str], source: Array) -> Tensors:
    values = copyable(source)[None], np.ones((1, len(source)), np.int64)
    return dict(zip(names, values, strict=False))


class Encoder:
    def __init__(self, path: str, load_spec: LoadSpec, device: Device, memory: Memory) -> None:
        options = memory.provider_options(False)
        self.session = open_session(path, load_spec, device, provider_options=options)
        self._device = device.kind
        self._inputs = [port.name for port in self.session.get_inputs()]
        if self._inputs[1:] not in ([], [_MASK]):
            raise LoadError(f"the encoder must take one input and at most a mask: {self._inputs}")

    def __call__(self, source: Array) -> Any:
        binding = self.session.io_binding()
        # A binding does not keep its host arrays alive.
        feed = encoder_feed(self._inputs, source)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(self.session.get_outputs()[0].name, self._device)
        self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0]
