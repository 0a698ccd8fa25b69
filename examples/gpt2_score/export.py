"""Exports GPT-2 with its loss inside the graph, to FOLDER (by default, beside this file).

Needs PyTorch, in any environment: pip install torch transformers onnx onnxscript
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

SOURCE = "distilbert/distilgpt2"


class Loss(torch.nn.Module):
    """The logits are 200 kB a token. Reduced here, 4 bytes a text leave the device."""

    def __init__(self) -> None:
        super().__init__()
        self.gpt2 = AutoModelForCausalLM.from_pretrained(SOURCE, attn_implementation="eager")

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        logits = self.gpt2(input_ids, attention_mask=attention_mask, use_cache=False).logits
        following = input_ids[:, 1:, None]
        surprise = -logits[:, :-1].log_softmax(-1).gather(2, following)[..., 0]
        counted = (attention_mask[:, 1:] * attention_mask[:, :-1]).to(surprise.dtype)
        return (surprise * counted).sum(1) / counted.sum(1).clamp(min=1)


def export(folder: Path) -> None:
    ids = torch.randint(1000, (2, 9))
    axes = {0: "batch", 1: "length"}
    torch.onnx.export(
        Loss().eval(),
        (ids, torch.ones_like(ids)),
        folder / "gpt2.onnx",
        input_names=["input_ids", "attention_mask"],
        output_names=["loss"],
        dynamic_shapes=(axes, axes),
    )
    shutil.copyfile(hf_hub_download(SOURCE, "tokenizer.json"), folder / "tokenizer.json")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
