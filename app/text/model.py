"""Tokenises for a transformer and runs it. All that this takes is leased from the call."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.formats import text_report
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.footprint import COUNTED_BYTES
from ortserve.app.task_api.scores import check_finite
from ortserve.app.text.bodies import Prompts
from ortserve.app.text.feeds import Feeder, TokenisedTexts
from ortserve.app.text.opening import open_tokenizer
from ortserve.app.text.tokenizer import Encoding, Located, Row, Text, cut, working_bytes
from ortserve.app.text.windows import Template
from ortserve.workers.ipc.tensors import Array, Tensors

Result = TypeVar("Result")

# Of one text that is tokenised whole. It bounds the time for which that holds the thread.
MAX_CHARACTERS = 1_000_000
# One thread for each ingress, so that tokenising never takes the workers' cores.
_THREAD = ThreadPoolExecutor(1, "tokenise")
# It takes this much at a time, so that a large request holds up no other and can be cancelled.
_PORTION_CHARACTERS = 20_000
# This much is tokenised in about the time that handing it to the thread would take.
_INLINE_CHARACTERS = 1000
# A long text's tokens are sought in so many characters for each, and then in so many times more.
_REACH = 8
# Cutting a text changes the tokens of one word, and WordPiece reads no longer word than this.
_SPARE_TOKENS = 128
# A token's id and type in Python's lists, and with its span and word too.
ROW_BYTES, LOCATED_BYTES = 48, 200
# A label or an entity, as a dict and then as JSON.
RESULT_BYTES = 500
_FOREIGN_IDS = "Send text; in LangChain, set check_embedding_ctx_length=False"


class TextModel:
    def __init__(self, served: ServedModel) -> None:
        entry = served.entry
        self.tokenizer = open_tokenizer(entry)
        self.prompts = Prompts(entry)
        self.max_length = text_report.max_length(entry, served.traits)
        self.template = Template(self.tokenizer, pair=False)
        self._feeder = Feeder(served)
        changes = entry.task_options.get("tokenizer", {})
        self._cuts_left = bool(changes.get("cut_left"))
        self._splits_special = bool(changes.get("split_special_tokens"))

    async def from_texts(
        self,
        call: Call,
        texts: Sequence[Text],
        truncate: bool = True,
        left: bool | None = None,
        prompt: str = "",
    ) -> TokenisedTexts:
        """`left` cuts a long text's start and not its end. By default the model's files say."""
        if prompt:
            texts = [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts]
        if len(texts) <= 16 and sum(map(characters, texts)) <= _INLINE_CHARACTERS:
            return self._feeder.group(self._rows(self.encode(texts), 0, truncate, left))
        rows: list[Row] = []
        with contextlib.ExitStack() as leases:
            for portion in _portions(texts):
                made = await _off_loop(self._tokenise, call, portion, len(rows), truncate, left)
                leases.enter_context(leased(call, ROW_BYTES * sum(len(ids) for ids, _ in made)))
                rows += made
            return await self.from_rows(call, rows)

    async def from_ids(
        self, call: Call, rows: list[list[int]], truncate: bool = True, left: bool | None = None
    ) -> TokenisedTexts:
        left = self._cuts_left if left is None else left
        fitted = ((self._fit(index, ids, truncate, left), None) for index, ids in enumerate(rows))
        return await self.from_rows(call, await _off_loop(list, fitted))

    async def from_rows(self, call: Call, rows: list[Row]) -> TokenisedTexts:
        if (size := self._feeder.size(rows)) <= COUNTED_BYTES:
            return self._feeder.group(rows)
        lease = call.hold(size)
        groups = await _off_loop(self._feeder.group, rows)
        groups.lease = lease
        return groups

    async def run(self, call: Call, model: Model, groups: TokenisedTexts, output: str) -> Array:
        """The output as float32, one row for each text, in the request's order."""
        answers = await self.infer(call, model, groups, (output,))
        if len(groups.order) == 1:
            ordered = answers[0][output].astype(np.float32, order="C")
        else:
            ordered = np.empty((len(groups.order), *answers[0][output].shape[1:]), np.float32)
            ordered[groups.order] = np.concatenate([answer[output] for answer in answers])
        check_finite(ordered, model)
        return ordered

    async def run_rows(
        self, call: Call, model: Model, groups: TokenisedTexts, outputs: tuple[str, ...]
    ) -> list[list[Array]]:
        """For each row, a view of each of these outputs, with any padding and unchecked."""
        results: list[list[Array]] = [[] for _ in groups.order]
        answers = await self.infer(call, model, groups, outputs)
        for name in outputs:
            values = (row for answer in answers for row in answer[name])
            for index, row in zip(groups.order, values, strict=True):
                results[index].append(row)
        return results

    async def infer(
        self, call: Call, model: Model, groups: TokenisedTexts, outputs: tuple[str, ...]
    ) -> list[Tensors]:
        """Uses the feeds up."""
        answers = await call.infer_all(model, groups.feeds, outputs)
        groups.feeds = []
        if groups.lease:
            groups.lease.release()
        return answers

    def encode(self, texts: Sequence[Text], *, add_special: bool = True) -> Sequence[Encoding]:
        try:
            return self.tokenizer.encode(
                texts, add_special=add_special, split_special=self._splits_special
            )
        except TypeError:
            raise Invalid("a text is not valid Unicode") from None

    def locate(self, call: Call, text: str) -> Located:
        """The caller leases LOCATED_BYTES a token for as long as it keeps the result."""
        with leased(call, working_bytes(text)):
            try:
                return self.tokenizer.locate(text, split_special=self._splits_special)
            except TypeError:
                raise Invalid("a text is not valid Unicode") from None

    def shorten(self, call: Call, text: str, tokens: int, left: bool = False) -> str:
        """The start of a long text, or its end, with more than so many of its tokens."""
        size = (enough := tokens + _SPARE_TOKENS) * _REACH
        while size < len(text):
            part = text[-size:] if left else text[:size]
            with leased(call, working_bytes(part)):
                if len(self.encode([part], add_special=False)[0]) >= enough:
                    return part
            if size >= MAX_CHARACTERS:
                raise TooLarge(f"a text has hardly any words in {size} characters; shorten it")
            size = min(size * _REACH, MAX_CHARACTERS)
        return text

    def _tokenise(
        self, call: Call, texts: Sequence[Text], first: int, truncate: bool, left: bool | None
    ) -> list[Row]:
        def shorten(text: str, tokens: int) -> str:
            return self.shorten(call, text, tokens, self._cuts_left if left is None else left)

        # How a pair is cut depends on which text is the longer, so more of both is kept.
        one, two = self.max_length, 2 * self.max_length
        parts: list[Text] = [
            shorten(t, one) if isinstance(t, str) else (shorten(t[0], two), shorten(t[1], two))
            for t in texts
        ]
        with leased(call, sum(map(working_bytes, parts))):
            return self._rows(self.encode(parts), first, truncate, left)

    def _rows(
        self, encodings: Sequence[Encoding], first: int, truncate: bool, left: bool | None
    ) -> list[Row]:
        left = self._cuts_left if left is None else left
        rows = []
        for index, encoding in enumerate(encodings, first):
            self._check_length(index, len(encoding), truncate)
            rows.append(cut(encoding, self.max_length, left=left))
        return rows

    def _fit(self, index: int, ids: list[int], truncate: bool, left: bool) -> list[int]:
        """Token ids, cut as their text would have been."""
        self._check_length(index, len(ids), truncate)
        self._check_own(index, ids)
        if len(ids) <= self.max_length:
            return ids
        opening, closing = self.template.opening, self.template.closing
        if left:
            return opening + ids[len(ids) - self.max_length + len(opening) :]
        return ids[: self.max_length - len(closing)] + closing

    def _check_own(self, index: int, ids: list[int]) -> None:
        """Another tokenizer's ids give a meaningless vector. Only special tokens show them."""
        opening, closing = self.template.opening, self.template.closing
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.tokenizer.vocabulary_size:
                raise Invalid(
                    f"text {index} holds token id {token}, but this model's own tokenizer has "
                    f"ids from 0 to {self.tokenizer.vocabulary_size - 1}. {_FOREIGN_IDS}"
                )
        if not self.template.size:
            raise Invalid(
                "this model adds no special tokens, so its own token ids cannot be told from "
                f"another tokenizer's. {_FOREIGN_IDS}"
            )
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            raise Invalid(
                f"the token ids of text {index} are not this model's own, which have {opening} "
                f"before a text and {closing} after it. {_FOREIGN_IDS}"
            )

    def _check_length(self, index: int, length: int, truncate: bool) -> None:
        if length == 0:
            raise Invalid(f"text {index} has no tokens")
        if length > self.max_length and not truncate:
            # A long text was not tokenised to its end.
            least = " or more" * (length >= self.max_length + _SPARE_TOKENS)
            raise Invalid(
                f"text {index} has {length} tokens{least} and the model takes {self.max_length}; "
                "shorten it, or leave truncate on"
            )


def leased(call: Call, size: int) -> contextlib.AbstractContextManager[object]:
    """A small request does not pay for a lease."""
    return call.hold(size) if size > COUNTED_BYTES else contextlib.nullcontext()


def keep(call: Call, size: int) -> None:
    """For results, which stay until the call ends."""
    if size > COUNTED_BYTES:
        call.hold(size)


async def by_size(size: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work on so many characters or tokens: at once if they are few, or else on the thread."""
    return work(*arguments) if size <= _INLINE_CHARACTERS else await _off_loop(work, *arguments)


async def _off_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)


def characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else len(text[0]) + len(text[1])


def _portions(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += characters(text)
        if size >= _PORTION_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, size = end, 0
