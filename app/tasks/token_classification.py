"""A label for each token, and the entities that runs of them make, with their places."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import INTEGER, NUMBER, STRING, Json, list_of, record
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import NoParameters, blaming
from ortserve.app.task_api.task import Bulk, Example
from ortserve.app.text import spans
from ortserve.app.text.model import LOCATED_BYTES, RESULT_BYTES, ROW_BYTES, by_size, keep, leased
from ortserve.app.text.tokenizer import Located
from ortserve.app.text.windows import window_starts
from ortserve.workers.ipc.tensors import Array

_ENTITIES = list_of(
    record(
        {"score": NUMBER, "word": STRING, "start": INTEGER, "end": INTEGER},
        entity=STRING | {"description": "With no aggregation"},
        index=INTEGER | {"description": "With no aggregation: the token's position"},
        entity_group=STRING | {"description": "With aggregation"},
    )
)


class EntityParameters(NoParameters, kw_only=True):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    ignore_labels: list[str] | None = None
    stride: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Unit(NamedTuple):
    """A token or a word: some of a text's tokens, with one label."""

    tokens: range
    label: str
    score: float


class _EntityPlanner(spans.SpanPlanner):
    def _plan_outputs(self) -> None:
        super()._plan_outputs()
        scores.plan_labels(self._plan, self._config)


class TokenClassifier(spans.SpanTask):
    planner = _EntityPlanner
    bulk = Bulk("rows", holds="text")
    parameters: EntityParameters = EntityParameters()
    row_schemas = (record({"text": STRING}), _ENTITIES)
    hub_schemas = (STRING | {"examples": ["Ada Lovelace lived in London."]}, _ENTITIES)

    def example(self, model: Model) -> Example:
        """Whole names, where the default gives each piece of a word."""
        return super().example(model).with_parameters(aggregation_strategy="first")

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._labels = scores.Labels(served)
        self._room = self.text.max_length - self.text.template.size

    def read(self, row: Any) -> str:
        spans.check_characters("text", text := super().read(row))
        return str(text)

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        self._check_stride()
        overlap = self._room // 4 if self.parameters.stride is None else self.parameters.stride
        texts, rows, results = [], [], []
        with ExitStack() as leases:
            for number, text in inputs.items():
                with blaming(number):
                    located = await by_size(len(text), self.text.locate, call, text)
                    starts = window_starts(len(located.ids), self._room, overlap)
                    spans.check_windows(len(starts), "stride")
                size = len(located.ids) * LOCATED_BYTES + len(starts) * self._room * ROW_BYTES
                leases.enter_context(leased(call, size))
                texts.append((text, located, starts))
                rows += [self.text.template.fill(located.ids[n : n + self._room]) for n in starts]
            outputs = iter(await self.run_tokens(call, model, rows, ("logits",)))
            for text, located, starts in texts:
                windows = {start: next(outputs)[0] for start in starts}
                results.append(await by_size(len(text), self._entities, text, located, windows))
        keep(call, RESULT_BYTES * sum(map(len, results)))
        return results

    def _check_stride(self) -> None:
        if (stride := self.parameters.stride) is None:
            return
        if stride >= self._room:
            raise Invalid(f"stride must be below the {self._room} tokens of one window")
        if self.parameters.aggregation_strategy == "none":
            raise Invalid("stride needs an aggregation_strategy other than none")

    def _entities(self, text: str, located: Located, windows: dict[int, Array]) -> list[Json]:
        template, asked = self.text.template, self.parameters
        strategy = asked.aggregation_strategy or "none"
        ignored = {"O"} if asked.ignore_labels is None else set(asked.ignore_labels)
        tokens, found = _Tokens(self, text, located), []
        opening, closing = len(template.opening), len(template.closing)
        windows = {first: each[opening : len(each) - closing] for first, each in windows.items()}
        if asked.stride is None and len(windows) > 1:
            windows = {0: _stitched(windows)}
        for first, logits in windows.items():
            shares = scores.softmax(logits)
            units = self._units(tokens, first, shares, strategy)
            if strategy == "none":
                shift = opening - first
                found += [tokens.single(u, shift) for u in units if u.label not in ignored]
            else:
                found += [tokens.group(g) for g in _groups(units) if _group_name(g) not in ignored]
        return _without_overlaps(found) if len(windows) > 1 else found

    def _units(self, tokens: "_Tokens", first: int, shares: Array, strategy: str) -> list[_Unit]:
        starts = list(range(len(shares)))
        if strategy not in ("none", "simple"):
            starts = [n for n in starts if not (n and tokens.continues(first + n))]
        ends = [*starts[1:], len(shares)]
        if len(starts) < len(shares):
            words = (shares[start:end] for start, end in zip(starts, ends, strict=True))
            shares = np.array([_WORD_SHARES[strategy](word) for word in words])
        best = zip(starts, ends, shares.argmax(1).tolist(), shares.max(1).tolist(), strict=True)
        return [_Unit(range(first + a, first + b), self._labels[n], top) for a, b, n, top in best]


