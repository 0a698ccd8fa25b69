"""Originals that take text."""

import inspect
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.app.errors import UserError
from ortserve.app.export.originals import (
    BY_TOKEN,
    HEADS,
    LOADING,
    SAFELY,
    Differs,
    Graph,
    answers,
    load_network,
)
from ortserve.app.export.source import Source
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.folder import matching
from ortserve.app.formats.saved import Unfit
from ortserve.app.formats.sentence_files import MODEL_CONFIG, MODULES, POOLED, SentenceFiles
from ortserve.app.text.opening import open_tokenizer
from ortserve.app.text.tokenizer import Text, cut
from ortserve.workers.ipc.tensors import Tensors

_SHORT = "Zoë flew to São Paulo."
_MIXED = ["Hi", "It's 3.14 in  北京,\nand Привет 😀 from İstanbul!", _SHORT]
_LONG = "The quick brown fox jumps over the lazy dog, and then runs on. " * 60
# Attention takes memory by the square of the length.
_MOST_TOKENS = 1024
# For models that give each token a logit for the whole vocabulary.
_MOST_MASKED = 128
_TOKENS = {0: "batch", 1: "sequence"}


class _LastToken(Graph):
    """A decoder's classifier, which reads a row's last token.

    The original finds that by its padding token, which it may lack, and the server pads with zeros.
    """

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        ids, counts = inputs["input_ids"], inputs["attention_mask"]
        if (padding := self.network.config.get_text_config().pad_token_id) is not None:
            counts = counts * (ids != padding)
        return (self.network.score(_at_last(self.network.base_model(**inputs)[0], counts)),)

    def call(self, inputs: dict[str, Any]) -> Any:
        """The original is given each row alone, with no padding."""
        rows = [
            {name: values[None, row, :length] for name, values in inputs.items()}
            for row, length in enumerate(inputs["attention_mask"].sum(1))
        ]
        return {"logits": torch.cat([self.network(**row).logits for row in rows])}


class _LastEnd(_LastToken):
    """BART's classifier, which reads its decoder at a row's last end token.

    The original selects all such tokens of a batch at once, which ties its rows together.
    """

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs, config = dict(zip(self.inputs, tensors, strict=True)), self.network.config
        ids = inputs["input_ids"]
        start = torch.full_like(ids[:, :1], config.decoder_start_token_id)
        shifted = torch.cat([start, ids], 1)[:, :-1]
        states = self.network.model(**inputs, decoder_input_ids=shifted)[0]
        ends = inputs["attention_mask"] * (ids == config.eos_token_id)
        return (self.network.classification_head(_at_last(states, ends)),)


def _at_last(states: Any, marks: Any) -> Any:
    """Each row's state at its last mark."""
    last = (marks * torch.arange(marks.shape[1])).argmax(1)
    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


