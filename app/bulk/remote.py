"""A model on a running server. Tensors travel in binary, over the Open Inference Protocol."""

import asyncio
import base64
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
import numpy as np

from ortserve.app.bulk.backend import Description
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.outputs.json_lines import to_json
from ortserve.app.bulk.report import say
from ortserve.app.bulk.retries import PATIENCE, Retrying
from ortserve.app.bulk.stored import AsTensors
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Port
from ortserve.workers.ipc.tensors import (
    DATATYPES,
    DTYPES,
    Array,
    Tensors,
    pack_strings,
    unpack_strings,
)

T = TypeVar("T")

_HEADER_LENGTH = "Inference-Header-Content-Length"
_TEXTS_PER_REQUEST = 1024
_BYTES_PER_REQUEST = 8 << 20


class _Metadata(msgspec.Struct):
    inputs: list[Port]
    outputs: list[Port]
    versions: list[str] = []
    # What ortserve adds. Other servers are known by their tensors and configuration alone.
    properties: dict[str, str] = {}


@contextlib.asynccontextmanager
async def remote_backend(job: BulkJob) -> AsyncIterator["Remote"]:
    url = str(job.url)
    # A long deadline lets the server's interactive callers go first.
    headers = {"X-Deadline-Ms": str(int(PATIENCE * 1000)), "Accept-Encoding": "identity"}
    if job.api_key:
        if not (job.api_key.isascii() and job.api_key.isprintable()):
            raise UserError("--api-key must be printable ASCII")
        headers["Authorization"] = f"Bearer {job.api_key.strip()}"
    try:
        client = httpx.AsyncClient(
            base_url=url if "://" in url else f"http://{url}",
            headers=headers,
            timeout=httpx.Timeout(PATIENCE, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=job.concurrency),
        )
    except httpx.InvalidURL as error:
        raise UserError(f"--url is not an address: {error}") from None
    async with client:
        remote = Remote(Retrying(client, job.concurrency), job.model)
        if version := (await remote.describe(job.concurrency)).get("version"):
            # The server shares its traffic among versions, and one output must come from one.
            client.headers["X-Model-Version"] = version
        yield remote


