"""Write the model repository that the conformance suite expects.

Every model is a few ONNX nodes, so the right answer to any request can be
worked out by hand.
"""

from ortserve.workers.ipc.tensors import DTYPES
from tests.graphs import build, constant, node, save, tensor

ELEMENT_TYPES = [datatype for datatype in DTYPES if datatype != "BF16"]
LABELS = ["apple", "banana", "cherry", "dragon fruit"]


def scale(factor, shape):
    """OUTPUT = INPUT * factor."""
    return build(
        [node("Mul", ["INPUT", "factor"], ["OUTPUT"])],
        [tensor("INPUT", "FP32", shape)],
        [tensor("OUTPUT", "FP32", shape)],
        [constant("factor", factor)],
    )


def entry(name, datatype, dims, extra=""):
    """One input or output entry of a config.pbtxt."""
    data_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
    return f'{{ name: "{name}" data_type: {data_type} dims: {dims} {extra}}}'


def config(max_batch_size, inputs, outputs, extra=""):
    separator = ",\n  "
    return (
        'platform: "onnxruntime_onnx"\n'
        f"max_batch_size: {max_batch_size}\n"
        f"input [\n  {separator.join(inputs)}\n]\n"
        f"output [\n  {separator.join(outputs)}\n]\n"
        "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        f"{extra}\n"
    )


def scale_config(max_batch_size, dims, extra=""):
    return config(
        max_batch_size, [entry("INPUT", "FP32", dims)], [entry("OUTPUT", "FP32", dims)], extra
    )


def write(root, name, versions, pbtxt=None, filename="model.onnx"):
    for version, model in versions.items():
        save(model, root / name / str(version) / filename)
    if pbtxt is not None:
        (root / name / "config.pbtxt").write_text(f'name: "{name}"\n{pbtxt}')


def write_add_sub(root):
    model = build(
        [
            node("Add", ["INPUT0", "INPUT1"], ["OUTPUT0"]),
            node("Sub", ["INPUT0", "INPUT1"], ["OUTPUT1"]),
        ],
        [tensor(f"INPUT{i}", "FP32", ["batch", 4]) for i in (0, 1)],
        [tensor(f"OUTPUT{i}", "FP32", ["batch", 4]) for i in (0, 1)],
    )
    pbtxt = config(
        8,
        [entry(f"INPUT{i}", "FP32", [4]) for i in (0, 1)],
        [entry(f"OUTPUT{i}", "FP32", [4]) for i in (0, 1)],
        "dynamic_batching { max_queue_delay_microseconds: 2000 }",
    )
    write(root, "add_sub", {1: model}, pbtxt)


def write_identities(root):
    for datatype in ELEMENT_TYPES:
        model = build(
            [node("Identity", ["INPUT"], ["OUTPUT"])],
            [tensor("INPUT", datatype, ["batch", "length"])],
            [tensor("OUTPUT", datatype, ["batch", "length"])],
        )
        pbtxt = config(8, [entry("INPUT", datatype, [-1])], [entry("OUTPUT", datatype, [-1])])
        write(root, f"identity_{datatype.lower()}", {1: model}, pbtxt)

    # Four datatypes in one request; each comes back as <name>_OUT.
    fields = {"TEXT": "BYTES", "FLAG": "BOOL", "COUNT": "INT64", "HALF": "FP16"}
    model = build(
        [node("Identity", [name], [f"{name}_OUT"]) for name in fields],
        [tensor(name, kind, ["batch", name.lower()]) for name, kind in fields.items()],
        [tensor(f"{name}_OUT", kind, ["batch", name.lower()]) for name, kind in fields.items()],
    )
    pbtxt = config(
        8,
        [entry(name, kind, [-1]) for name, kind in fields.items()],
        [entry(f"{name}_OUT", kind, [-1]) for name, kind in fields.items()],
    )
    write(root, "mixed", {1: model}, pbtxt)


def write_vocabulary(root):
    """Maps a word to its number, or to -1, so the graph has to see the real text."""
    encoder = node(
        "LabelEncoder",
        ["WORD"],
        ["NUMBER"],
        domain="ai.onnx.ml",
        keys_strings=["tea", "café", "茶"],
        values_int64s=[1, 2, 3],
        default_int64=-1,
    )
    model = build(
        [encoder],
        [tensor("WORD", "BYTES", ["batch", 1])],
        [tensor("NUMBER", "INT64", ["batch", 1])],
    )
    pbtxt = config(8, [entry("WORD", "BYTES", [1])], [entry("NUMBER", "INT64", [1])])
    write(root, "vocabulary", {1: model}, pbtxt)


