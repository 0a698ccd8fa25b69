"""The ceiling: ONNX Runtime's fastest form and batch, with CUDA graphs and overlapped copies.

Whole batches wait in locked memory, so nothing is gathered, padded or split. Only the device
calls and the model's rewritten files are shared with the server.
"""

import ctypes
import itertools
import time

import numpy as np
from msgspec.structs import replace

from ortserve.workers.faults import LoadError, plain_words
from ortserve.workers.forms.graph import file_of
from ortserve.workers.forms.rewrites import mask_lengths, without_host_copies
from ortserve.workers.process.loading import load
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import forms
from ortserve.workers.runners.gpu.buckets import run_options
from ortserve.workers.runners.gpu.capture import bind_lengths


class _Turn:
    """One batch's tensors, on the host and on the device, and the graph that computes them."""

    def __init__(self, api, session, inputs, outputs, graph):
        self._api, self._session = api, session
        self._binding, self._options = session.io_binding(), run_options(graph, wait=False)
        self.inputs = [self._place(self._binding.bind_input, *each) for each in inputs.items()]
        self.outputs = [self._place(self._binding.bind_output, *each) for each in outputs.items()]
        if mask_lengths.INPUT in {each.name for each in session.get_overridable_initializers()}:
            bind_lengths(self._binding)
        self._uploaded, self._computed, self._downloaded = (api.create_event() for _ in range(3))

    def _place(self, bind, name, array):
        api = self._api
        address, locked = api.allocate(array.nbytes), api.allocate_locked(array.nbytes)
        memory = (ctypes.c_uint8 * array.nbytes).from_address(locked)
        host = np.ndarray(array.shape, array.dtype, memory)
        host[...] = array
        bind(name, api.device_type, 0, array.dtype, array.shape, address)
        return host, address

    def start(self):
        api = self._api
        for host, address in self.inputs:
            api.copy(address, host.ctypes.data, host.nbytes, api.uploads)
        api.record(self._uploaded, api.uploads)
        api.follow(api.compute, self._uploaded)
        api.launch(self._session, self._binding, self._options)
        api.record(self._computed, api.compute)
        api.follow(api.downloads, self._computed)
        for host, address in self.outputs:
            api.copy(host.ctypes.data, address, host.nbytes, api.downloads)
        api.record(self._downloaded, api.downloads)

    def finish(self):
        self._api.wait(self._downloaded)

    def close(self):
        for host, address in self.inputs + self.outputs:
            self._api.free(address)
            self._api.free_locked(host.ctypes.data)


class Bare:
    """Searches the forms of the load spec's precision at the middle size, and then the sizes."""

    def __init__(self, load_spec, device, workload, sizes, seconds):
        self._api = gpu.card_of(device).api
        self._workload = workload
        self._graphs = itertools.count(1)
        self._turns = []
        served, traits, _ = load(load_spec, None, device)
        served.close()
        sessions, speeds = {}, {}

        def rate(form, rows):
            self._prepare(sessions[form], rows)
            return self.rate(seconds)

        def attempt(name, form, rows, **options):
            chosen, options = (
                replace(traits, form=form),
                self._api.provider_options(True) | options,
            )
            try:
                file = without_host_copies(file_of(load_spec.path, load_spec, chosen))
                sessions[name] = forms.open_file(file, load_spec, chosen, device, options)
                speeds[name] = rate(name, rows)
            except (AssertionError, LoadError, RuntimeError) as error:
                self._api.drain()
                print(f"Bare cannot use the form {name}: {plain_words(error)[:300]}")

        candidates = forms.candidates(load_spec.path, load_spec, traits, device)
        for form in ("plain", *(each.name for each in candidates)):
            if ("fp16" in form) == (load_spec.precision == "fp16") and "tensorrt" not in form:
                attempt(form, form, sizes[len(sizes) // 2])
        if not speeds:
            raise RuntimeError("no form runs bare with CUDA graphs")
        form = max(speeds, key=speeds.get)
        self.rates = {rows: int(rate(form, rows)) for rows in sorted(sizes, reverse=True)}
        rows = max(self.rates, key=self.rates.get)
        speeds = {form: self.rates[rows]}
        if device.kind == "cuda" and "pixel_values" in workload.feeds[0]:
            attempt(f"{form}+fused bias", form, rows, fuse_conv_bias="1")
        self.form = max(speeds, key=speeds.get)
        self._prepare(sessions[self.form], rows)

    def _prepare(self, session, rows):
        self.close()
        self.rows = rows
        inputs, right = (_rows_of(t, rows) for t in (self._workload.feeds, self._workload.expected))
        blank = {name: np.zeros_like(array) for name, array in right.items()}
        for _ in range(2):
            turn = _Turn(self._api, session, inputs, blank, next(self._graphs))
            self._turns.append(turn)
            turn.start()
            turn.finish()
            tolerance = self._workload.tolerance
            for (answer, _), expected in zip(turn.outputs, right.values(), strict=True):
                np.testing.assert_allclose(answer, expected, tolerance, tolerance)

    def rate(self, seconds):
        """Rows a second."""
        running, following = self._turns
        running.start()
        following.start()
        running.finish()
        count, started = 0, time.perf_counter()
        while not count or time.perf_counter() - started < seconds:
            running.start()
            running, following = following, running
            running.finish()
            count += 1
        elapsed = time.perf_counter() - started
        following.finish()
        return count * self.rows / elapsed

    def close(self):
        while self._turns:
            self._turns.pop().close()


def _rows_of(requests, rows):
    joined = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
    return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in joined.items()}
