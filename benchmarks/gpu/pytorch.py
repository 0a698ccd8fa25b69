"""PyTorch's compute alone, as rows a second: pytorch.py DEVICE PRECISION LENGTH ROWS...

A length of 0 is ResNet-50, eager and channels-last; any other is MiniLM with its mean pooling. It
needs nothing but torch, so any interpreter can run it.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional


class Bottleneck(nn.Module):
    """With its batch norms folded in, as an export has them."""

    def __init__(self, before, inner, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(before, inner, 1), nn.ReLU(True)),
            *(nn.Conv2d(inner, inner, 3, stride, 1), nn.ReLU(True)),
            nn.Conv2d(inner, 4 * inner, 1),
        )
        self.skip = (
            nn.Identity() if before == 4 * inner else nn.Conv2d(before, 4 * inner, 1, stride)
        )

    def forward(self, x):
        return (self.branch(x) + self.skip(x)).relu_()


def resnet50():
    layers, channels = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


class MiniLm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30522, 384), nn.Embedding(512, 384)
        layer = nn.TransformerEncoderLayer(384, 12, 1536, 0, functional.gelu, batch_first=True)
        self.norm, self.layers = nn.LayerNorm(384), nn.TransformerEncoder(layer, 6)

    def forward(self, ids):
        return self.layers(self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])).mean(1)


@torch.inference_mode()
def rate(model, batch):
    for seconds in (0.1, 0.5):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            result = model(batch)
            count += 1
        result.sum().item()
    return count * len(batch) / (time.perf_counter() - started)


if __name__ == "__main__":
    device, precision, length, *sizes = *sys.argv[1:3], *map(int, sys.argv[3:])
    # As ONNX Runtime does by default.
    torch.backends.cuda.matmul.allow_tf32 = True
    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = (MiniLm() if length else resnet50()).to(device, dtype).eval()
    rates = []
    for rows in sizes:
        if length:
            batch = torch.randint(30522, (rows, length), device=device)
        else:
            batch = torch.rand(rows, 3, 224, 224, device=device, dtype=dtype)
            batch = batch.to(memory_format=torch.channels_last)
        rates.append(rate(model, batch))
    print(max(rates))
