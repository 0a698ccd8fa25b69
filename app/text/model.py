"""Tokenises for a transformer, and runs it on groups of rows of like length."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from ortserve.app.errors import Failed, Invalid, UserError
from ortserve.app.formats import text_report
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.task_api.scores import check_finite
from ortserve.app.text.alignment import Located, Unaligned
from ortserve.app.text.bodies import Prompts
from ortserve.app.text.opening import open_tokenizer
from ortserve.app.text.plan import CACHE_SWITCH, TOKEN_INPUTS, is_cache_input
from ortserve.app.text.tokenizer import Text
from ortserve.app.text.windows import Row, Template
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import TensorSpec

Result = TypeVar("Result")

# A group's longest row is at most this much longer than its shortest. The scheduler may still
# merge groups where its cost model says that the padding pays.
_SPREAD = 1.1
_VIEWED_TOKENS = 512
# One thread for each ingress, so that tokenising never takes the workers' cores.
_THREAD = ThreadPoolExecutor(1, "tokenise")
# Requests take turns on it, so that a large one holds up no other and can be cancelled.
_TURN_CHARACTERS = 100_000
# This much is tokenised in about the time that handing it to the thread would take.
_INLINE_CHARACTERS = 1000
CHARACTERS_PER_TOKEN = 200


class TokenisedTexts(Struct):
    feeds: list[Tensors]
    # For each row of the feeds, taken in turn, its place in the request.
    order: list[int]
    tokens: int


class TextModel:
    def __init__(self, served: ServedModel) -> None:
        entry, traits = served.entry, served.traits
        self._name = entry.name
        self.tokenizer = open_tokenizer(entry)
        specs = {s.name: s for s in traits.inputs if s.name in TOKEN_INPUTS or not s.optional}
        caches = [specs.pop(name) for name in list(specs) if is_cache_input(name)]
        self._caches = [
            (spec.name, DTYPES[spec.datatype], _empty(spec, entry.name)) for spec in caches
        ]
        if "input_ids" not in specs or not specs.keys() <= set(TOKEN_INPUTS):
            raise UserError(
                f"{entry.name} takes {', '.join(specs)}, but a model for {entry.task} takes "
                f"input_ids, and at most {', '.join(TOKEN_INPUTS[1:])} beside it"
            )
        self._dtypes = {name: DTYPES[spec.datatype] for name, spec in specs.items()}
        self._fixed_width = text_report.fixed_width(traits)
        self._merges = traits.independent_rows
        self._spread = _SPREAD if traits.padding else 1
        changes = entry.task_options.get("tokenizer", {})
        self._cuts_left = bool(changes.get("cut_left"))
        self._splits_special = bool(changes.get("split_special_tokens"))
        self._has_types = "token_type_ids" in specs and not changes.get("no_token_types")
        self._first_position: int = changes.get("first_position", 0)
        self.prompts = Prompts(entry)
        self.max_length = text_report.max_length(entry, traits)
        self._vocabulary = self.tokenizer.vocabulary_size
        self.template = Template(self.tokenizer, pair=False)
        self._opening, self._closing = self.template.opening, self.template.closing
        self._warned_of_ids = False
        self._whole_row: Tensors | None = None

    async def from_texts(
        self,
        texts: Sequence[Text],
        truncate: bool = True,
        left: bool | None = None,
        prompt: str = "",
    ) -> TokenisedTexts:
        """`left` cuts a long text's start and not its end. By default the model's files say."""
        left = self._cuts_left if left is None else left
        if prompt:
            texts = [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts]
        # No real text needs this many characters to fill the model, and tokenising one long text
        # would hold up every other request's turn.
        limit = self.max_length * CHARACTERS_PER_TOKEN
        if len(texts) <= 16 and sum(map(_characters, texts)) <= min(limit, _INLINE_CHARACTERS):
            return self._group(self._tokenise(texts, 0, truncate, left))
        if truncate:
            texts = _each(texts, lambda text: text[-limit:] if left else text[:limit])
        elif long := [index for index, text in enumerate(texts) if _characters(text) > limit]:
            raise Invalid(
                f"text {long[0]} has {_characters(texts[long[0]])} characters and the model takes "
                f"{self.max_length} tokens; shorten it, or leave truncate on"
            )
        rows: list[Row] = []
        for turn in _turns(texts):
            rows += await _off_loop(self._tokenise, turn, len(rows), truncate, left)
        return await _off_loop(self._group, rows)

    async def from_ids(
        self, rows: list[list[int]], truncate: bool = True, left: bool | None = None
    ) -> TokenisedTexts:
        left = self._cuts_left if left is None else left
        fitted = ((self._fit(index, ids, truncate, left), None) for index, ids in enumerate(rows))
        return await _off_loop(lambda: self._group(list(fitted)))

    async def run(self, call: Call, model: Model, groups: TokenisedTexts, output: str) -> Array:
        """The output as float32, one row for each text, in the request's order."""
        if len(groups.order) == 1:
            answer = await call.infer(model, groups.feeds[0], (output,))
            ordered = answer[output].astype(np.float32, order="C")
        else:
            answers = await call.infer_all(model, groups.feeds, (output,))
            joined = np.concatenate([answer[output] for answer in answers])
            ordered = np.empty(joined.shape, np.float32)
            ordered[groups.order] = joined
        check_finite(ordered, model)
        return ordered

    async def run_tokens(
        self, call: Call, model: Model, rows: list[Row], outputs: tuple[str, ...]
    ) -> list[list[Array]]:
        """For each row, each of these outputs as float32, with an entry for each token."""
        if not self._has_types:
            rows = [(ids, None) for ids, _ in rows]
        groups = await in_turn(sum(len(ids) for ids, _ in rows), self._group, rows)
        results: list[list[Array]] = [[] for _ in rows]
        answers = await call.infer_all(model, groups.feeds, outputs)
        for name in outputs:
            values = (row for answer in answers for row in answer[name])
            for index, row in zip(groups.order, values, strict=True):
                results[index].append(row[: len(rows[index][0])].astype(np.float32))
                check_finite(results[index][-1], model)
        return results

    def locate(self, text: str) -> Located:
        try:
            return self.tokenizer.locate(text, split_special=self._splits_special)
        except TypeError:
            raise Invalid("a text is not valid Unicode") from None
        except Unaligned as error:
            raise Failed(
                f"the tokens of {self._name!r} cannot be traced back to this text: {error}. "
                "The server can with the older library: pip install 'tokenizers<1'"
            ) from None

    def _tokenise(self, texts: Sequence[Text], first: int, truncate: bool, left: bool) -> list[Row]:
        try:
            encodings = self.tokenizer.encode(
                texts,
                self.max_length if truncate else None,
                cut_left=left,
                split_special=self._splits_special,
            )
        except TypeError:
            raise Invalid("a text is not valid Unicode") from None
        rows: list[Row] = []
        for index, encoding in enumerate(encodings, first):
            ids = encoding.ids
            self._check_length(index, len(ids), truncate)
            rows.append((ids, encoding.type_ids if self._has_types else None))
        return rows

    def _fit(self, index: int, ids: list[int], truncate: bool, left: bool) -> list[int]:
        """Token ids, cut as their text would have been."""
        self._check_length(index, len(ids), truncate)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise Invalid(
                    f"text {index} holds token id {token}, but this model's own tokenizer has "
                    f"ids from 0 to {self._vocabulary - 1}"
                )
        opening = self._opening if ids[: len(self._opening)] == self._opening else []
        closing = self._closing if ids[-len(self._closing) :] == self._closing else []
        if (opening, closing) != (self._opening, self._closing):
            self._warn_of_ids()
        if len(ids) <= self.max_length:
            return ids
        if left:
            return opening + ids[len(ids) - self.max_length + len(opening) :]
        return ids[: self.max_length - len(closing)] + closing

    def _warn_of_ids(self) -> None:
        if not self._warned_of_ids:
            self._warned_of_ids = True
            log.warning(
                "%s was sent token ids that lack its special tokens (%s before a text, %s after). "
                "Ids from another tokenizer give meaningless vectors: have the client send text. "
                "In LangChain, that is check_embedding_ctx_length=False",
                self._name,
                self._opening,
                self._closing,
            )

    def _check_length(self, index: int, length: int, truncate: bool) -> None:
        if length == 0:
            raise Invalid(f"text {index} has no tokens")
        if length > self.max_length and not truncate:
            raise Invalid(
                f"text {index} has {length} tokens and the model takes {self.max_length}; "
                "shorten it, or leave truncate on"
            )

    def _group(self, rows: list[Row]) -> TokenisedTexts:
        if len(rows) == 1:
            return TokenisedTexts([self._feed_one(rows[0])], [0], len(rows[0][0]))
        order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
        feeds = [self._feed(group) for group in self._split([rows[index] for index in order])]
        return TokenisedTexts(feeds, order, sum(len(ids) for ids, _ in rows))

    def _split(self, shortest_first: list[Row]) -> Iterator[list[Row]]:
        group: list[Row] = []
        for row in shortest_first:
            if group and not (self._merges and len(row[0]) <= len(group[0][0]) * self._spread):
                yield group
                group = []
            group.append(row)
        yield group

    def _feed_one(self, row: Row) -> Tensors:
        """All but its ids are views of one long row, which are cheaper than new arrays."""
        ids, types = row
        if self._fixed_width or len(ids) > _VIEWED_TOKENS or (types and any(types)):
            return self._feed([row])
        if self._whole_row is None:
            self._whole_row = self._feed([([0] * _VIEWED_TOKENS, None)])
        feed = self._whole_row.copy()
        for name in self._dtypes:
            feed[name] = feed[name][:, : len(ids)]
        feed["input_ids"] = np.array([ids], self._dtypes["input_ids"])
        return feed

    def _feed(self, group: list[Row]) -> Tensors:
        shape = (len(group), self._fixed_width or len(group[-1][0]))
        feed = {}
        for name, dtype in self._dtypes.items():
            feed[name] = np.zeros(shape, dtype)
        for index, (ids, types) in enumerate(group):
            used = (index, slice(len(ids)))
            feed["input_ids"][used] = ids
            if "attention_mask" in feed:
                feed["attention_mask"][used] = 1
            if types and any(types):
                feed["token_type_ids"][used] = types
            if "position_ids" in feed:
                feed["position_ids"][used] = np.arange(len(ids)) + self._first_position
        for name, dtype, row in self._caches:
            feed[name] = np.zeros((len(group), *row) if row else 1, dtype)
        return feed


def _empty(spec: TensorSpec, model: str) -> tuple[int, ...]:
    """A row of a key-value cache that holds no tokens yet. Its switch has no rows."""
    row = (spec.shape or ())[1:]
    if spec.name != CACHE_SWITCH and sum(not isinstance(size, int) for size in row) != 1:
        raise UserError(f"{model}: {spec.name!r} must leave free its batch and its length alone")
    return tuple(size if isinstance(size, int) else 0 for size in row)


async def in_turn(size: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work on so many characters or tokens: at once if they are few, or else on the thread."""
    return work(*arguments) if size <= _INLINE_CHARACTERS else await _off_loop(work, *arguments)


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
