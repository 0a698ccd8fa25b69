"""CLIP and SigLIP, as a graph for each of their two encoders."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.app.export.images import ImageOriginal
from ortserve.app.export.originals import SAFELY, Axes, Differs, Graph, load_network
from ortserve.app.export.source import Source
from ortserve.app.formats.architectures import IMAGE_ENCODER, TEXT_ENCODER
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.ipc.tensors import Tensors

_TEXTS = ["A cat", "This is a photo of Zoë's two dogs, in São Paulo!", "Boats sail on. " * 40]
_TOKENS = {0: "batch", 1: "sequence"}


class _ImageEncoder(Graph):
    def call(self, inputs: dict[str, Any]) -> Any:
        return {"image_embeds": self.network.get_image_features(**inputs).pooler_output}


class _ClipText(Graph):
    """A vector for each token. The server takes the last, which has seen the whole text."""

    def call(self, inputs: dict[str, Any]) -> Any:
        states = self.network.text_model(**inputs).last_hidden_state
        return {"last_hidden_state": self.network.text_projection(states)}


class _SiglipText(Graph):
    """It was trained on rows of one length, and reads their padding too.

    Its vector stands at every position, so that it is served as CLIP's is.
    """

    padding: int

    def call(self, inputs: dict[str, Any]) -> Any:
        ids = torch.where(inputs["attention_mask"] > 0, inputs["input_ids"], self.padding)
        vector = self.network.text_model(input_ids=ids).pooler_output
        return {"last_hidden_state": vector[:, None].repeat(1, ids.shape[1], 1)}


class ImageTextOriginal(ImageOriginal):
    def __init__(self, source: Source, task: str) -> None:
        super().__init__(source, task)
        self._is_siglip = source.config.get("model_type") == "siglip"
        self._length = self._network.config.text_config.max_position_embeddings
        # SigLIP's own class needs SentencePiece, and writes no tokenizer.json.
        kind = transformers.TokenizersBackend if self._is_siglip else transformers.AutoTokenizer
        self._tokenizer = kind.from_pretrained(source.folder, **SAFELY)
        inputs = self._encode(_TEXTS[:2])
        axes = dict.fromkeys(
            [*inputs, "last_hidden_state"], {0: "batch"} if self._is_siglip else _TOKENS
        )
        graph = (_SiglipText if self._is_siglip else _ClipText)(
            self._network, inputs, axes, ("last_hidden_state",), TEXT_ENCODER
        )
        graph.padding = self._tokenizer.pad_token_id
        self.graphs.append(graph)

    def _load(self) -> tuple[Any, tuple[str, ...]]:
        return load_network(self._source, transformers.AutoModel), ("image_embeds",)

    def _graph(
        self, inputs: dict[str, Any], axes: dict[str, Axes], outputs: tuple[str, ...]
    ) -> Graph:
        return _ImageEncoder(self._network, inputs, axes, outputs, IMAGE_ENCODER)

    def _encode(self, texts: list[str]) -> dict[str, Any]:
        encoded = self._tokenizer(
            texts,
            padding="max_length" if self._is_siglip else True,
            truncation=True,
            max_length=self._length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def save_settings(self, folder: Path) -> dict[str, Any]:
        # They belong to neither encoder.
        self._network.config.logit_scale = self._network.logit_scale.exp().item()
        if self._is_siglip:
            self._network.config.logit_bias = self._network.logit_bias.item()
        self._tokenizer.backend_tokenizer.no_padding()
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.save_pretrained(folder)
        return super().save_settings(folder) | {"max_length": self._length}

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        if not entry.owner:
            return super().cases(entry)
        ours = open_tokenizer(entry).encode(_TEXTS[:2])
        if [row.ids for row in ours] != self._tokenizer(_TEXTS[:2])["input_ids"]:
            raise Differs("its tokenizer.json gives other tokens")
        return [self._case(entry, texts) for texts in (_TEXTS[:1], _TEXTS)]

    def _case(self, entry: ModelEntry, texts: list[str]) -> tuple[Tensors, Tensors]:
        inputs = self._encode(texts)
        # The server pads with zeros.
        feed = {name: (each * inputs["attention_mask"]).numpy() for name, each in inputs.items()}
        if self._is_siglip:
            del inputs["attention_mask"]
        with torch.no_grad():
            vectors = self._network.get_text_features(**inputs).pooler_output.numpy()
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return feed, {entry.task_options["output"]: unit}