class TextOriginal:
    def __init__(self, source: Source, task: str) -> None:
        head, outputs = HEADS[task]
        self.task, self._source = task, source
        self._network = load_network(source, getattr(transformers, head))
        self._tokenizer = with_padding(
            transformers.AutoTokenizer.from_pretrained(source.network, **SAFELY), source
        )
        by_token = task in BY_TOKEN
        axes = dict.fromkeys(outputs, _TOKENS if by_token else {0: "batch"})
        kind: type[Graph] = Graph
        if not by_token and hasattr(self._network, "score"):
            kind = _LastToken
        elif not by_token and self._network.config.model_type == "bart":
            kind = _LastEnd
        self.graphs = [self._graph(kind, self._network, axes)]

    def _graph(self, kind: type[Graph], network: Any, outputs: dict[str, Any]) -> Graph:
        taken = inspect.signature(self._network.forward).parameters
        inputs = {name: value for name, value in self._encode(_MIXED).items() if name in taken}
        return kind(network, inputs, dict.fromkeys(inputs, _TOKENS) | outputs, tuple(outputs))

    def _encode(self, texts: list[Any], length: int | None = None) -> Any:
        return self._tokenizer(
            texts,
            padding=True,
            padding_side="right",
            truncation=length is not None,
            max_length=length,
            return_attention_mask=True,
            return_tensors="pt",
        )

    def save_settings(self, folder: Path) -> dict[str, Any]:
        self._network.config.save_pretrained(folder)
        self._tokenizer.backend_tokenizer.no_padding()
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.save_pretrained(folder)
        origin = self._source.folder
        saved = [*matching(origin, (MODULES, MODEL_CONFIG)), *SentenceFiles(origin).paths()]
        for path in filter(Path.is_file, saved):
            (copy := folder / path.relative_to(origin)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        return {}

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        masked = HEADS[self.task][0] == "AutoModelForMaskedLM"
        length = min(entry.task_options["max_length"], _MOST_MASKED if masked else _MOST_TOKENS)
        batches: list[list[Any]] = [[_SHORT], _MIXED[:2], [_LONG, *_MIXED]]
        if not masked and self.task != "token-classification":
            batches.append([("Who flew?", _SHORT), (_SHORT, _LONG)])
        graph, cases = self.graphs[0], []
        for texts in batches:
            feed = self._feed(entry, texts, length)
            theirs = self._encode(texts, length)
            kept = theirs["attention_mask"].numpy()
            if not np.array_equal(feed["input_ids"], theirs["input_ids"].numpy() * kept):
                raise Differs(f"its tokenizer.json gives other tokens for {texts[-1]!r:.60}")
            cases.append((feed, answers(graph, {name: theirs[name] for name in graph.inputs})))
        return cases

    def _feed(self, entry: ModelEntry, texts: list[Text], length: int) -> Tensors:
        """Padded with zeros, as the server pads."""
        changes = entry.task_options.get("tokenizer", {})
        split, left = bool(changes.get("split_special_tokens")), bool(changes.get("cut_left"))
        encodings = open_tokenizer(entry).encode(texts, split_special=split)
        rows = [cut(encoding, length, left=left) for encoding in encodings]
        shape = len(rows), max(len(ids) for ids, _ in rows)
        feed = {name: np.zeros(shape, np.int64) for name in self.graphs[0].inputs}
        for index, (ids, types) in enumerate(rows):
            values = {"input_ids": ids, "attention_mask": 1, "token_type_ids": types}
            for name, array in feed.items():
                array[index, : len(ids)] = np.asarray(values[name])
        return feed


class _WholeModel(Graph):
    def call(self, inputs: dict[str, Any]) -> Any:
        return self.network(inputs)


class EmbeddingOriginal(TextOriginal):
    """The server adds the usual pooling itself. Any other modules go into the graph."""

    def __init__(self, source: Source) -> None:
        from sentence_transformers import SentenceTransformer

        self.task, self._source = "embeddings", source
        self._whole = SentenceTransformer(
            str(source.folder), device="cpu", model_kwargs=dict(LOADING), **SAFELY
        ).eval()
        self._network = self._whole[0].auto_model
        # This library does not tell of missing weights. Its pooling never reads the pooler's.
        load_network(source, type(self._network), unused=("pooler.",))
        self._network.config.use_cache = False
        self._tokenizer = with_padding(self._whole.tokenizer, source)
        self._described = bool((files := SentenceFiles(source.folder)).modules)
        try:
            files.check_modules(["Transformer", "Pooling", "Normalize"])
            files.pooling_mode()
            self.graphs = [self._graph(Graph, self._network, {"last_hidden_state": _TOKENS})]
        except Unfit:
            self.graphs = [self._graph(_WholeModel, self._whole, {POOLED: {0: "batch"}})]

    def save_settings(self, folder: Path) -> dict[str, Any]:
        """Where the original names no pooling, the one that its library chose is written down."""
        stated = super().save_settings(folder)
        if not self._described and not SentenceFiles(folder).pooling.values:
            last = self._whole[1].get_config_dict()["pooling_mode"] == "lasttoken"
            stated["pooling"] = "last_token" if last else "mean"
        return stated

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        options, cases = entry.task_options, []
        length = self._whole.max_seq_length
        if length != options["max_length"]:
            raise Differs(f"it would read {options['max_length']} tokens, and not {length}")
        self._whole.max_seq_length = most = min(length, _MOST_TOKENS)
        self._whole.truncate_dim = None
        for texts in ([_SHORT], _MIXED[:2], [_LONG, *_MIXED]):
            # With no modules.json, the server scales vectors to length 1.
            vectors = self._whole.encode(texts, normalize_embeddings=not self._described)
            prompted: list[Text] = [options.get("prompt", "") + text for text in texts]
            cases.append((self._feed(entry, prompted, most), {options["output"]: vectors}))
        self._whole.max_seq_length = length
        return cases


def with_padding(tokenizer: Any, source: Source) -> Any:
    if not getattr(tokenizer, "is_fast", False):
        raise UserError(f"{source.name} has a tokenizer that cannot be saved as a tokenizer.json")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{source.name} lacks its tokenizer's files, such as tokenizer.json")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
