"""Tokenises for a transformer, and runs it on groups of rows of like length."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from app.errors import Failed, Invalid, UserError
from app.inference.call import Call
from app.inference.model import Model
from app.models.entry import ServedModel
from app.models.text_tasks import TOKEN_INPUTS
from workers.tensors import DTYPES, Array, Tensors

Text: TypeAlias = str | tuple[str, str]
# The token ids of one row, and which text of a pair each belongs to.
Row: TypeAlias = tuple[list[int], list[int] | None]
Result = TypeVar("Result")

# A group's longest row is at most this much longer than its shortest. The scheduler may still
# merge groups where its cost model says that the padding pays.
_SPREAD = 1.1
# One thread for each ingress, so that tokenising never takes the workers' cores.
_THREAD = ThreadPoolExecutor(1, "tokenise")
# Requests take turns on it, so that a large one holds up no other and can be cancelled.
_TURN_CHARACTERS = 100_000
# This much is tokenised in about the time that handing it to the thread would take.
_INLINE_CHARACTERS = 1000
_CHARACTERS_PER_TOKEN = 200


@dataclass(slots=True)
class Groups:
    feeds: list[Tensors]
    # For each row of the feeds, taken in turn, its place in the request.
    order: list[int]
    tokens: int


class TextModel:
    def __init__(self, served: ServedModel) -> None:
        import tokenizers

        tokenizers.set_max_threads(1)
        entry, findings = served.entry, served.findings
        try:
            source = tokenizers.Tokenizer.from_file(str(Path(entry.folder, "tokenizer.json")))
            source.padding = source.truncation = None
            self._tokenizer = source.compile()
        except (OSError, ValueError) as error:
            raise UserError(f"{entry.name}: tokenizer.json cannot be read: {error}") from None
        specs = {s.name: s for s in findings.inputs if s.name in TOKEN_INPUTS or not s.optional}
        if "input_ids" not in specs or not specs.keys() <= set(TOKEN_INPUTS):
            raise UserError(
                f"{entry.name} takes {', '.join(specs)}, but a model for {entry.task} takes "
                f"input_ids, and at most {', '.join(TOKEN_INPUTS[1:])} beside it"
            )
        self._dtypes = {name: DTYPES[spec.datatype] for name, spec in specs.items()}
        width = (specs["input_ids"].shape or (None,))[-1]
        self._fixed_width = width if isinstance(width, int) else None
        self._merges = findings.independent_rows
        self._spread = _SPREAD if findings.padding else 1
        self._lowercase = bool(entry.task_options.get("lowercase"))
        limits = (entry.task_options["max_length"], findings.max_length, self._fixed_width)
        self.max_length: int = min(limit for limit in limits if limit)
        self._truncation = tokenizers.Truncation(self.max_length)
        self._vocabulary = self._tokenizer.get_vocab_size()
        self._closing = self._closing_tokens()

    async def from_texts(self, texts: Sequence[Text], truncate: bool = True) -> Groups:
        # No real text needs this many characters to fill the model, and tokenising one long text
        # would hold up every other request's turn.
        limit = self.max_length * _CHARACTERS_PER_TOKEN
        if truncate:
            texts = _each(texts, lambda text: text[:limit])
        elif long := [index for index, text in enumerate(texts) if _characters(text) > limit]:
            raise Invalid(
                f"text {long[0]} has {_characters(texts[long[0]])} characters and the model takes "
                f"{self.max_length} tokens; shorten it, or leave truncate on"
            )
        if len(texts) <= 16 and sum(map(_characters, texts)) <= _INLINE_CHARACTERS:
            return self._group(self._tokenise(texts, 0, truncate))
        rows: list[Row] = []
        for turn in _turns(texts):
            rows += await _off_loop(self._tokenise, turn, len(rows), truncate)
        return await _off_loop(self._group, rows)

    async def from_ids(self, rows: list[list[int]], truncate: bool = True) -> Groups:
        fitted = ((self._fit(index, ids, truncate), None) for index, ids in enumerate(rows))
        return await _off_loop(lambda: self._group(list(fitted)))

    async def run(self, call: Call, model: Model, groups: Groups, output: str) -> Array:
        """The output as float32, one row for each text, in the request's order."""
        answers = await call.infer_all(model, groups.feeds, (output,))
        joined = np.concatenate([answer[output] for answer in answers])
        ordered = np.empty(joined.shape, np.float32)
        ordered[groups.order] = joined
        if not np.isfinite(ordered).all():
            raise Failed(f"model {model.name!r} answered with numbers that are not finite")
        return ordered

    def _closing_tokens(self) -> list[int]:
        """What the tokenizer puts after a text, such as [SEP]."""
        bare = self._tokenizer.encode("a", add_special_tokens=False).ids
        whole: list[int] = self._tokenizer.encode("a").ids
        return whole[len(whole) - whole[::-1].index(bare[-1]) :] if bare else []

    def _tokenise(self, texts: Sequence[Text], first: int, truncate: bool) -> list[Row]:
        if self._lowercase:
            texts = _each(texts, str.lower)
        truncation = self._truncation if truncate else None
        try:
            encodings = self._tokenizer.encode_batch(texts, truncation=truncation)
        except TypeError:
            raise Invalid("a text is not valid Unicode") from None
        for index, encoding in enumerate(encodings, first):
            self._check_length(index, len(encoding), truncate)
        return [(encoding.ids, encoding.type_ids) for encoding in encodings]

    def _fit(self, index: int, ids: list[int], truncate: bool) -> list[int]:
        """Token ids, cut as their text would have been."""
        self._check_length(index, len(ids), truncate)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise Invalid(
                    f"text {index} holds token id {token}, but this model's own tokenizer has "
                    f"ids from 0 to {self._vocabulary - 1}"
                )
        if len(ids) <= self.max_length:
            return ids
        closing = self._closing if ids[-len(self._closing) :] == self._closing else []
        return ids[: self.max_length - len(closing)] + closing

    def _check_length(self, index: int, length: int, truncate: bool) -> None:
        if length == 0:
            raise Invalid(f"text {index} has no tokens")
        if length > self.max_length and not truncate:
            raise Invalid(
                f"text {index} has {length} tokens and the model takes {self.max_length}; "
                "shorten it, or leave truncate on"
            )

    def _group(self, rows: list[Row]) -> Groups:
        order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
        feeds = [self._feed(group) for group in self._split([rows[index] for index in order])]
        return Groups(feeds, order, sum(len(ids) for ids, _ in rows))

    def _split(self, shortest_first: list[Row]) -> Iterator[list[Row]]:
        group: list[Row] = []
        for row in shortest_first:
            if group and not (self._merges and len(row[0]) <= len(group[0][0]) * self._spread):
                yield group
                group = []
            group.append(row)
        yield group

    def _feed(self, group: list[Row]) -> Tensors:
        shape = (len(group), self._fixed_width or len(group[-1][0]))
        feed = {name: np.zeros(shape, dtype) for name, dtype in self._dtypes.items()}
        for index, (ids, types) in enumerate(group):
            used = (index, slice(len(ids)))
            feed["input_ids"][used] = ids
            if "attention_mask" in feed:
                feed["attention_mask"][used] = 1
            if types and "token_type_ids" in feed:
                feed["token_type_ids"][used] = types
            if "position_ids" in feed:
                feed["position_ids"][used] = np.arange(len(ids))
        return feed


async def _off_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)


def _each(texts: Sequence[Text], change: Callable[[str], str]) -> list[Text]:
    return [change(t) if isinstance(t, str) else (change(t[0]), change(t[1])) for t in texts]


def _characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else len(text[0]) + len(text[1])


def _turns(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    start = characters = 0
    for end, text in enumerate(texts, 1):
        characters += _characters(text)
        if characters >= _TURN_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, characters = end, 0
