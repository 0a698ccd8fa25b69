"""The ceiling: ONNX Runtime's fastest form and batch, with CUDA graphs and overlapped copies.

Whole batches wait in locked memory, so nothing is gathered, padded or split. Only the device
calls and the model's rewritten files are shared with the server.
"""

import ctypes
import itertools
import time

import numpy as np

from workers import forms, gpu
from workers.faults import LoadError, plain_words
from workers.findings import Findings
from workers.gpu.bound import run_options


class _Turn:
    """One batch's tensors, on the host and on the device, and the graph that computes them."""

    def __init__(self, seam, session, inputs, outputs, graph):
        self._seam, self._session = seam, session
        self._binding, self._options = session.io_binding(), run_options(graph, wait=False)
        self.inputs = [self._place(self._binding.bind_input, *each) for each in inputs.items()]
        self.outputs = [self._place(self._binding.bind_output, *each) for each in outputs.items()]
        self._uploaded, self._computed, self._downloaded = (seam.create_event() for _ in range(3))

    def _place(self, bind, name, array):
        seam = self._seam
        address, locked = seam.allocate(array.nbytes), seam.allocate_locked(array.nbytes)
        memory = (ctypes.c_uint8 * array.nbytes).from_address(locked)
        host = np.ndarray(array.shape, array.dtype, memory)
        host[...] = array
        bind(name, seam.device_type, 0, array.dtype, array.shape, address)
        return host, address

    def start(self):
        seam = self._seam
        for host, address in self.inputs:
            seam.copy(address, host.ctypes.data, host.nbytes, seam.uploads)
        seam.record(self._uploaded, seam.uploads)
        seam.follow(seam.compute, self._uploaded)
        seam.launch(self._session, self._binding, self._options)
        seam.record(self._computed, seam.compute)
        seam.follow(seam.downloads, self._computed)
        for host, address in self.outputs:
            seam.copy(host.ctypes.data, address, host.nbytes, seam.downloads)
        seam.record(self._downloaded, seam.downloads)

    def finish(self):
        self._seam.wait(self._downloaded)

    def close(self):
        for host, address in self.inputs + self.outputs:
            self._seam.free(address)
            self._seam.free_locked(host.ctypes.data)


class Bare:
    """Searches the forms of the recipe's precision at the middle size, and then the sizes."""

    def __init__(self, recipe, device, workload, sizes, seconds):
        self._seam = gpu.shared_pages(device).seam
        self._workload = workload
        self._graphs = itertools.count(1)
        self._turns = []
        unknown, sessions, speeds = Findings(inputs=(), outputs=()), {}, {}

        def rate(form, rows):
            self._prepare(sessions[form], rows)
            return self.rate(seconds)

        for form in ("plain", *forms.candidates(recipe.path, recipe, unknown, device)):
            if ("fp16" in form) == (recipe.precision == "fp16"):
                findings = Findings(inputs=(), outputs=(), form=form)
                options = self._seam.provider_options(graphs=True)
                try:
                    sessions[form] = forms.open_form(recipe.path, recipe, findings, device, options)
                    speeds[form] = rate(form, sizes[len(sizes) // 2])
                except (AssertionError, LoadError, RuntimeError) as error:
                    self._seam.drain()
                    print(f"Bare cannot use the form {form}: {plain_words(error)[:300]}")
        if not speeds:
            raise RuntimeError("no form runs bare with CUDA graphs")
        self.form = max(speeds, key=speeds.get)
        self.rates = {rows: rate(self.form, rows) for rows in sorted(sizes, reverse=True)}
        self._prepare(sessions[self.form], max(self.rates, key=self.rates.get))

    def _prepare(self, session, rows):
        self.close()
        self.rows = rows
        inputs, right = (_rows_of(t, rows) for t in (self._workload.feeds, self._workload.expected))
        blank = {name: np.zeros_like(array) for name, array in right.items()}
        for _ in range(2):
            turn = _Turn(self._seam, session, inputs, blank, next(self._graphs))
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