class Remote:
    description: Description

    def __init__(self, server: Retrying, name: str) -> None:
        self._server, self._name = server, name
        self._path = f"/v2/models/{quote(name, safe='')}"

    async def describe(self, concurrency: int) -> dict[str, str]:
        """Sets the description, and returns the model's properties."""
        metadata = await self._metadata()
        response = await self._server.send("GET", f"{self._path}/config")
        with _understanding():
            config, known = response.json(), metadata.properties
            limit = int(config.get("max_batch_size", 0))
            stacks = json.loads(known.get("independent_rows", "null"))
            self.description = Description(
                name=self._name,
                task=known.get("task", "tensors"),
                digest=_digest(metadata),
                files=known.get("files"),
                revision=int(known.get("revision", 0)),
                as_tensors=msgspec.json.decode(known.get("as_tensors", "null"), type=AsTensors),
                inputs={port.name: port for port in metadata.inputs},
                outputs={port.name: port for port in metadata.outputs},
                stacks=limit > 0 and "dynamic_batching" in config if stacks is None else stacks,
                shared_inputs=tuple(json.loads(known.get("shared_inputs", "[]"))),
                whole_outputs=_whole_outputs(metadata, batches=limit > 0 or bool(stacks)),
                prompts=tuple(json.loads(known.get("prompts", "[]"))),
                parameters=json.loads(known.get("parameters", "{}")),
                max_rows=limit or Description.max_rows,
                max_bytes=_BYTES_PER_REQUEST,
                windows=concurrency,
                least_rows=concurrency,
            )
        if not self.description.stacks and self.description.bulk.columns == "tensors":
            say("One row a request: the server does not say that this model's rows are independent")
        return known

    async def tensors(self, feeds: Sequence[Tensors], wanted: tuple[str, ...]) -> list[Tensors]:
        return await self._all(self._infer(feed, wanted) for feed in feeds)

    async def embed(self, texts: list[str], prompt_name: str | None) -> Array:
        starts = range(0, len(texts), _TEXTS_PER_REQUEST)
        parts = await self._all(
            self._embed(texts[n : n + _TEXTS_PER_REQUEST], prompt_name) for n in starts
        )
        return np.concatenate(parts)

    async def rows(self, rows: list[dict[str, Any]], parameters: dict[str, Any]) -> list[Any]:
        path = f"/v1/models/{quote(self._name, safe='')}:predict"
        body = {"instances": rows} | ({"parameters": parameters} if parameters else {})
        [response] = await self._all([self._post_json(path, body)])
        with _understanding():
            return list(response.json()["predictions"])

    async def _all(self, requests: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Their results, once it is sure that they came from the model that the run began with."""
        tasks = [asyncio.create_task(request) for request in requests]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        now, then = await self._metadata(), self.description
        if (_digest(now), now.properties.get("files")) != (then.digest, then.files):
            raise UserError(f"the server's model {self._name!r} was replaced during the run")
        return results

    async def _metadata(self) -> _Metadata:
        response = await self._server.send("GET", self._path)
        with _understanding():
            return msgspec.json.decode(response.content, type=_Metadata)

    async def _post_json(self, path: str, body: dict[str, Any]) -> httpx.Response:
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        return await self._server.send("POST", path, content=to_json(body), headers=headers)

    async def _embed(self, texts: list[str], prompt_name: str | None) -> Array:
        body = {"model": self._name, "input": texts, "encoding_format": "base64"}
        if prompt_name is not None:
            body["prompt_name"] = prompt_name
        response = await self._post_json("/v1/embeddings", body)
        with _understanding():
            vectors = {item["index"]: item["embedding"] for item in response.json()["data"]}
            data = b"".join(base64.b64decode(vectors[index]) for index in range(len(texts)))
            return np.frombuffer(data, "<f4").reshape(len(texts), -1)

    async def _infer(self, feed: Tensors, wanted: tuple[str, ...]) -> Tensors:
        blocks = [pack_strings(a) if a.dtype.hasobject else a.tobytes() for a in feed.values()]
        inputs = [
            {
                "name": name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
                "parameters": {"binary_data_size": len(block)},
            }
            for (name, array), block in zip(feed.items(), blocks, strict=True)
        ]
        outputs = [{"name": name, "parameters": {"binary_data": True}} for name in wanted]
        head = msgspec.json.encode({"inputs": inputs, "outputs": outputs})
        response = await self._server.send(
            "POST",
            f"{self._path}/infer",
            content=b"".join([head, *blocks]),
            headers={_HEADER_LENGTH: str(len(head))},
        )
        with _understanding():
            tensors = _tensors_of(response)
            return {name: tensors[name] for name in wanted}


def _tensors_of(response: httpx.Response) -> Tensors:
    body = memoryview(response.content)
    end = int(response.headers.get(_HEADER_LENGTH, len(body)))
    tensors = {}
    for output in json.loads(bytes(body[:end]))["outputs"]:
        dtype = DTYPES[output["datatype"]]
        if "data" in output:
            flat = np.array(output["data"], dtype)
        else:
            start, end = end, end + output["parameters"]["binary_data_size"]
            block = body[start:end]
            flat = unpack_strings(block) if dtype.hasobject else np.frombuffer(block, dtype)
        tensors[output["name"]] = flat.reshape(output["shape"])
    return tensors


def _whole_outputs(metadata: _Metadata, *, batches: bool) -> tuple[str, ...]:
    if stated := metadata.properties.get("whole_outputs"):
        return tuple(json.loads(stated))
    # Another server says no more than that the axis is free, so it may count detections.
    free = (port.name for port in metadata.outputs if (port.shape or (-1,))[0] == -1)
    return () if batches else tuple(free)


def _digest(metadata: _Metadata) -> str:
    ports = [(port.name, port.datatype, port.shape) for port in metadata.inputs + metadata.outputs]
    outline = msgspec.json.encode([metadata.versions, ports])
    return metadata.properties.get("digest") or hashlib.sha256(outline).hexdigest()


@contextlib.contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, msgspec.DecodeError) as error:
        raise UserError(f"the server's reply does not follow the protocol: {error!r}") from None