def _stitched(windows: dict[int, Array]) -> Array:
    """Each token's logits, from the window in which it is furthest from an edge."""
    pieces, done = [], 0
    for (first, logits), following in zip_longest(windows.items(), list(windows)[1:]):
        end = first + len(logits)
        end = end if following is None else (following + end) // 2
        pieces.append(logits[done - first : end - first])
        done = end
    return np.concatenate(pieces)


_WORD_SHARES: dict[str, Any] = {
    "first": lambda word: word[0],
    "average": lambda word: word.mean(0),
    "max": lambda word: word[word.max(1).argmax()],
}


class _Tokens:
    """Spells out a text's tokens."""

    def __init__(self, task: TokenClassifier, text: str, located: Located) -> None:
        self._tokenizer, self._text = task.text.tokenizer, text
        self._ids, self._spans, self._words = located

    def single(self, unit: _Unit, shift: int) -> Json:
        (index,) = unit.tokens
        word = self._original(index) if self._is_unknown(index) else self._token(index)
        start, end = self._spans[index]
        place = {"index": index + shift, "word": word, "start": start, "end": end}
        return {"entity": unit.label, "score": unit.score, **place}

    def group(self, units: list[_Unit]) -> Json:
        first, last = units[0].tokens[0], units[-1].tokens[-1]
        word = self._tokenizer.decode(self._ids[first : last + 1], skip_special=False)
        for index in filter(self._is_unknown, range(first, last + 1)):
            word = word.replace(self._token(index), self._original(index), 1)
        return {
            "entity_group": _group_name(units),
            "score": sum(unit.score for unit in units) / len(units),
            "word": word,
            "start": self._spans[first][0],
            "end": self._spans[last][1],
        }

    def continues(self, index: int) -> bool:
        """Whether a token is a later part of a word."""
        return self._words[index] == self._words[index - 1]

    def _token(self, index: int) -> str:
        return self._tokenizer.token(self._ids[index])

    def _original(self, index: int) -> str:
        return self._text[slice(*self._spans[index])]

    def _is_unknown(self, index: int) -> bool:
        return self._ids[index] == self._tokenizer.unknown_id


def _groups(units: list[_Unit]) -> Iterator[list[_Unit]]:
    """Runs of one kind, each of which a B- label ends."""
    group: list[_Unit] = []
    for unit in units:
        if group and (unit.label.startswith("B-") or _kind(unit) != _kind(group[-1])):
            yield group
            group = []
        group.append(unit)
    yield group


def _kind(unit: _Unit) -> str:
    return unit.label[2:] if unit.label.startswith(("B-", "I-")) else unit.label


def _group_name(group: list[_Unit]) -> str:
    return group[0].label.split("-", 1)[-1]


def _without_overlaps(entities: list[Json]) -> list[Json]:
    """Where windows disagree, the longer entity stands, and then the likelier."""
    kept: list[Json] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            rivals = kept.pop(), entity
            entity = max(rivals, key=lambda each: (each["end"] - each["start"], each["score"]))
        kept.append(entity)
    return kept
