"""Finds Whisper's two graphs in a folder."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.files import existing
from ortserve.app.formats.folder import DECODER, ENCODER, decoder_beside, graph_entry
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.formats.outline import check_complete
from ortserve.app.formats.saved import Unfit
from ortserve.app.tasks.transcription.settings import Defaults, read_settings
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.speech_model import SpeechModel
from ortserve.workers.ipc.traits import Finding

# Whisper has its own runner, and is neither studied nor extended.
_NOT_FOR_WHISPER = {
    "sample",
    "samples",
    "independent_rows",
    "harmless_padding",
    "labels",
    "reductions",
    "shapes",
}


def read_whisper(name: str, folder: Path, manifest: Manifest, precision: Precision) -> ModelEntry:
    if idle := manifest.model_fields_set & _NOT_FOR_WHISPER:
        raise UserError(f"{folder / FILENAME}: {min(idle)} does not apply to transcription")
    if manifest.file:
        encoder = existing(folder, manifest.file, f"{folder / FILENAME}: file")
    else:
        flat = folder / f"{ENCODER}.onnx"
        encoder = flat if flat.exists() else folder / "onnx" / flat.name
    if not (encoder.is_file() and (decoder := decoder_beside(encoder))):
        raise UserError(
            f"{folder}: transcription needs Whisper's {ENCODER}.onnx and {DECODER}.onnx, "
            "side by side in the folder or in its onnx/"
        )
    check_complete(decoder)
    entry = graph_entry(name, encoder, folder, manifest, precision)
    assert entry.load_spec
    try:
        model, defaults = read_settings(folder)
    except Unfit as reason:
        raise UserError(f"{folder}: {reason}") from None
    companions = {"decoder": str(decoder)}
    load_spec = replace(
        entry.load_spec, runner="transcription", companions=companions, speech_model=model
    )
    options, report = {"defaults": msgspec.to_builtins(defaults)}, _report(model, defaults)
    return replace(entry, load_spec=load_spec, task_options=options, task_report=report)


def _report(model: SpeechModel, defaults: Defaults) -> tuple[Finding, ...]:
    count, source = len(model.languages), "generation_config.json says so"
    usual = f"{defaults.language or 'detected'} unless given"
    known = f"{count}, {usual}" if count else "English only"
    task = "translates into English" if defaults.translate else "transcribes"
    return (
        Finding("Which languages does it know?", known, source),
        Finding("What does it do unless told?", task, source),
    )
