"""Whisper: a recording in, its words out."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortserve.app.audio.listening import Listener, Order
from ortserve.app.audio.task import TranscriptionTask
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.task_api.task import Bulk, FolderTask
from ortserve.app.tasks.transcription.hearing import Hearing
from ortserve.app.tasks.transcription.reading import read_whisper
from ortserve.app.tasks.transcription.settings import Defaults
from ortserve.app.tasks.transcription.whisper import Whisper
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.ipc.load_spec import Precision


class Transcriber(TranscriptionTask, FolderTask):
    optional = False
    # A table may well have a column `language` or `prompt`, as its tensors do.
    bulk = Bulk("rows", or_tensors=False, holds="audio")
    ingress_files = ("tokenizer.json",)

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        return [replace(read_whisper(name, folder, manifest, precision), task=cls.name)]

    def __init__(self, served: ServedModel) -> None:
        entry = served.entry
        assert entry.load_spec and entry.load_spec.speech_model
        defaults = msgspec.convert(entry.task_options["defaults"], Defaults)
        self.whisper = Whisper(entry.load_spec.speech_model, defaults, open_tokenizer(entry))

    def listener(self, call: Call, model: Model, order: Order) -> Listener:
        return Hearing(call, model, self.whisper, order)
