"""python benchmarks/exports/make.py FOLDER: exports the models into it, and strips them to here.

It needs a network, torch 2.13, transformers 4.57, optimum-onnx 0.1 and onnxscript. An export that
FOLDER already holds is used as it is. The tokenizer is that of
sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), which e5 shares. Whisper's graphs, settings
and tokenizer are Xenova/whisper-tiny's (Apache-2.0), an export of OpenAI's model.
"""

import json
import lzma
import subprocess
import sys
from pathlib import Path

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

HERE = Path(__file__).parent
ENCODER = "--library-name", "transformers", "--task", "feature-extraction"
FROM_THE_HUB = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", *ENCODER),
    "e5": ("intfloat/e5-small-v2", *ENCODER),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",),
    "resnet": ("microsoft/resnet-50",),
    "gpt2": ("distilbert/distilgpt2", "--task", "text-generation"),
}
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 512, "initializer_range": 0.1}
KEPT_NUMBERS = 32
WHISPER = "Xenova/whisper-tiny"


def with_optimum(folder, source, *flags):
    command = Path(sys.executable).with_name("optimum-cli")
    subprocess.run([command, "export", "onnx", "--model", source, *flags, folder], check=True)


def small_with_optimum(folder, model, *flags):
    model.save_pretrained(saved := folder.with_suffix(".torch"))
    if model.config.model_type == "dinov2":
        transformers.BitImageProcessor().save_pretrained(saved)
    with_optimum(folder, saved, *flags)


def small_with_dynamo(folder, model):
    ids = torch.full((2, 9), 7)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    folder.mkdir()
    torch.onnx.export(
        model.eval(),
        kwargs=inputs,
        f=folder / "model.onnx",
        dynamo=True,
        output_names=["last_hidden_state", "pooler_output"],
        dynamic_shapes={name: {0: "batch", 1: "length"} for name in inputs},
    )


def exporters():
    text, t = SMALL | {"vocab_size": 2000, "max_position_embeddings": 514}, transformers
    vit = t.ViTForImageClassification(t.ViTConfig(image_size=32, patch_size=8, **SMALL))
    dinov2 = t.Dinov2Model(t.Dinov2Config(patch_size=14, **SMALL))
    return {
        **{name: (with_optimum, *arguments) for name, arguments in FROM_THE_HUB.items()},
        "vit": (small_with_optimum, vit, "--task", "image-classification"),
        "dinov2": (small_with_optimum, dinov2, "--task", "feature-extraction"),
        "mpnet": (small_with_optimum, t.MPNetModel(t.MPNetConfig(**text)), *ENCODER),
        "roberta": (small_with_dynamo, t.RobertaModel(t.RobertaConfig(**text))),
    }


def strip(source, target):
    model = onnx.load(source)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        # The dynamo exporter notes its stack traces there.
        part.ClearField("metadata_props")
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype == "float32" and values.size > KEPT_NUMBERS:
            tensor.doc_string = json.dumps([float(values.mean()), float(values.std())])
            tensor.ClearField("raw_data")
    target.write_bytes(lzma.compress(model.SerializeToString()))


def strip_whisper():
    for graph in ("encoder_model", "decoder_model_merged"):
        strip(hf_hub_download(WHISPER, f"onnx/{graph}.onnx"), HERE / f"whisper-{graph}.onnx.xz")
    names = "config", "generation_config", "preprocessor_config", "tokenizer"
    paths = [Path(hf_hub_download(WHISPER, f"{name}.json")) for name in names]
    files = {path.name: json.loads(path.read_bytes()) for path in paths}
    (HERE / "whisper-files.json.xz").write_bytes(lzma.compress(json.dumps(files).encode()))


if __name__ == "__main__":
    strip_whisper()
    root = Path(sys.argv[1])
    for name, (export, *arguments) in exporters().items():
        if not (root / name).exists():
            export(root / name, *arguments)
        strip(root / name / "model.onnx", HERE / f"{name}.onnx.xz")
    tokenizer = json.dumps(json.loads((root / "minilm/tokenizer.json").read_text()))
    (HERE / "bert-tokenizer.json.xz").write_bytes(lzma.compress(tokenizer.encode()))
