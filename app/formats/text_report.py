"""The settings that decide a text model's answers, as the log, `inspect` and /status give them."""

from ortserve.app.formats.entry import ModelEntry
from ortserve.workers.ipc.traits import Finding, ModelTraits

POOLING = "Which pooling is used?"
NORMALIZE = "Which normalisation is used?"
WIDTH = "Which dimensions are kept?"
LENGTH = "How many tokens are read?"
PROMPT = "Which prompt goes before a text?"


def fixed_width(traits: ModelTraits) -> int | None:
    """The number of tokens in a row, where the graph takes no other."""
    shape = next((spec.shape for spec in traits.inputs if spec.name == "input_ids"), None)
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def max_length(entry: ModelEntry, traits: ModelTraits) -> int:
    limits = (entry.task_options["max_length"], traits.max_length, fixed_width(traits))
    return int(min(filter(None, limits)))


def task_report(entry: ModelEntry, traits: ModelTraits) -> tuple[Finding, ...]:
    """What the files say, but for a length that the graph cannot take."""
    lines = []
    for line in entry.task_report:
        if line.question == LENGTH and (most := max_length(entry, traits)) < int(line.answer):
            line = Finding(
                LENGTH, str(most), f"the graph takes no more; its files say {line.answer}"
            )
        lines.append(line)
    return tuple(lines)
