"""Whisper's two sessions, joined by tensors that never leave the device."""

from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from workers.faults import LoadError
from workers.ipc.load_spec import LoadSpec
from workers.ipc.tensors import Array
from workers.runner import Device
from workers.sessions import open_session

_PAST, _PRESENT = "past_key_values", "present"
_HEARD = "encoder_hidden_states"


@dataclass
class Cache:
    """What the decoder holds for each row, by the names of its inputs."""

    tensors: dict[str, ort.OrtValue]
    # The tokens that each row has been fed.
    length: int = 0


class Network:
    def __init__(self, encoder: ort.InferenceSession, load_spec: LoadSpec, device: Device) -> None:
        self.encoder = encoder
        self.decoder = open_session(load_spec.companions["decoder"], load_spec, device)
        self._gather = open_session(_gather_model(), load_spec, device)
        self.device = device.kind
        inputs = {port.name: port for port in self.decoder.get_inputs()}
        self._pasts = [name for name in inputs if name.startswith(_PAST)]
        self._own_pasts = [name for name in self._pasts if ".decoder." in name]
        self._takes_positions = "cache_position" in inputs
        others = set(inputs) - {*self._pasts, "cache_position"}
        if not self._pasts or others != {"input_ids", _HEARD, "use_cache_branch"}:
            raise LoadError(
                "the decoder must be a merged export (decoder_model_merged.onnx), with the inputs "
                f"input_ids, {_HEARD}, use_cache_branch and {_PAST}.*; it has {sorted(others)}"
            )
        past = inputs[self._pasts[0]]
        if {past.type, encoder.get_inputs()[0].type} != {"tensor(float)"}:
            raise LoadError("the encoder and the decoder must take float32 tensors")
        _, self._heads, _, self._width = past.shape

    def encode(self, features: Array) -> ort.OrtValue:
        binding = self.encoder.io_binding()
        binding.bind_cpu_input(self.encoder.get_inputs()[0].name, features)
        binding.bind_output(self.encoder.get_outputs()[0].name, self.device)
        self.encoder.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    def begin(self, heard: ort.OrtValue, tokens: Array) -> tuple[Array, Cache]:
        """Logits [rows, length, vocabulary] for the tokens that open each row, and a new cache."""
        nothing = np.zeros((len(tokens), self._heads, 0, self._width), np.float32)
        empty = ort.OrtValue.ortvalue_from_numpy(nothing)
        cache = Cache({_HEARD: heard, **dict.fromkeys(self._pasts, empty)})
        return self._decode(cache, tokens, self._pasts), cache

    def step(self, cache: Cache, tokens: Array) -> Array:
        """Logits [rows, vocabulary] after one more token for each row, which joins the cache."""
        # The keys and values of the audio stay as `begin` left them.
        return self._decode(cache, tokens[:, None], self._own_pasts)[:, 0]

    def keep(self, cache: Cache, rows: Array) -> None:
        """Drop every other row from the cache."""
        for name, tensor in cache.tensors.items():
            binding = self._gather.io_binding()
            binding.bind_ortvalue_input("all", tensor)
            binding.bind_cpu_input("rows", rows)
            binding.bind_output("kept", self.device)
            self._gather.run_with_iobinding(binding)
            cache.tensors[name] = binding.get_outputs()[0]

    def _decode(self, cache: Cache, tokens: Array, renewed: list[str]) -> Array:
        seen, cache.length = cache.length, cache.length + tokens.shape[1]
        # A binding does not keep its host arrays alive, so they are held here for the run.
        feed = {"input_ids": np.ascontiguousarray(tokens), "use_cache_branch": np.array([seen > 0])}
        if self._takes_positions:
            feed["cache_position"] = np.arange(seen, cache.length, dtype=np.int64)
        binding = self.decoder.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, tensor in cache.tensors.items():
            binding.bind_ortvalue_input(name, tensor)
        binding.bind_output("logits", "cpu")
        for name in renewed:
            binding.bind_output(name.replace(_PAST, _PRESENT), self.device)
        self.decoder.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        cache.tensors.update(zip(renewed, presents, strict=True))
        return np.array(logits.numpy())


def _gather_model() -> bytes:
    from onnx import TensorProto, helper

    graph = helper.make_graph(
        [helper.make_node("Gather", ["all", "rows"], ["kept"])],
        "keep_rows",
        [
            helper.make_tensor_value_info("all", TensorProto.FLOAT, None),
            helper.make_tensor_value_info("rows", TensorProto.INT64, [None]),
        ],
        [helper.make_tensor_value_info("kept", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()
