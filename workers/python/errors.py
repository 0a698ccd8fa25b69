"""The errors of `triton_python_backend_utils`."""

from enum import IntEnum
from typing import Any

Code = IntEnum(  # type: ignore[misc]
    "__ErrorCode",
    "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED",
    start=0,
)


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class UnsupportedFeature(AttributeError):
    """An AttributeError, so that code which tests for a feature with `hasattr` goes without it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not supported by this server's Python backend")


class Partial:
    """A class of Triton's, of which the rarely used methods are missing."""

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedFeature(f"{type(self).__name__}.{name}")


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = list(Code)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = list(Code)[4:]

    def __init__(self, message: str, code: Code = INTERNAL) -> None:
        self._message, self._code = str(message), Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code
