"""What the tasks that point into a text have in common."""

from ortserve.app.errors import TooLarge
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.saved import Unfit
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.task_api.hub_task import HubRowTask
from ortserve.app.text.model import TextModel
from ortserve.app.text.plan import TextPlanner

# Of one text. They bound the time for which it holds the tokenizer's thread, and the workers.
MAX_CHARACTERS = 1_000_000
MAX_WINDOWS = 1024


class SpanPlanner(TextPlanner):
    kind = ("", "", "")

    def _plan_outputs(self) -> None:
        self._files.check_modules([])

    def _plan_tokens(self) -> None:
        super()._plan_tokens()
        if self._options.get("tokenizer", {}).get("cut_left"):
            raise Unfit("its tokenizer cuts long texts on the left")


class SpanTask(HubRowTask, TakesRows):
    keys = ("max_length",)
    ingress_files = (TOKENIZER,)
    rows_at_once = 64

    def __init__(self, served: ServedModel) -> None:
        self.text = TextModel(served)


def check_characters(field: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise TooLarge(f"{field} has {len(text)} characters, and the limit is {MAX_CHARACTERS}")


def check_windows(windows: int, parameter: str) -> None:
    if windows > MAX_WINDOWS:
        raise TooLarge(
            f"the text makes {windows} windows, and the limit is {MAX_WINDOWS}; shorten it, or "
            f"lower {parameter}"
        )
