"""Whisper as a runner: log-mel features in, tokens out."""

from workers.ipc.load_spec import LoadSpec
from workers.ipc.traits import ModelTraits, Timing
from workers.runner import Device, Runner


def load(
    load_spec: LoadSpec, traits: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    # An ingress imports this package for its vocabulary, and must not pay for ONNX Runtime.
    from workers.whisper.loading import load_whisper

    return load_whisper(load_spec, traits, device)
