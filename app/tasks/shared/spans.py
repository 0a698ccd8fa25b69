"""What the tasks that point into a text have in common."""

from pathlib import Path

from ortserve.app.errors import TooLarge
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.sentence_files import Unfit
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.tasks.shared.hub_task import HubTask
from ortserve.app.tasks.shared.text_model import TextModel
from ortserve.app.tasks.shared.text_plan import TextPlanner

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


class SpanTask(HubTask):
    keys = ("max_length",)
    ingress_files = (TOKENIZER,)
    rows_at_once = 64

    @classmethod
    def recognises(cls, folder: Path, manifest: Manifest) -> bool:
        return cls.has_architecture(folder)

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
