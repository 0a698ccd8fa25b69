"""Whisper as a runner: log-mel features in, tokens out."""

from workers.findings import Findings, Timing
from workers.recipe import Recipe
from workers.runner import Device, Runner


def load(
    recipe: Recipe, findings: Findings | None, device: Device
) -> tuple[Runner, Findings, list[Timing]]:
    # An ingress imports this package for its vocabulary, and must not pay for ONNX Runtime.
    from workers.whisper.loading import load_whisper

    return load_whisper(recipe, findings, device)
