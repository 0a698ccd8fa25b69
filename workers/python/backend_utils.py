"""The module that a `model.py` imports as `triton_python_backend_utils`."""

import logging
import os
from typing import Any

import numpy as np

from ortserve.workers.ipc import python_model as _messages
from ortserve.workers.ipc.tensors import Array, pack_strings, unpack_bytes
from ortserve.workers.python.errors import TritonError, TritonModelException, UnsupportedFeature
from ortserve.workers.python.link import Link
from ortserve.workers.python.model_config import ModelConfig
from ortserve.workers.python.requests import FINAL, InferenceRequest, InferenceResponse
from ortserve.workers.python.tensor import (
    TRITON_STRING_TO_NUMPY,
    Tensor,
    numpy_to_triton_type,
    triton_string_to_numpy,
    triton_to_numpy_type,
)

__all__ = [
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "ModelConfig",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "numpy_to_triton_type",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
]

TRITONSERVER_RESPONSE_COMPLETE_FINAL = FINAL
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1


def __getattr__(name: str) -> Any:
    raise UnsupportedFeature(f"triton_python_backend_utils.{name}")


class PreferredMemory:
    """A preference only, as on Triton. Tensors are always in the CPU's memory."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        text = str(message).encode(errors="backslashreplace").decode()
        Link.current.send(_messages.Log(int(level), text))

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((t for t in inference_request.inputs() if t.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((t for t in inference_response.output_tensors() if t.name() == name), None)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return os.environ["TRITON_MODEL_DIR"]


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    question = _messages.IsReady(0, str(model_name), str(model_version) or None)
    return Link.current.ask_and_wait(question).error is None


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return pack_strings(Tensor("bytes", input_tensor)._array)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(unpack_bytes(bytes(encoded_tensor)), object)