def write_shapes(root):
    # MEAN changes if rows of different lengths are padded into one batch.
    model = build(
        [
            node("Add", ["INPUT", "INPUT"], ["DOUBLED"]),
            node("ReduceMean", ["INPUT"], ["MEAN"], axes=[1], keepdims=1),
        ],
        [tensor("INPUT", "FP32", ["batch", "length"])],
        [tensor("DOUBLED", "FP32", ["batch", "length"]), tensor("MEAN", "FP32", ["batch", 1])],
    )
    pbtxt = config(
        8,
        [entry("INPUT", "FP32", [-1])],
        [entry("DOUBLED", "FP32", [-1]), entry("MEAN", "FP32", [1])],
        "dynamic_batching { max_queue_delay_microseconds: 2000 }",
    )
    write(root, "dynamic_length", {1: model}, pbtxt)

    # A transpose gives wrong answers if requests are ever stacked together.
    model = build(
        [node("Transpose", ["INPUT"], ["OUTPUT"], perm=[1, 0])],
        [tensor("INPUT", "FP32", ["rows", 3])],
        [tensor("OUTPUT", "FP32", [3, "rows"])],
    )
    pbtxt = config(0, [entry("INPUT", "FP32", [-1, 3])], [entry("OUTPUT", "FP32", [3, -1])])
    write(root, "no_batch", {1: model}, pbtxt)

    # The graph takes [batch]; clients see [batch, 1].
    flatten = "reshape: { shape: [ ] } "
    pbtxt = config(
        8, [entry("INPUT", "FP32", [1], flatten)], [entry("OUTPUT", "FP32", [1], flatten)]
    )
    write(root, "reshaped", {1: scale(3, ["batch"])}, pbtxt)


def write_classifier(root):
    model = build(
        [node("Identity", ["INPUT"], ["SCORES"])],
        [tensor("INPUT", "FP32", ["batch", 4])],
        [tensor("SCORES", "FP32", ["batch", 4])],
    )
    pbtxt = config(
        8,
        [entry("INPUT", "FP32", [4])],
        [entry("SCORES", "FP32", [4], 'label_filename: "labels.txt" ')],
    )
    write(root, "classifier", {1: model}, pbtxt)
    (root / "classifier" / "labels.txt").write_text("\n".join(LABELS) + "\n")


def write_versions(root):
    """Version N multiplies its input by N."""
    for name, numbers, policy in [
        ("versioned", (1, 2, 3), "version_policy: { all { } }"),
        ("versioned_specific", (1, 2, 3), "version_policy: { specific { versions: [ 1, 2 ] } }"),
        ("versioned_latest", (2, 9, 10), ""),
    ]:
        versions = {number: scale(number, ["batch", 2]) for number in numbers}
        write(root, name, versions, scale_config(8, [2], policy))


def write_inferred(root):
    """Models whose configuration comes wholly or partly from the ONNX file."""
    write(root, "no_config", {1: scale(10, ["batch", 3])})
    write(root, "no_config_fixed", {1: scale(10, [2, 3])})
    write(root, "no_config_vector", {1: scale(10, ["batch"])})
    pbtxt = (
        "# Inputs and outputs are left to the server.\n"
        'backend: "onnxruntime"\n'
        "max_batch_size: 16\n"
        'default_model_filename: "weights.onnx"\n'
        'parameters { key: "intra_op_thread_count" value: { string_value: "1" } }\n'
        "instance_group { kind: KIND_CPU }\n"
    )
    write(root, "partial_config", {1: scale(5, ["batch", 3])}, pbtxt, "weights.onnx")


def write_gather(root):
    """Looks INDEX up in a five-entry table; ONNX Runtime raises outside -5..4."""
    model = build(
        [node("Gather", ["table", "INDEX"], ["VALUE"], axis=0)],
        [tensor("INDEX", "INT64", ["batch", 1])],
        [tensor("VALUE", "FP32", ["batch", 1])],
        [constant("table", [10, 20, 30, 40, 50])],
    )
    pbtxt = config(8, [entry("INDEX", "INT64", [1])], [entry("VALUE", "FP32", [1])])
    write(root, "gather", {1: model}, pbtxt)


def write_batch_probe(root):
    # Every row of ROWS holds the size of the batch that the graph ran on.
    model = build(
        [
            node("Shape", ["INPUT"], ["size"], start=0, end=1),
            node("Shape", ["INPUT"], ["shape"]),
            node("Expand", ["size", "shape"], ["ROWS"]),
            node("Identity", ["INPUT"], ["OUTPUT"]),
        ],
        [tensor("INPUT", "FP32", ["batch", 1])],
        [tensor("OUTPUT", "FP32", ["batch", 1]), tensor("ROWS", "INT64", ["batch", 1])],
    )
    pbtxt = config(
        4,
        [entry("INPUT", "FP32", [1])],
        [entry("OUTPUT", "FP32", [1]), entry("ROWS", "INT64", [1])],
        "dynamic_batching { max_queue_delay_microseconds: 500000 }",
    )
    write(root, "batch_probe", {1: model}, pbtxt)


def write_repository(root):
    write_add_sub(root)
    write_identities(root)
    write_vocabulary(root)
    write_shapes(root)
    write_classifier(root)
    write_versions(root)
    write_inferred(root)
    write_gather(root)
    write_batch_probe(root)
    write(root, "reloadable", {1: scale(7, ["batch", 2])}, scale_config(8, [2]))
