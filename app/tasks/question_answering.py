"""The span of a context that answers a question. A long context is read in windows.

transformers 5 has no such pipeline, so the answers are those of its release 4.57, except that
an answer's scores from overlapping windows are not added up.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import INTEGER, NUMBER, STRING, Json, record
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import NoParameters, blaming, read_texts
from ortserve.app.task_api.task import Bulk
from ortserve.app.text import spans
from ortserve.app.text.model import LOCATED_BYTES, ROW_BYTES, by_size, leased
from ortserve.app.text.tokenizer import Located, Row
from ortserve.app.text.windows import Template, window_starts
from ortserve.workers.ipc.tensors import Array

_OUTPUTS = ("start_logits", "end_logits")
_QUESTION = record({"question": STRING, "context": STRING})
_ANSWER = record({"score": NUMBER, "start": INTEGER, "end": INTEGER, "answer": STRING})
_EXAMPLE = {"question": "Who eats hay?", "context": "Cats purr, and cows eat hay."}
_USUAL_WINDOW, _USUAL_OVERLAP, _USUAL_ANSWER = 384, 128, 15

Count = Annotated[int, msgspec.Meta(ge=1)]


class AnswerParameters(NoParameters, kw_only=True):
    top_k: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None
    doc_stride: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_answer_len: Count | None = None
    max_seq_len: Count | None = None
    max_question_len: Count | None = None
    handle_impossible_answer: bool | None = False
    align_to_words: bool | None = True


class _Windows(NamedTuple):
    context: str
    tokens: Located
    # Of each row: the first of the context's tokens that it holds.
    starts: range
    rows: list[Row]
    # How many tokens come before the context's in a row.
    lead: int


class _AnswerPlanner(spans.SpanPlanner):
    takes_pairs = True

    def _plan_outputs(self) -> None:
        super()._plan_outputs()
        # Such a model takes the context before the question.
        if (
            self._tokenizer.get("padding_side") == "left"
            or self._config.get("model_type") == "xlnet"
        ):
            raise self._tokenizer.refusal("padding_side")


class QuestionAnswerer(spans.SpanTask):
    planner = _AnswerPlanner
    outputs = _OUTPUTS
    bulk = Bulk("rows")
    parameters: AnswerParameters = AnswerParameters()
    row_schemas = (_QUESTION, _ANSWER)
    hub_schemas = (_QUESTION | {"examples": [_EXAMPLE]}, _ANSWER)

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._template = Template(self.text.tokenizer, pair=True)

    def read(self, row: Any) -> list[str]:
        texts = read_texts(row, ("question", "context"))
        for name, text in zip(("question", "context"), texts, strict=True):
            spans.check_characters(name, text)
        return texts

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        asked = []
        with ExitStack() as leases:
            for number, (question, context) in inputs.items():
                with blaming(number):
                    size = len(question) + len(context)
                    windows = await by_size(size, self._windows, call, leases, question, context)
                asked.append(windows)
            rows = [row for windows in asked for row in windows.rows]
            outputs = iter(await self.run_tokens(call, model, rows, _OUTPUTS))
            return [
                await by_size(len(w.context), self._best, w, [next(outputs) for _ in w.rows])
                for w in asked
            ]

    def _windows(self, call: Call, leases: ExitStack, question: str, context: str) -> _Windows:
        given, template = self.parameters, self._template
        length = given.max_seq_len or min(self.text.max_length, _USUAL_WINDOW)
        if length > self.text.max_length:
            raise Invalid(f"max_seq_len is {length}, and the model takes {self.text.max_length}")
        overlap = min(length // 2, _USUAL_OVERLAP) if given.doc_stride is None else given.doc_stride
        words, tokens = self.text.locate(call, question).ids, self.text.locate(call, context)
        if not words or not tokens.ids:
            raise Invalid(f"{'context' if words else 'question'} is empty")
        if len(words) > (given.max_question_len or len(words)):
            raise Invalid(f"the question has {len(words)} tokens, more than max_question_len")
        room = length - template.size - len(words)
        if len(tokens.ids) <= room:
            overlap = 0
        elif room <= overlap:
            raise Invalid(
                f"beside a question of {len(words)} tokens, a window of {length} has no more room "
                f"than doc_stride, {overlap}; lower that, or raise max_seq_len"
            )
        starts = window_starts(len(tokens.ids), room, overlap)
        spans.check_windows(len(starts), "doc_stride")
        size = len(tokens.ids) * LOCATED_BYTES + len(starts) * length * ROW_BYTES
        leases.enter_context(leased(call, size))
        rows = [template.fill(words, tokens.ids[start : start + room]) for start in starts]
        return _Windows(
            context, tokens, starts, rows, template.size - len(template.closing) + len(words)
        )

    def _best(self, windows: _Windows, outputs: list[list[Array]]) -> Json | list[Json]:
        """An answer's score and place are those of the window in which it is likeliest."""
        found: dict[str, Json] = {}
        no_answer, most = 1.0, self.parameters.top_k or 1
        for first, logits in zip(windows.starts, outputs, strict=True):
            # The first token stands for no answer, and shares the probability with the context's.
            inside = slice(windows.lead, len(logits[0]) - len(self._template.closing))
            null = min(1, len(self._template.opening))
            opens, closes = (
                scores.softmax(np.append(each[:null], each[inside])) for each in logits
            )
            no_answer = min(no_answer, float(opens[0] * closes[0]) * null)
            window = range(first, first + len(opens) - null)
            likeliest = self._spans(opens[null:], closes[null:], windows.tokens, window)
            for text, answer in _by_text(windows.context, likeliest).items():
                if text not in found or answer["score"] > found[text]["score"]:
                    found[text] = answer
        answers = list(found.values())
        if self.parameters.handle_impossible_answer:
            answers.append({"score": no_answer, "start": 0, "end": 0, "answer": ""})
        answers = sorted(answers, key=lambda each: -each["score"])[:most]
        return answers[0] if len(answers) == 1 else answers

    def _spans(
        self, opens: Array, closes: Array, tokens: Located, window: range
    ) -> Iterator[tuple[float, int, int]]:
        """The likeliest spans of one window, in characters."""
        given = self.parameters
        whole_words, most = given.align_to_words is not False, given.top_k or 1
        longest = min(given.max_answer_len or _USUAL_ANSWER, len(opens))
        ends = np.lib.stride_tricks.sliding_window_view(np.pad(closes, (0, longest - 1)), longest)
        products = (opens[:, None] * ends).ravel()
        # Several may widen to the same words, so more are taken.
        for index in np.argsort(-products, kind="stable")[: 2 * most + 10 if whole_words else most]:
            start, further = divmod(int(index), longest)
            first, last = window[start], window[start] + further
            if last not in window:
                continue
            if whole_words:
                # Also past the window, which may end inside a word.
                first = bisect_left(tokens.words, tokens.words[first])
                last = bisect_right(tokens.words, tokens.words[last]) - 1
            yield float(products[index]), tokens.spans[first][0], tokens.spans[last][1]


def _by_text(context: str, likeliest: Iterator[tuple[float, int, int]]) -> dict[str, Json]:
    """One window's spans exclude each other, so those with the same text add their scores up."""
    found: dict[str, Json] = {}
    for score, start, end in likeliest:
        text = context[start:end]
        fresh = {"score": 0.0, "start": start, "end": end, "answer": text}
        answer = found.setdefault(text.lower(), fresh)
        answer["score"] = min(1.0, answer["score"] + score)
    return found
