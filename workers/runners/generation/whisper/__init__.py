"""Whisper as a runner: log-mel features in, tokens out."""

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import ModelTraits, Timing
from ortserve.workers.runner import Device, Runner


def load(
    load_spec: LoadSpec, traits: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    # An ingress imports this package for its vocabulary, and must not pay for ONNX Runtime.
    from ortserve.workers.runners.generation.whisper.loading import load_whisper

    return load_whisper(load_spec, traits, device)
