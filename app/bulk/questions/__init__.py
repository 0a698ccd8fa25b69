"""Puts a file's rows to each kind of model."""

from ortserve.app.bulk.backend import Backend, Description
from ortserve.app.bulk.columns import TEXT_NAMES, Columns
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.questions.rows import RowQuestion
from ortserve.app.bulk.questions.tensors import TensorQuestion
from ortserve.app.bulk.questions.text import TextQuestion
from ortserve.app.bulk.scoring import Question
from ortserve.app.errors import UserError


def expected_names(model: Description, job: BulkJob) -> list[str]:
    """Names that the file's columns may well have."""
    texts = TEXT_NAMES if model.bulk.columns == "texts" or model.bulk.holds == "text" else ()
    parameters = model.parameters.get("properties", ())
    return [*job.keep, *job.columns, *model.inputs, *parameters, *texts]


def question_for(backend: Backend, columns: Columns, job: BulkJob) -> Question:
    model = backend.description
    if model.bulk.columns is None:
        raise UserError(f"{model.name!r} takes {model.bulk.takes}, which predict does not read")
    has_tensors = not columns.chosen and any(map(columns.find, model.inputs))
    form = "tensors" if has_tensors and model.bulk.or_tensors else model.bulk.columns
    if form == "rows" and model.bulk.or_tensors and not _has_rows(model, columns):
        form = "tensors"
    if job.parameters is not None and not (form == "rows" and model.takes_parameters):
        raise UserError("--parameters applies only to text or files, for a task that has some")
    if form == "texts":
        return TextQuestion(backend, columns, job)
    if job.prompt_name is not None:
        raise UserError("--prompt-name applies only to a column of text, for an embeddings model")
    if form == "rows":
        return RowQuestion(backend, columns, job)
    return TensorQuestion(backend, columns, job)


def _has_rows(model: Description, columns: Columns) -> bool:
    """A model that takes files also takes arrays of pixels or samples, from any column."""
    if model.bulk.holds not in ("image", "audio"):
        return bool(model.parameters)
    if "text" in model.parameters.get("properties", ()) and columns.find("text"):
        return True
    named = columns.chosen or list(filter(None, [columns.find(model.bulk.holds)]))
    return bool(model.parameters) and len(named) == 1 and not columns.holds_numbers(named[0])
