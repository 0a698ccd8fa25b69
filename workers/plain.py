"""The runner that needs nothing but `InferenceSession.run`: merge, pad, run, split and trim."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnxruntime as ort

from ortserve.workers.faults import InputError
from ortserve.workers.ipc.arena import copyable
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits, Padding
from ortserve.workers.runner import BatchItem

_BFLOAT16 = DTYPES["BF16"]
_ONNX_BFLOAT16 = 16


class PlainRunner:
    depth = 1
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(
        self,
        session: ort.InferenceSession,
        traits: ModelTraits,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        self.session = session
        self._run_options = run_options or ort.RunOptions()
        self._on_gpu = "CUDAExecutionProvider" in session.get_providers()
        self._shared = frozenset(traits.shared_inputs)
        self._padding = traits.padding
        self._obeys = traits.obeys_size_rules if traits.size_rules else None
        self._takes_bfloat16 = any(spec.datatype == "BF16" for spec in traits.inputs)
        self._gives_bfloat16 = any(spec.datatype == "BF16" for spec in traits.outputs)

    def start(self, items: Sequence[BatchItem]) -> None:
        if self._obeys and len(items) > 1 and not all(self._obeys(item.inputs) for item in items):
            for item in items:
                self._run_unpadded([item])
            return
        if self._padding is None or len(items) == 1:
            self._run_unpadded(items)
            return
        padding = self._padding
        lengths = [padding.length(item.inputs) for item in items]
        longest = max(lengths)
        groups: dict[int, list[BatchItem]] = {}
        for item, length in zip(items, lengths, strict=True):
            lengthened = length < longest and padding.suits(item.inputs)
            groups.setdefault(longest if lengthened else length, []).append(item)
        for length, group in groups.items():
            if length == longest and min(lengths) < longest:
                self._run_padded(group, padding, longest)
            else:
                self._run_unpadded(group)

    def set_stopped(self, stopped: bool) -> None:
        self._run_options.terminate = stopped

    def close(self) -> None:
        self.session = None

    def _run_unpadded(self, items: Sequence[BatchItem]) -> None:
        first = items[0]
        if len(items) == 1:
            first.answer(self._run(first.inputs, first.wanted))
            return
        columns, ends = self._columns(items)
        merged = {name: np.concatenate(column) for name, column in columns.items()}
        outputs = self._run_merged(items, merged, ends[-1])
        start = 0
        for item, end in zip(items, ends, strict=True):
            # A plain loop: before Python 3.12, a comprehension costs a call for every item.
            answer = {}
            for name in item.wanted:
                answer[name] = outputs[name][start:end]
            item.answer(answer)
            start = end

    def _run_padded(self, items: Sequence[BatchItem], padding: Padding, length: int) -> None:
        columns, ends = self._columns(items)
        merged = {
            name: pad(column, padding.input_axes[name], length, ends[-1])
            if name in padding.input_axes
            else np.concatenate(column)
            for name, column in columns.items()
        }
        outputs = self._run_merged(items, merged, ends[-1])
        trimmed = {name: padding.output_axes.get(name, ()) for name in outputs}
        for name, axes in trimmed.items():
            if any(outputs[name].shape[axis] != length for axis in axes):
                raise InputError(f"output {name!r} does not have the length of the batch")
        for item, start, end in zip(items, [0, *ends], ends, strict=False):
            own = slice(padding.length(item.inputs))
            answer = {}
            for name in item.wanted:
                index = [slice(start, end)] + [slice(None)] * (outputs[name].ndim - 1)
                for axis in trimmed[name]:
                    index[axis] = own
                answer[name] = outputs[name][tuple(index)]
            item.answer(answer)

    def _columns(self, items: Sequence[BatchItem]) -> tuple[dict[str, list[Array]], list[int]]:
        """Each batched input's arrays, and the row at which each item ends."""
        names = [name for name in items[0].inputs if name not in self._shared]
        columns = {name: [item.inputs[name] for item in items] for name in names}
        rows = list(map(len, columns[names[0]]))
        for name in names[1:]:
            # Alone, the model may broadcast one against the other; merged, rows would slip.
            if list(map(len, columns[name])) != rows:
                raise InputError(f"inputs {names[0]!r} and {name!r} differ in their rows")
        return columns, list(accumulate(rows))

    def _run_merged(self, items: Sequence[BatchItem], merged: Tensors, rows: int) -> Tensors:
        wanted = items[0].wanted
        if [item.wanted for item in items].count(wanted) < len(items):
            wanted = list({name: None for item in items for name in item.wanted})
        outputs = self._run(items[0].inputs | merged, wanted)
        for name, output in outputs.items():
            if output.shape[:1] != (rows,):
                raise InputError(f"output {name!r} has shape {output.shape} for {rows} rows")
        return outputs

    def _run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        if self._on_gpu:
            inputs = {name: copyable(array) for name, array in inputs.items()}
        if self._gives_bfloat16:
            feed = {name: _to_value(array) for name, array in inputs.items()}
            values = self.session.run_with_ort_values(wanted, feed, self._run_options)
            return dict(zip(wanted, map(_from_value, values), strict=False))
        feed = to_feed(inputs) if self._takes_bfloat16 else inputs
        return dict(zip(wanted, self.session.run(wanted, feed, self._run_options), strict=False))


def to_feed(inputs: Tensors) -> dict[str, Array | ort.OrtValue]:
    """The inputs in a form that `run` takes."""
    return {name: _to_value(a) if a.dtype == _BFLOAT16 else a for name, a in inputs.items()}


def pad(column: Sequence[Array], axis: int, length: int, rows: int) -> Array:
    shape = [rows, *column[0].shape[1:]]
    shape[axis] = length
    merged = np.full(shape, "" if column[0].dtype == object else 0, column[0].dtype)
    between = (slice(None),) * (axis - 1)
    start = 0
    for array in column:
        end = start + len(array)
        merged[slice(start, end), *between, : array.shape[axis]] = array
        start = end
    return merged


def _to_value(array: Array) -> ort.OrtValue:
    """`run` neither takes nor gives bfloat16 as an array, so it crosses as bits in an OrtValue."""
    array = np.asarray(array, order="C")
    if array.dtype == _BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("u2"), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: ort.OrtValue) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(bits, _BFLOAT16).reshape(value.shape())
