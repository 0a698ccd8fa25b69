"""The JSON Schemas that are the same for every model."""

from ortserve.app.protocol.schemas import BOOLEAN, INTEGER, OBJECT, STRING, Json, list_of, record
from ortserve.workers.ipc.tensors import DTYPES


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _parameters(description: str) -> Json:
    return {"parameters": OBJECT | {"description": description}}


_TENSOR = {"name": STRING, "datatype": ref("Datatype"), "shape": list_of(INTEGER)}
_STAGES = ("compute_input", "compute_infer", "compute_output")
_REQUEST_STAGES = ("success", "fail", "queue", *_STAGES, "cache_hit", "cache_miss")

SCHEMAS: dict[str, Json] = {
    "Problem": record({"error": STRING}),
    "Datatype": {"type": "string", "enum": list(DTYPES)},
    "InferInput": record(
        _TENSOR | {"data": list_of({}, "The values in row-major order, flat or nested")},
        _parameters("`binary_data_size` replaces `data` in a request with binary tensors"),
    ),
    "InferRequestedOutput": record(
        {"name": STRING},
        _parameters("`binary_data` (boolean); `classification` (how many of the best classes)"),
    ),
    "InferRequest": record(
        {"inputs": list_of(ref("InferInput"))},
        {
            "id": STRING | {"description": "Echoed in the response"},
            "outputs": list_of(ref("InferRequestedOutput"), "All of them, if absent or empty"),
            **_parameters("`timeout` (microseconds); `binary_data_output` (boolean)"),
        },
    ),
    "InferOutput": record(
        _TENSOR,
        {
            "data": list_of({}, "The values in row-major order, flat"),
            **_parameters("`binary_data_size`, for an output that follows the JSON as bytes"),
        },
    ),
    "InferResponse": record(
        {"model_name": STRING, "model_version": STRING, "outputs": list_of(ref("InferOutput"))},
        {"id": STRING},
    ),
    "PredictRequest": record(
        {"instances": list_of({}, "A bare value for a model with one input, else an object")}
    ),
    "PredictResponse": record({"predictions": list_of({}, "One for each instance, in order")}),
    "Liveness": record({"live": BOOLEAN}),
    "Readiness": record({"ready": BOOLEAN}),
    "ModelReadiness": record({"name": STRING, "ready": BOOLEAN}),
    "ServerMetadata": record({"name": STRING, "version": STRING, "extensions": list_of(STRING)}),
    "TensorMetadata": record(
        _TENSOR | {"shape": list_of(INTEGER, "-1 is a free dimension")},
        {"optional": BOOLEAN, "classes": list_of(STRING, "What each column of a map output is")},
    ),
    "ModelMetadata": record(
        {
            "name": STRING,
            "versions": list_of(STRING),
            "platform": STRING,
            "inputs": list_of(ref("TensorMetadata")),
            "outputs": list_of(ref("TensorMetadata")),
            "properties": {"type": "object", "additionalProperties": STRING},
        }
    ),
    "StageTotal": record({"count": INTEGER, "ns": INTEGER}),
    "RequestStatistics": record(dict.fromkeys(_REQUEST_STAGES, ref("StageTotal"))),
    "BatchStatistics": record({"batch_size": INTEGER} | dict.fromkeys(_STAGES, ref("StageTotal"))),
    "ModelStatistics": record(
        {
            "name": STRING,
            "version": STRING,
            "last_inference": INTEGER,
            "inference_count": INTEGER,
            "execution_count": INTEGER,
            "inference_stats": ref("RequestStatistics"),
            "batch_stats": list_of(ref("BatchStatistics")),
        }
    ),
    "Statistics": record({"model_stats": list_of(ref("ModelStatistics"))}),
    "IndexRequest": record({}, {"ready": BOOLEAN}),
    "IndexEntry": record({"name": STRING}, {"version": STRING, "state": STRING, "reason": STRING}),
    "LoadRequest": record({}, _parameters("`config`: a string of JSON to replace config.pbtxt")),
    "ModelCard": record({"id": STRING, "object": STRING, "created": INTEGER, "owned_by": STRING}),
    "ModelList": record(
        {"models": list_of(STRING), "object": STRING, "data": list_of(ref("ModelCard"))}
    ),
}
