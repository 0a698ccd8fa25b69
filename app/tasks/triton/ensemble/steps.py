"""An ensemble's steps, and every mistake in them that can be found before it serves."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec import Struct

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.outline import outline
from ortserve.app.formats.triton_schema import CONFIG_TYPES


class EnsembleStep(Struct, frozen=True, eq=False):
    model: str
    version: str | None
    # From the model's own names to the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]


def read_steps(entry: ModelEntry) -> list[EnsembleStep]:
    assert entry.triton
    return [
        EnsembleStep(
            step["model_name"],
            None if step["model_version"] == -1 else str(step["model_version"]),
            step["input_map"],
            step["output_map"],
        )
        for step in entry.triton.get("ensemble_scheduling", {}).get("step", ())
    ]


def check_graph(entry: ModelEntry, steps: list[EnsembleStep]) -> None:
    if not steps:
        raise UserError("ensemble_scheduling has no step")
    makers: dict[str, EnsembleStep | None] = {port.name: None for port in entry.inputs}
    for step in steps:
        if not step.outputs:
            raise UserError(f"the step {step.model!r} has no output_map")
        for name in step.outputs.values():
            if name in makers:
                other = f"the step {maker.model!r}" if (maker := makers[name]) else "the request"
                raise UserError(f"{name!r} comes from both {other} and the step {step.model!r}")
            makers[name] = step
    for step in steps:
        for own, name in step.inputs.items():
            if name not in makers:
                raise UserError(
                    f"the input {own!r} of the step {step.model!r} is {name!r}, "
                    "which is no input of the ensemble, and which no step gives"
                )
    for port in entry.outputs:
        if not makers.get(port.name):
            raise UserError(f"no step gives the output {port.name!r}")
    needs = {name: maker.inputs.values() for name, maker in makers.items() if maker}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = [
            f"{name!r} (from {getattr(makers[name], 'model', '')!r})" for name in error.args[1]
        ]
        raise UserError(f"the steps form a cycle: {' -> '.join(circle)}") from None


def check_models(entry: ModelEntry, models: dict[EnsembleStep, ModelEntry]) -> None:
    """The steps' names and datatypes, against those of their models."""
    datatypes = {
        p.name: (CONFIG_TYPES[p.datatype], entry.name) for p in (*entry.inputs, *entry.outputs)
    }
    for step, model in models.items():
        for side, mapped in (("input", step.inputs), ("output", step.outputs)):
            known = {name: (kind, needed) for name, kind, needed in _tensors(model, side)}
            for own, (_, needed) in known.items():
                if needed and own not in mapped:
                    raise UserError(f"the step {step.model!r} does not feed its input {own!r}")
            for own, name in mapped.items():
                if known and own not in known:
                    raise UserError(
                        f"{step.model!r} has no {side} {own!r}, only {', '.join(known)}"
                    )
                if kind := known.get(own, ("", False))[0]:
                    first, where = datatypes.setdefault(name, (kind, step.model))
                    if first != kind:
                        raise UserError(
                            f"{name!r} is {first} in {where!r}, and {kind} in {step.model!r}"
                        )


def _tensors(model: ModelEntry, side: str) -> Iterator[tuple[str, str, bool]]:
    """Each one's name, its datatype where that is written down, and whether it must be fed."""
    fed = side == "input"
    if model.load_spec is None:
        for port in model.inputs if fed else model.outputs:
            yield port.name, CONFIG_TYPES[port.datatype], fed and not port.optional
    elif model.triton and model.triton[side]:
        for tensor in model.triton[side]:
            kind = "" if tensor["data_type"] == "TYPE_INVALID" else tensor["data_type"]
            yield tensor["name"], kind, fed and not tensor["optional"]
    else:
        graph = outline(Path(model.load_spec.path))
        added = [reduction.name for reduction in model.load_spec.reductions]
        for name in graph.inputs if fed else (*graph.outputs, *added):
            yield name, "", fed
