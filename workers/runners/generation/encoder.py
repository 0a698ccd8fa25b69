"""Runs an encoder on one source or on several, and leaves its output on the device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.arena import copyable
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners.gpu.device_api import Memory
from ortserve.workers.sessions import open_session

_MASK = "attention_mask"
# In one run of several sources. Beyond that, reading the weights is a small part of the time.
_MOST_TOKENS = 256


def encoder_feed(names: list[str], *sources: Array) -> Tensors:
    """The sources have one length."""
    rows = np.stack(sources) if sources[1:] else copyable(sources[0])[None]
    values = rows, np.ones(rows.shape[:2], np.int64)
    return dict(zip(names, values, strict=False))


class Encoder:
    def __init__(self, path: str, load_spec: LoadSpec, device: Device, memory: Memory) -> None:
        options = memory.provider_options(False)
        self.session = open_session(path, load_spec, device, provider_options=options)
        self._device = device.kind
        self._inputs = [port.name for port in self.session.get_inputs()]
        if self._inputs[1:] not in ([], [_MASK]):
            raise LoadError(f"the encoder must take one input and at most a mask: {self._inputs}")

    def __call__(self, *sources: Array) -> Any:
        binding = self.session.io_binding()
        # A binding does not keep its host arrays alive.
        feed = encoder_feed(self._inputs, *sources)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(self.session.get_outputs()[0].name, self._device)
        self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    def together(self, sources: Sequence[Array]) -> dict[int, Any]:
        """On a CPU, with rows proved independent: by their place, the outputs that shared a run.

        Only sources of one length share one. Padding would cost about what a run saves.
        """
        runs: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
        for place, length in enumerate(map(len, sources)):
            if (len(runs[length][-1]) + 1) * length > _MOST_TOKENS:
                runs[length].append([])
            runs[length][-1].append(place)
        encoded = {}
        for places in (each for some in runs.values() for each in some if len(each) > 1):
            output = self(*(sources[place] for place in places))
            for place, row in zip(places, output.numpy(), strict=True):
                encoded[place] = ort.OrtValue.ortvalue_from_numpy(row[None].copy())
        return encoded
