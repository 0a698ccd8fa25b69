"""Chooses the kind of original for a task."""

from ortserve.app.errors import UserError
from ortserve.app.export.image_text import ImageTextOriginal
from ortserve.app.export.images import ImageOriginal, TimmOriginal
from ortserve.app.export.language_models import LanguageOriginal
from ortserve.app.export.originals import Original, summary
from ortserve.app.export.source import Source
from ortserve.app.export.speech import CtcOriginal, WhisperOriginal
from ortserve.app.export.texts import EmbeddingOriginal, TextOriginal
from ortserve.app.images.timm import SECTION


def load_original(source: Source, task: str) -> Original:
    try:
        if task == "embeddings":
            return EmbeddingOriginal(source)
        if task == "generation":
            return LanguageOriginal(source)
        if task.endswith("transcription"):
            return (CtcOriginal if task == CtcOriginal.task else WhisperOriginal)(source)
        if task == "image-text-embeddings":
            return ImageTextOriginal(source, task)
        if task in ("image-classification", "image-embeddings", "object-detection"):
            return (TimmOriginal if source.config.get(SECTION) else ImageOriginal)(source, task)
        return TextOriginal(source, task)
    except UserError:
        raise
    except Exception as error:  # transformers' errors have no common base.
        if "trust_remote_code" in str(error):
            raise UserError(f"{source.name} needs its own code, which is never run") from None
        raise UserError(f"{source.name} cannot be loaded: {summary(error)}") from None
