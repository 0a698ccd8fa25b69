"""Handlers for what callers hold instead of tensors: text, speech and their own pipelines."""

from app.models.entry import ServedModel
from app.models.identity import check_unchanged


def prepare(served: ServedModel) -> object | None:
    """What a model's handler needs, made once in each ingress. It blocks, and raises UserError."""
    handler = _prepare(served)
    check_unchanged(served.entry.name, served.entry.files.ingress)
    return handler


def _prepare(served: ServedModel) -> object | None:
    match served.entry.task:
        case "embeddings":
            from app.tasks.embeddings import Embedder

            return Embedder(served)
        case "rerank":
            from app.tasks.rerank import Reranker

            return Reranker(served)
        case "transcription":
            from app.tasks import transcription

            return transcription.prepare(served)
        case "pipeline":
            from app.tasks.pipeline import Pipeline

            return Pipeline(served)
        case "tensors":
            return None
