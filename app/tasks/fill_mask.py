"""The likeliest tokens for each mask in a text."""

import json
from typing import Annotated, Any

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.tokenizer_files import mask_token
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.schemas import INTEGER, NUMBER, STRING, list_of, record
from ortserve.app.protocol.wording import quoted
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import NoParameters, blaming
from ortserve.app.task_api.task import Bulk, Example
from ortserve.app.text.model import RESULT_BYTES, by_size, keep
from ortserve.app.text.plan import TextPlanner
from ortserve.app.text.task import TextTask
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.ipc.tensors import Array

# The logits of a row's first mask, so that those of all its other tokens stay in the worker.
_AT_MASK = "ortserve:mask_logits"
_USUAL_TOP = 5
# For one text. Each spells the whole text out.
_MOST_FILLINGS = 1000
_FILLINGS = list_of(
    record({"score": NUMBER, "token": INTEGER, "token_str": STRING, "sequence": STRING}),
    "For a text with several masks, such a list for each",
)


class MaskParameters(NoParameters, kw_only=True):
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    targets: Annotated[list[str], msgspec.Meta(min_length=1)] | str | None = None


class _MaskPlanner(TextPlanner):
    kind = ("", "", "")

    def _plan_outputs(self) -> None:
        self._files.check_modules([])
        self._options["mask"] = mask = mask_token(self._folder, self._tokenizer)
        self._plan.reductions = (
            Reduction(
                name=_AT_MASK,
                source="logits",
                kind="first_token",
                mask="input_ids",
                marked_by=mask,
                keep_source=True,
                internal=True,
            ),
        )


class MaskFiller(TextTask, TakesRows):
    planner = _MaskPlanner
    bulk = Bulk("rows", holds="text")
    rows_at_once = 64
    parameters: MaskParameters = MaskParameters()
    row_schemas = (record({"text": STRING}), _FILLINGS)
    hub_schemas = (STRING | {"examples": ["Cows eat [MASK]."]}, _FILLINGS)

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._mask: int = served.entry.task_options["mask"]
        self._spelt = self.text.tokenizer.token(self._mask)
        self._sentence = f"Cows eat {self._spelt}."
        self.row_schemas = (record({"text": STRING | {"examples": [self._sentence]}}), _FILLINGS)

    def example(self, model: Model) -> Example:
        return Example(super().example(model).path, json.dumps({"inputs": self._sentence}))

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        given = self.parameters.targets
        targets = None if given is None else await by_size(len(str(given)), self._targets, given)
        most, rows = self.parameters.top_k or _USUAL_TOP, []
        for number, text in inputs.items():
            with blaming(number):
                rows.append(await by_size(len(text), self._ids, call, text, most))
        groups = await self.text.from_rows(call, [(ids, None) for ids in rows])
        firsts, results = await self.text.run_rows(call, model, groups, (_AT_MASK,)), []
        for ids, (first,) in zip(rows, firsts, strict=True):
            places = [place for place, token in enumerate(ids) if token == self._mask]
            logits = first[None] if len(places) == 1 else await self._all(call, model, ids, places)
            scores.check_finite(logits, model)
            keep(call, len(places) * most * (RESULT_BYTES + 20 * len(ids)))
            size = len(places) * most * len(ids)
            results.append(await by_size(size, self._fillings, ids, places, logits, targets, most))
        return results

    async def _all(self, call: Call, model: Model, ids: list[int], places: list[int]) -> Array:
        """One text at a time, since every token's logits come back."""
        groups = await self.text.from_rows(call, [(ids, None)])
        ((logits,),) = await self.text.run_rows(call, model, groups, ("logits",))
        return logits[places]

    def _ids(self, call: Call, text: str, most: int) -> list[int]:
        """A long text is not cut, which might lose its mask."""
        length = self.text.max_length
        ids = self.text.encode([self.text.shorten(call, text, length)])[0].ids
        if len(ids) > length:
            raise Invalid(f"the text has more than the {length} tokens that the model takes")
        if not (masks := ids.count(self._mask)):
            raise Invalid(f"the text holds no {self._spelt}, which marks the place to fill")
        if masks * most > _MOST_FILLINGS:
            raise Invalid(f"{masks} masks times a top_k of {most} is more than {_MOST_FILLINGS}")
        return ids

    def _targets(self, given: list[str] | str) -> Array:
        tokenizer, found = self.text.tokenizer, set()
        for word in [given] if isinstance(given, str) else given:
            if (token := tokenizer.token_id(word)) is None:
                ids = self.text.encode([word], add_special=False)[0].ids
                if len(ids) != 1 or ids[0] == tokenizer.unknown_id:
                    raise Invalid(f"the target {quoted(word)} is no single token of this model")
                token = ids[0]
            found.add(token)
        return np.array(sorted(found))

    def _fillings(
        self, ids: list[int], places: list[int], logits: Array, targets: Array | None, most: int
    ) -> list[Any]:
        decode, alone, results = self.text.tokenizer.decode, len(places) == 1, []
        for place, shares in zip(places, scores.softmax(logits.astype(np.float32)), strict=True):
            among = targets
            if among is None:
                among = np.argpartition(-shares, min(most, len(shares) - 1))[:most]
            results.append(
                [
                    {
                        "score": float(shares[token]),
                        "token": token,
                        "token_str": decode([token], skip_special=False),
                        # The other masks stay in sight.
                        "sequence": decode(
                            [*ids[:place], token, *ids[place + 1 :]], skip_special=alone
                        ),
                    }
                    for token in among[np.lexsort((among, -shares[among]))[:most]].tolist()
                ]
            )
        return results[0] if alone else results
