"""`ortserve inspect` and `ortserve openapi`: load models as the server would, and describe them."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ortserve.app.cli.options import Device, Models, OneModel, PrecisionOption
from ortserve.app.settings import Settings
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.logs import LogStyle, configure_logging

if TYPE_CHECKING:
    from ortserve.app.inference.model import Model


def inspect(model: OneModel, device: Device = "auto", precision: PrecisionOption = "fp32") -> None:
    """Print a model's signature, findings, node placement and costs."""
    from ortserve.app.cli.report import show

    for each in _load([model], device, precision):
        show(each.served)


def openapi(models: Models, device: Device = "auto") -> None:
    """Print the OpenAPI document of these models, without serving them."""
    from ortserve.app.ingress.http.openapi import document

    public = [each for each in _load(models, device, "fp32") if not each.entry.owner]
    print(json.dumps(document(public, secured=False), indent=2))


def _load(models: Sequence[str], device: str, precision: Precision) -> "list[Model]":
    import uvloop

    from ortserve.app.supervision.local import local_inference

    settings = Settings(device=device, workers=1, precision=precision, logs=LogStyle("error"))
    configure_logging(settings.logs, "scheduler")

    async def load() -> "list[Model]":
        async with local_inference(models, settings) as inference:
            return inference.models(owned=True)

    return uvloop.run(load())
