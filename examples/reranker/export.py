"""Exports a cross-encoder for /v1/rerank, to FOLDER (by default, beside this file).

Needs PyTorch, in any environment: pip install torch transformers onnx onnxscript
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForSequenceClassification

SOURCE = "cross-encoder/ms-marco-MiniLM-L6-v2"
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def export(folder: Path) -> None:
    model = AutoModelForSequenceClassification.from_pretrained(SOURCE, attn_implementation="eager")
    ids = torch.randint(1000, (2, 9))
    torch.onnx.export(
        model.eval(),
        (ids, torch.ones_like(ids), torch.zeros_like(ids)),
        folder / "model.onnx",
        input_names=INPUTS,
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 1: "length"},) * len(INPUTS),
    )
    # These tell the server that the model reranks, and how.
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SOURCE, name), folder / name)


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
