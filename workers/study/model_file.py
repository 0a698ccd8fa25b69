"""Reads a model's file, and writes the rewritten copy that is served in its place."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.pixels import prepend_pixels
from ortserve.workers.reductions import append_reductions, standard_opset
from ortserve.workers.study.signature import Classes

# Part of the cache's key: raise it whenever a rewrite changes.
_REVISION = 2


def read_model(path: str) -> onnx.ModelProto:
    """The model without its external weights, which must all be there."""
    file = Path(path)
    try:
        model = onnx.load_model_from_string(file.read_bytes())
    except OSError as error:
        raise LoadError(f"{file.name} cannot be read: {error.strerror}") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        with file.open("rb") as content:
            pointer = content.read(20).startswith(b"version https://git")
        cause = "a Git LFS pointer; run `git lfs pull`" if pointer else "corrupt or cut short"
        raise LoadError(f"{file.name} is not an ONNX model: it is {cause}")
    for tensor in filter(uses_external_data, _tensors(model)):
        _check_weights(ExternalDataInfo(tensor), file)
    return model


def served_path(load_spec: LoadSpec, has_maps: bool) -> str:
    """The file to open: the user's own, or a copy with the load spec's additions and no maps."""
    if not (load_spec.reductions or load_spec.pixels or has_maps):
        return load_spec.path

    def build(target: Path) -> None:
        model = read_model(load_spec.path)
        standard_opset(model)
        _unzip_maps(model.graph)
        if load_spec.pixels:
            prepend_pixels(model.graph, load_spec.pixels)
        model = append_reductions(model, load_spec.reductions)
        external = list(filter(uses_external_data, _tensors(model)))
        for tensor in external:
            embed_weights(tensor, Path(load_spec.path).parent)
        onnx.save(model, target, save_as_external_data=bool(external), location="weights")

    try:
        key = _REVISION, load_spec.reductions, *filter(None, [load_spec.pixels])
        return str(cached(load_spec.path, "served", *key, build=build))
    except OSError as error:
        raise LoadError(f"its rewritten copy cannot be made: {error}") from error


def map_classes(graph: onnx.GraphProto) -> Classes:
    """The keys of each output that is a sequence of maps, in column order."""
    return {
        output.name: (*labels.ints, *(label.decode() for label in labels.strings))
        for output, chain in _zipped_outputs(graph)
        for labels in chain[-1].attribute
        if labels.ints or labels.strings
    }


def embed_weights(tensor: onnx.TensorProto, folder: Path) -> None:
    # onnx's own loader refuses links, of which the Hugging Face cache is made.
    where = ExternalDataInfo(tensor)
    with (folder / where.location).open("rb") as file:
        file.seek(where.offset or 0)
        tensor.raw_data = file.read(where.length or -1)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def embed_all_weights(model: onnx.ModelProto, folder: Path, most_bytes: float = math.inf) -> bool:
    """Makes the model stand alone, unless its external weights are larger than that."""
    external = list(filter(uses_external_data, _tensors(model)))
    files = {folder / ExternalDataInfo(tensor).location for tensor in external}
    if sum(file.stat().st_size for file in files) > most_bytes:
        return False
    for tensor in external:
        embed_weights(tensor, folder)
    return True


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs_within(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and every branch and loop body at any depth."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_within(subgraph)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = (node for function in model.functions for node in function.node)
    yield from (a.t for node in nodes for a in node.attribute if a.HasField("t"))
    for graph in graphs_within(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def _check_weights(where: ExternalDataInfo, model_file: Path) -> None:
    name = Path(where.location)
    if name.is_absolute() or ".." in name.parts:
        raise LoadError(f"its weights file {where.location!r} lies outside the model's folder")
    file = model_file.parent / name
    if not file.is_file():
        raise LoadError(f"its weights file {where.location!r} is missing beside {model_file.name}")
    if file.stat().st_size < (where.offset or 0) + (where.length or 0):
        raise LoadError(f"its weights file {where.location!r} is cut short")


def _zipped_outputs(
    graph: onnx.GraphProto,
) -> Iterator[tuple[onnx.ValueInfoProto, list[onnx.NodeProto]]]:
    """Each output that a ZipMap makes, with the nodes from it back to that ZipMap."""
    makers = {node.output[0]: node for node in graph.node if node.op_type in ("ZipMap", "Identity")}
    for output in graph.output:
        chain: list[onnx.NodeProto] = []
        name = output.name
        while name in makers and len(chain) < len(makers):
            chain.append(makers[name])
            name = chain[-1].input[0]
            if chain[-1].op_type == "ZipMap":
                yield output, chain
                break


def _unzip_maps(graph: onnx.GraphProto) -> None:
    """Let each ZipMap's [rows, classes] tensor through, in place of a Python dict for each row."""
    classes = map_classes(graph)
    zipped = list(_zipped_outputs(graph))
    for output, chain in zipped:
        shape = [None, len(classes[output.name])]
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
        chain[-1].op_type, chain[-1].domain = "Identity", ""
        chain[-1].ClearField("attribute")
    retyped = {node.output[0] for _, chain in zipped for node in chain}
    for value in [value for value in graph.value_info if value.name in retyped]:
        graph.value_info.remove(value)
