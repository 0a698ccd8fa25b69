"""Exports tiny transformers with random weights, as PyTorch's two exporters write them.

The tests have no PyTorch, so the results are kept beside this file. To make them again, run it
once under each version of transformers that their names end with:

    pip install torch onnxscript transformers==4.48.3
    python tests/workers/study/exports/make.py

PyTorch cannot export every combination, and those are left out.
"""

import itertools
import lzma
import tempfile
from pathlib import Path

import onnx
import torch
import transformers as hf

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 12, "vocab_size": 50, "max_position_embeddings": 66}
GPT2 = {"vocab_size": 50, "n_positions": 66, "n_embd": 8, "n_layer": 2, "n_head": 2}
GPT2 |= {"use_cache": False, "bos_token_id": 1, "eos_token_id": 1}
T5 = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
DISTILBERT = {"vocab_size": 50, "dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12}
MODELS = {
    "bert": (hf.BertModel, TEXT),
    "distilbert": (
        hf.DistilBertForSequenceClassification,
        DISTILBERT | {"max_position_embeddings": 66},
    ),
    "roberta": (hf.RobertaModel, TEXT),
    "mpnet": (hf.MPNetModel, TEXT),
    "t5": (hf.T5EncoderModel, T5),
    "gpt2": (hf.GPT2LMHeadModel, GPT2),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    ),
    "vit": (
        hf.ViTForImageClassification,
        SIZES | {"intermediate_size": 12, "image_size": 48, "patch_size": 16},
    ),
}


class Text(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).to_tuple()


class Image(Text):
    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values).to_tuple()


def export(model, path, dynamo):
    if model.main_input_name == "pixel_values":
        module, inputs = Image(model), {"pixel_values": torch.randn(2, 3, 48, 48)}
        # The old exporter is given the four free dimensions that optimum declares.
        axes = dict(enumerate(["batch", "num_channels", "height", "width"][: 1 if dynamo else 4]))
    else:
        mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3, [1] * 7])
        module = Text(model)
        inputs = {"input_ids": torch.randint(3, 50, (3, 7)), "attention_mask": mask}
        axes = {0: "batch", 1: "sequence"}
    free = {"dynamic_shapes" if dynamo else "dynamic_axes": dict.fromkeys(inputs, axes)}
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamo=dynamo,
        opset_version=18 if dynamo else 14,
        **free,
    )


def compress(path):
    model = onnx.load(path)
    for node in model.graph.node:
        # They hold stack traces.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    model.graph.ClearField("metadata_props")
    return lzma.compress(model.SerializeToString())


def main():
    version = ".".join(hf.__version__.split(".")[:2])
    for name, attention, dynamo in itertools.product(MODELS, ("eager", "sdpa"), (False, True)):
        kind, settings = MODELS[name]
        if attention == "sdpa" and not kind._supports_sdpa:
            continue
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings, attn_implementation=attention))
        for weights in model.parameters():
            # As initialised, attention is nearly even, and would hide a wrong mask.
            torch.nn.init.normal_(weights, std=0.5)
        stem = f"{name}-{attention}-{'dynamo' if dynamo else 'script'}-{version}"
        with tempfile.TemporaryDirectory() as folder:
            try:
                export(model, path := f"{folder}/model.onnx", dynamo)
            except Exception as error:
                print(f"{stem} cannot be exported: {str(error)[:200]}")
            else:
                (Path(__file__).parent / f"{stem}.onnx.xz").write_bytes(compress(path))


if __name__ == "__main__":
    main()
