"""One request that a model accepts, which the page turns into a command."""

import json
from urllib.parse import quote

from ortserve.app.inference.model import Model
from ortserve.app.ingress.http.openapi.examples import constant, examples, value_for
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.schemas import Json
from ortserve.app.task_api.task import Example, Task

_FILE = "@FILE@"


def example_for(model: Model, version: str | None) -> Example:
    task: Task = model.task
    if own := task.example(model):
        return own
    where = quote(model.name, safe="") + (f"/versions/{version}" if version else "")
    if isinstance(task, TakesRows):
        body = _text({"instances": [value_for(task.row_schemas[0], _FILE)]})
        source = "row's schema" if model.entry.load_spec else "pipeline's annotations"
        note = f"The values are made up from the {source}."
        note += " Set FILE to a file that it reads." if _FILE in body else ""
        return Example(f"v1/models/{where}:predict", body, placeholder=_FILE, note=note)
    _, rows = examples(model.traits, model.signature, model.entry)
    if rows:
        return Example(f"v1/models/{where}:predict", _text(rows))
    inputs = [constant(model.traits, p) for p in model.signature.inputs.values() if not p.optional]
    note = "Python fills each tensor with one value."
    if not model.traits.example_shapes:
        note += " No request is known to suit this model, so the shapes are a guess."
    return Example(f"v2/models/{where}/infer", _text({"inputs": inputs}), repeat=True, note=note)


def _text(body: Json) -> str:
    return json.dumps(body, ensure_ascii=False)
