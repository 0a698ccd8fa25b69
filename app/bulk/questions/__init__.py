"""Puts a file's rows to each kind of model."""

from app.bulk.backend import Backend, Description
from app.bulk.columns import TEXT_NAMES, Columns
from app.bulk.job import Job
from app.bulk.questions.pipeline import PipelineQuestion
from app.bulk.questions.tensors import TensorQuestion
from app.bulk.questions.text import TextQuestion
from app.bulk.scoring import Question
from app.errors import UserError


def expected_names(model: Description, job: Job) -> list[str]:
    """Names that the file's columns may well have."""
    texts = TEXT_NAMES if model.task == "embeddings" else ()
    parameters = model.parameters.get("properties", ())
    return [*job.keep, *job.columns, *model.inputs, *parameters, *texts]


def question_for(backend: Backend, columns: Columns, job: Job) -> Question:
    model = backend.description
    if model.task == "transcription":
        raise UserError(f"{model.name!r} takes recordings, which predict does not read")
    tokenised = not columns.chosen and any(map(columns.find, model.inputs))
    if model.task == "embeddings" and not tokenised:
        return TextQuestion(backend, columns, job)
    if job.prompt_name is not None:
        raise UserError("--prompt-name applies only to a column of text, for an embeddings model")
    if model.task == "pipeline":
        return PipelineQuestion(backend, columns, job)
    return TensorQuestion(backend, columns, job)
