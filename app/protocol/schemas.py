"""The parts from which JSON Schemas and OpenAPI operations are put together."""

from collections.abc import Iterable
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

STRING: Json = {"type": "string"}
BOOLEAN: Json = {"type": "boolean"}
INTEGER: Json = {"type": "integer", "format": "int64"}
NUMBER: Json = {"type": "number", "format": "double"}
OBJECT: Json = {"type": "object"}
# A grey PNG of 8 x 8 pixels.
GREY_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAAEElEQVR42mNs"
    "YIAAJgaKGAAmCACQtTEKkQAAAABJRU5ErkJggg=="
)

ERRORS = {
    400: ("BadRequest", "The request is wrong; retrying will not help"),
    401: ("Unauthorized", "The server has an API key, and the bearer token is missing or wrong"),
    403: ("Forbidden", "Model control is off, or the request carries files"),
    404: ("NotFound", "No such model or version is loaded"),
    405: ("MethodNotAllowed", "The path belongs to a route with another method"),
    408: ("RequestTimeout", "The upload stalled"),
    413: ("TooLarge", "The request or its answer is over a limit"),
    415: ("UnsupportedEncoding", "The Content-Encoding is neither gzip nor deflate"),
    429: ("Refused", "It could not have met its deadline, or memory is full; see Retry-After"),
    500: ("Failed", "The server's fault, or this request crashed or hung a worker twice"),
    503: ("Unavailable", "Starting, shutting down, or the workers keep failing to start"),
    504: ("Expired", "It was admitted, and its deadline passed"),
}
QUERY_ERRORS = (400, 401, 404, 405, 500, 503)
INFERENCE_ERRORS = (400, 401, 404, 408, 413, 415, 429, 500, 503, 504)


def list_of(item: Json, description: str | None = None) -> Json:
    return {"type": "array", "items": item} | ({"description": description} if description else {})


def record(required: Json, optional: Json | None = None, /, **more: Json) -> Json:
    """An object. The keywords are optional properties too."""
    schema: Json = {"type": "object", "properties": required | (optional or {}) | more}
    return schema | {"required": list(required)} if required else schema


def json_content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def operation(
    name: str,
    summary: str,
    reply: Json,
    body: Json | None = None,
    *,
    errors: Iterable[int] = QUERY_ERRORS,
) -> Json:
    responses = {"200": {"description": "Success", "content": json_content(reply)}} | {
        str(status): {"$ref": f"#/components/responses/{ERRORS[status][0]}"}
        for status in sorted(errors)
    }
    described: Json = {"operationId": name, "summary": summary, "responses": responses}
    if body is not None:
        described["requestBody"] = {"required": True, "content": json_content(body)}
    return described


def path_item(
    name: str, summary: str, request: Json, reply: Json, error: Json, tag: str = "text"
) -> Json:
    """A task's route, whose errors hold `error`."""
    described = operation(name, summary, reply, request, errors=())
    failed = json_content(record({"error": error}))
    for status in INFERENCE_ERRORS:
        described["responses"][str(status)] = {"description": ERRORS[status][1], "content": failed}
    return {"post": described | {"tags": [tag]}}
