"""Originals that write text.

A decoder is exported as the pass that opens a sequence, with its keys and values as outputs. The
server makes the steps from that.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.app.export.originals import SAFELY, Differs, Graph, answers, load_network
from ortserve.app.export.source import Source
from ortserve.app.export.texts import with_padding
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.ipc import errands
from ortserve.workers.ipc.tensors import Tensors

_TEXTS = ["Zoë flew to São Paulo.", "It's 3.14 in  北京,\nand the quick brown fox runs on and on."]
_TOKENS, _SOURCE = {0: "batch", 1: "sequence"}, {0: "batch", 1: "source"}


class _Decoder(Graph):
    def call(self, inputs: dict[str, Any]) -> Any:
        if "encoder_hidden_states" in inputs:
            inputs = {
                "decoder_input_ids": inputs["input_ids"],
                "encoder_outputs": (inputs["encoder_hidden_states"],),
                "attention_mask": inputs.get("encoder_attention_mask"),
            }
        else:
            # The model's own cache would keep only a window of some layers' keys.
            inputs = inputs | {"past_key_values": transformers.DynamicCache()}
        result = self.network(**inputs, use_cache=True)
        cache, outputs = result.past_key_values, {"logits": result.logits}
        parts = {"": cache}
        if isinstance(cache, transformers.EncoderDecoderCache):
            parts = {
                "decoder.": cache.self_attention_cache,
                "encoder.": cache.cross_attention_cache,
            }
        for part, layers in parts.items():
            for index, layer in enumerate(layers.layers):
                outputs[f"present.{index}.{part}key"] = layer.keys
                outputs[f"present.{index}.{part}value"] = layer.values
        return outputs


def decoder_graph(network: Any, inputs: dict[str, Any], file: str) -> Graph:
    decoder = _Decoder(network, inputs, {}, (), file)
    with torch.no_grad():
        decoder.outputs = tuple(decoder.call(inputs))
    for name in (*inputs, *decoder.outputs):
        free = _SOURCE if "encoder" in name else _TOKENS
        decoder.axes[name] = {0: free[0], 2: free[1]} if name.startswith("present") else free
    return decoder


class LanguageOriginal:
    task = "generation"

    def __init__(self, source: Source) -> None:
        paired = bool(source.config.get("is_encoder_decoder"))
        kind = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForCausalLM
        self._network = network = load_network(source, kind)
        load = transformers.AutoTokenizer.from_pretrained
        self._tokenizer = with_padding(load(source.network, **SAFELY), source)
        texts = self._encode(_TEXTS)
        self.graphs: list[Graph] = []
        if paired:
            axes = dict.fromkeys((*texts, "last_hidden_state"), _SOURCE)
            encoder = network.get_encoder()
            self.graphs = [
                Graph(encoder, texts, axes, ("last_hidden_state",), "encoder_model.onnx")
            ]
            inputs = {
                "input_ids": texts["input_ids"][:, :3],
                "encoder_hidden_states": torch.tensor(
                    answers(self.graphs[0], texts)["last_hidden_state"]
                ),
                "encoder_attention_mask": texts["attention_mask"],
            }
        else:
            inputs = _with_positions(texts)
        file = "decoder_model.onnx" if paired else "model.onnx"
        self.graphs.append(decoder_graph(network, inputs, file))

    def _encode(self, texts: list[str]) -> dict[str, Any]:
        encoded = self._tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def save_settings(self, folder: Path) -> dict[str, Any]:
        self._tokenizer.backend_tokenizer.no_padding()
        for part in (self._network.config, self._network.generation_config, self._tokenizer):
            part.save_pretrained(folder)
        return {}

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        """Of the first graph. The decoder is checked here, by steps against the original's pass."""
        context = self._check_steps(entry)
        cases, graph = [], self.graphs[0]
        for text in _TEXTS:
            inputs = self._encode([text])
            if inputs["input_ids"][0].tolist() != open_tokenizer(entry).encode([text])[0].ids:
                raise Differs(f"its tokenizer.json gives other tokens for {text!r}")
            inputs = _with_positions(inputs) if "position_ids" in graph.inputs else inputs
            feed = {name: tensor.numpy() for name, tensor in inputs.items()}
            cases.append((feed, answers(graph, inputs)))
        if "position_ids" in graph.inputs:
            # Tracing keeps one side of any choice that the original makes by the position.
            spread = torch.linspace(0, context - 1, inputs["input_ids"].shape[1]).long()[None]
            far = inputs | {"position_ids": spread}
            cases.append((feed | {"position_ids": spread.numpy()}, answers(graph, far)))
        return cases

    def _check_steps(self, entry: ModelEntry) -> int:
        """Returns the context that will be served."""
        assert entry.load_spec and entry.load_spec.language_model
        tokens = self._encode(_TEXTS[1:])["input_ids"]
        try:
            with errands.begin("last_logits", entry.load_spec, tokens[0].numpy()) as pipe:
                context, logits = errands.answer(pipe)
        except errands.ErrandFailed as error:
            raise Differs(str(error)) from None
        inputs = {"input_ids": tokens[:, :context]}
        if entry.load_spec.language_model.source_width:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        with torch.no_grad():
            expected = self._network(**inputs).logits[0, -1].numpy()
        difference = np.abs(logits - expected).max() / max(1, np.abs(expected).max())
        if not difference <= 1e-3:
            raise Differs(f"its steps differ from the original's logits by {difference:.1e}")
        return int(context)


def _with_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    rows, length = inputs["input_ids"].shape
    return inputs | {"position_ids": torch.arange(length).repeat(rows, 1)}
