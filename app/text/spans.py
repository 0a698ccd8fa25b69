"""What the tasks that point into a text have in common."""

import numpy as np

from ortserve.app.errors import TooLarge
from ortserve.app.formats.saved import Unfit
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.task_api.scores import check_finite
from ortserve.app.text.model import MAX_CHARACTERS
from ortserve.app.text.plan import TextPlanner
from ortserve.app.text.task import TextTask
from ortserve.app.text.tokenizer import Row
from ortserve.workers.ipc.tensors import Array

# Of one text. It bounds the time for which that holds the workers.
MAX_WINDOWS = 1024


class SpanPlanner(TextPlanner):
    kind = ("", "", "")

    def _plan_outputs(self) -> None:
        self._files.check_modules([])

    def _plan_tokens(self) -> None:
        super()._plan_tokens()
        if self._options.get("tokenizer", {}).get("cut_left"):
            raise Unfit("its tokenizer cuts long texts on the left")


class SpanTask(TextTask, TakesRows):
    rows_at_once = 64

    async def run_tokens(
        self, call: Call, model: Model, rows: list[Row], outputs: tuple[str, ...]
    ) -> list[list[Array]]:
        """For each row, each of these outputs as float32, with an entry for each token."""
        if not rows:
            return []
        groups = await self.text.from_rows(call, rows)
        padded = await self.text.run_rows(call, model, groups, outputs)
        results = [
            [each[: len(ids)].astype(np.float32, copy=False) for each in values]
            for (ids, _), values in zip(rows, padded, strict=True)
        ]
        for values in results:
            for each in values:
                check_finite(each, model)
        return results


def check_characters(field: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise TooLarge(f"{field} has {len(text)} characters, and the limit is {MAX_CHARACTERS}")


def check_windows(windows: int, parameter: str) -> None:
    if windows > MAX_WINDOWS:
        raise TooLarge(
            f"the text makes {windows} windows, and the limit is {MAX_WINDOWS}; shorten it, or "
            f"lower {parameter}"
        )
