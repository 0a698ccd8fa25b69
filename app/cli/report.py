"""What `ortserve inspect` prints. Names come from the model's file, so none is read as markup."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ortserve.app.formats.entry import Port, ServedModel
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec, Timing

_MOST_CLASSES = 8


def show(model: ServedModel) -> None:
    # Wrapped lines are no use to grep, so only a terminal's width limits them.
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    entry = model.entry
    console.print(_text(f"{entry.name}, version {entry.version} ({entry.task})", "bold"))
    if entry.load_spec:
        console.print(_text(_in_short(model.traits)))
    for table in (_signature(model), _findings(model), _costs(model.timings, model.traits)):
        if table.row_count:
            console.print()
            console.print(table)


def _in_short(traits: ModelTraits) -> str:
    if traits.generation:
        return f"Up to {traits.generation.rows} requests are answered together, token by token."
    row = "A row is one example, such as a text or an image."
    if not traits.independent_rows:
        return f"{row} Requests run one at a time, since one row might change another's answer."
    shapes = "whatever their lengths" if traits.padding else "if their rows have the same shape"
    return f"{row} Requests run together in batches, {shapes}."


def _signature(model: ServedModel) -> Table:
    table = _table("", "Tensor", "Datatype", "Shape", "")
    signature, traits = model.signature, model.traits
    for side, ports, specs in (
        ("input", signature.inputs, traits.inputs),
        ("output", signature.outputs, traits.outputs),
    ):
        by_name = {spec.name: spec for spec in specs}
        for port in ports.values():
            cells = side, port.name, port.datatype, _shape(port, by_name.get(port.name))
            table.add_row(*map(_text, (*cells, _remark(port))))
    return table


def _shape(port: Port, spec: TensorSpec | None) -> str:
    """The shape that clients see, with the graph's names for its free dimensions."""
    if port.shape is None:
        return "any"
    symbols = spec.shape if spec and spec.shape and port.graph_shape is None else ()
    if len(symbols) != len(port.shape):
        symbols = port.shape
    dims = zip(port.shape, symbols, strict=True)
    return f"[{', '.join(str(s if n == -1 and isinstance(s, str) else n) for n, s in dims)}]"


def _remark(port: Port) -> str:
    if port.classes is None:
        return "optional" if port.optional else ""
    more = ", ..." if len(port.classes) > _MOST_CLASSES else ""
    return f"classes: {', '.join(map(str, port.classes[:_MOST_CLASSES]))}{more}"


def _findings(model: ServedModel) -> Table:
    table = _table("Question", "Answer", "Why")
    for line in model.traits.report:
        answer = f"{line.answer} (warning)" if line.warning else line.answer
        style = "bold yellow" if line.warning else "bold"
        table.add_row(_text(line.question), _text(answer, style), _text(line.reason))
    for warning in model.entry.warnings:
        table.add_row("Is every setting used?", _text("warning", "bold yellow"), _text(warning))
    return table


def _costs(timings: Iterable[Timing], traits: ModelTraits) -> Table:
    table = _table("Rows in a batch", "Size of each", "ms a batch", "Rows a second")
    for column in table.columns:
        column.justify = "right"
    for timing in sorted(timings, key=lambda timing: (timing.length, timing.rows)):
        rate = timing.rows / timing.seconds
        table.add_row(
            f"{timing.rows:,}", f"{timing.length:,}", f"{timing.seconds * 1e3:,.3f}", f"{rate:,.1f}"
        )
    if not traits.independent_rows:
        table.columns[0].header, table.columns[3].header = "Requests", "Requests a second"
    return table


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=None, pad_edge=False, header_style="bold underline")


def _text(words: str, style: str = "") -> Text:
    """A control character could move the cursor or retitle the terminal, so it is spelt out."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in words), style)
