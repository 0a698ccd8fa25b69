"""Health, metadata and model control, as the protocol's documents. It knows no transport."""

import asyncio
from importlib.metadata import version as distribution_version

import msgspec

from ortserve.app.catalogue.properties import properties
from ortserve.app.errors import Forbidden, Invalid, NotLoaded
from ortserve.app.formats.entry import Port
from ortserve.app.inference.client import Inference
from ortserve.app.protocol.schemas import Json

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
)


class Control:
    def __init__(self, inference: Inference, allow_changes: bool) -> None:
        self._inference = inference
        self._allow_changes = allow_changes

    def server_metadata(self) -> Json:
        version = distribution_version("ortserve")
        return {"name": "ortserve", "version": version, "extensions": EXTENSIONS}

    async def check_ready(self, name: str, version: str | None) -> None:
        """A model that loads on demand is ready, and a probe must not have it loaded."""
        try:
            self._inference.find(name, version)
        except NotLoaded:
            if version is not None:
                await self._inference.find_loaded(name, version)

    async def metadata(self, name: str, version: str | None) -> Json:
        model = await self._inference.find_loaded(name, version)
        models = [model] if version else self._inference.models()
        return {
            "name": model.name,
            "versions": [each.version for each in models if each.name == model.name],
            "platform": model.signature.config["platform"] or "python",
            "inputs": [_tensor_metadata(port) for port in model.signature.inputs.values()],
            "outputs": [_tensor_metadata(port) for port in model.signature.outputs.values()],
            "properties": await asyncio.to_thread(properties, model),
        }

    async def config(self, name: str, version: str | None) -> Json:
        model = await self._inference.find_loaded(name, version)
        return {"name": model.name, "max_batch_size": 0, **model.signature.config}

    async def statistics(self, name: str, version: str | None) -> msgspec.Raw:
        """Of every model, where the name is empty."""
        if name:
            await self._inference.find_loaded(name, version)
        return msgspec.Raw(await self._inference.request_control("statistics", name, version or ""))

    async def index(self, only_ready: bool) -> list[Json]:
        index = msgspec.json.decode(await self._inference.request_control("index"))
        return [entry for entry in index if not only_ready or entry.get("state") == "READY"]

    async def load(self, name: str, parameters: Json) -> Json:
        self._check_allowed()
        if any(key.startswith("file:") for key in parameters):
            raise Forbidden("a load request may not carry files; put them in the model repository")
        if not isinstance(config := parameters.get("config"), str | None):
            raise Invalid(
                "the parameter config must be a string that holds the configuration as JSON"
            )
        await self._inference.request_control("load", name, config or "")
        return {}

    async def unload(self, name: str, parameters: Json) -> Json:
        self._check_allowed()
        if not isinstance(with_steps := parameters.get("unload_dependents", False), bool):
            raise Invalid("the parameter unload_dependents must be true or false")
        await self._inference.request_control("unload", name, "with steps" if with_steps else "")
        return {}

    def _check_allowed(self) -> None:
        if not self._allow_changes:
            raise Forbidden("loading and unloading are off; start with --allow-model-control")


def _tensor_metadata(port: Port) -> Json:
    # The protocol cannot say that the rank is unknown.
    shape = (-1,) if port.shape is None else port.shape
    metadata: Json = {"name": port.name, "datatype": port.datatype, "shape": shape}
    if port.optional:
        metadata["optional"] = True
    if port.classes is not None:
        metadata["classes"] = [str(key) for key in port.classes]
    return metadata
