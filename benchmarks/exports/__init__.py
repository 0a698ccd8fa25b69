"""Ordinary exports with their weights taken out, which fill up with random ones offline.

Each is the graph that the exporter wrote, node for node. make.py says where each comes from.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
# The files that tell the server a model's task and its images' size.
_BERT_TOKENIZER = {"tokenizer.json": HERE / "bert-tokenizer.json.xz"}
_EMBEDDINGS = {
    "model.yaml": "task: embeddings\npooling: mean\nnormalize: true\n",
    **_BERT_TOKENIZER,
}
_COMPANIONS = {
    "minilm": _EMBEDDINGS,
    "e5": _EMBEDDINGS,
    "resnet": {"preprocessor_config.json": json.dumps({"size": {"shortest_edge": 224}})},
    "dinov2": {"preprocessor_config.json": json.dumps({"size": {"shortest_edge": 224}})},
    "vit": {"preprocessor_config.json": json.dumps({"size": {"height": 32, "width": 32}})},
}


def write_export(name, root):
    """Writes the folder `root/name`, and returns its model's path."""
    folder = Path(root, name)
    _fill(name, folder / "model.onnx")
    write_companions(name, folder)
    return folder / "model.onnx"


def write_whisper(root):
    """Writes the folder `root/whisper`, and returns it. It writes nonsense, to its last token."""
    folder = Path(root, "whisper")
    for graph in ("encoder_model", "decoder_model_merged"):
        _fill(f"whisper-{graph}", folder / f"onnx/{graph}.onnx")
    files = json.loads(lzma.decompress((HERE / "whisper-files.json.xz").read_bytes()))
    # Or nonsense would be decoded again at five higher temperatures.
    files["generation_config.json"]["temperature"] = [0]
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _fill(name, path):
    model = onnx.load_model_from_string(lzma.decompress((HERE / f"{name}.onnx.xz").read_bytes()))
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            mean, deviation = json.loads(tensor.doc_string)
            # Uniform numbers are several times quicker to draw than normal ones.
            values = rng.random(tuple(tensor.dims), np.float32)
            values *= deviation * 12**0.5
            values += mean - deviation * 3**0.5
            tensor.raw_data, tensor.doc_string = values.tobytes(), ""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def write_companions(name, folder):
    for file, content in _COMPANIONS.get(name, {}).items():
        data = (
            content.encode() if isinstance(content, str) else lzma.decompress(content.read_bytes())
        )
        (folder / file).write_bytes(data)
