"""A model as its clients see it."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.app.formats import triton_ports
from ortserve.app.formats.entry import ModelEntry, Port, ServedModel, Signature
from ortserve.app.formats.labels import labels_for
from ortserve.app.formats.text_report import task_report
from ortserve.app.formats.triton_config import BACKEND, PLATFORM, Config, is_complete, is_ensemble
from ortserve.app.formats.triton_entry import PYTHON_FILE
from ortserve.app.formats.triton_schema import CONFIG_TYPES, as_json, new_config
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec, Timing


def served_model(
    load_id: int, entry: ModelEntry, traits: ModelTraits, timings: Sequence[Timing], workers: int
) -> ServedModel:
    """Raises UserError, as `describe` does."""
    return ServedModel(
        load_id=load_id,
        entry=entry,
        signature=describe(entry, traits),
        traits=replace(traits, report=(*task_report(entry, traits), *traits.report)),
        timings=tuple(timings),
        workers=workers,
    )


def describe(entry: ModelEntry, traits: ModelTraits) -> Signature:
    """Raises UserError where the model's files contradict its graph."""
    try:
        return _signature(entry, traits)
    except UserError as error:
        version = f" version {entry.version}" if entry.triton else ""
        raise UserError(f"{entry.name}{version}: {error}") from None


def _signature(entry: ModelEntry, traits: ModelTraits) -> Signature:
    hidden = (
        {r.name for r in entry.load_spec.reductions if r.internal} if entry.load_spec else set()
    )
    specs = [spec for spec in traits.outputs if spec.name not in hidden]
    whole = tuple(spec.name for spec in specs if spec.name in traits.whole_outputs)
    limit = 0
    if entry.load_spec is None:
        limit = entry.triton["max_batch_size"] if entry.triton else 0
        inputs, outputs, batched = list(entry.inputs), list(entry.outputs), limit > 0
    elif entry.triton is None:
        inputs, outputs = list(map(graph_port, traits.inputs)), list(map(graph_port, specs))
        batched = traits.independent_rows or (not whole and _share_rows(traits.inputs, specs))
    else:
        limit = triton_ports.max_batch_size(entry.triton, traits.inputs, specs)
        batched = limit > 0
        inputs = triton_ports.ports(entry.triton, "input", traits.inputs, batched)
        outputs = triton_ports.ports(entry.triton, "output", specs, batched)
    return Signature(
        inputs={port.name: port for port in inputs},
        outputs=_labelled(entry, outputs),
        batched=batched,
        whole_outputs=() if batched else whole,
        max_rows=limit or None,
        config=_config(entry, inputs, outputs, limit, traits.independent_rows),
    )


def graph_port(spec: TensorSpec) -> Port:
    """The tensor in the graph's own shape."""
    return Port(
        name=spec.name,
        datatype=spec.datatype,
        shape=triton_ports.graph_shape(spec),
        optional=spec.optional,
        classes=spec.classes,
    )


def _share_rows(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    """Whether the graph gives every tensor the same named first dimension.

    That is only a hint that instances are to be stacked: the study must not have contradicted it.
    """
    specs = [*(spec for spec in inputs if not spec.optional), *outputs]
    firsts = {spec.shape[0] if spec.shape else None for spec in specs}
    return bool(inputs) and len(firsts) == 1 and isinstance(firsts.pop(), str)


def _labelled(entry: ModelEntry, outputs: list[Port]) -> dict[str, Port]:
    ports = {port.name: port for port in outputs}
    for name, file in entry.labels.items():
        if name not in ports:
            known = ", ".join(ports) or "none"
            raise UserError(f"model.yaml: labels names {name!r}, but the outputs are {known}")
        labels = labels_for(ports[name], file, exact=entry.triton is None)
        ports[name] = replace(ports[name], labels=labels)
    return ports


def _config(
    entry: ModelEntry, inputs: list[Port], outputs: list[Port], limit: int, merges: bool
) -> Config:
    """Triton's form of the configuration.

    Outside a repository max_batch_size is 0, which tells clients that shapes are literal and that
    no limit on rows applies.
    """
    blank = new_config()
    blank.dynamic_batching.SetInParent()
    templates = {"input": as_json(blank.input.add()), "output": as_json(blank.output.add())}
    config = copy.deepcopy(entry.triton) if entry.triton else as_json(new_config())
    if limit and merges and not is_complete(config):
        config.setdefault("dynamic_batching", as_json(blank.dynamic_batching))
    for side, ports in (("input", inputs), ("output", outputs)):
        written = {tensor["name"]: tensor for tensor in config[side]}
        config[side] = [
            written.get(port.name, templates[side]) | _tensor(port, side, limit > 0)
            for port in ports
        ]
    config["version_policy"] = config.get("version_policy") or {"latest": {"num_versions": 1}}
    if entry.load_spec:
        config |= {"platform": PLATFORM, "backend": BACKEND}
        filename = "model.onnx" if entry.triton else Path(entry.load_spec.path).name
        config["default_model_filename"] = config["default_model_filename"] or filename
    elif not is_ensemble(config):
        config["backend"] = "python"
        if entry.triton:
            config["default_model_filename"] = config["default_model_filename"] or PYTHON_FILE
    return config | {"name": entry.name, "max_batch_size": limit}


def _tensor(port: Port, side: str, batched: bool) -> dict[str, Any]:
    first = int(batched)
    tensor: dict[str, Any] = {
        "name": port.name,
        "data_type": CONFIG_TYPES.get(port.datatype, "TYPE_INVALID"),
        "dims": [-1] if port.shape is None else list(port.shape[first:]),
    }
    if port.graph_shape is not None:
        tensor["reshape"] = {"shape": list(port.graph_shape[first:])}
    if side == "input":
        tensor["optional"] = port.optional
    return tensor
