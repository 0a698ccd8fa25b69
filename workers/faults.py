"""The ways in which loading or running a model fails, told apart by what to do next."""

import re
from collections.abc import Callable

from ortserve.workers.ipc.messages import Fault

_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|Available memory of|bad_alloc|out of memory|_ALLOC_FAILED"
    r"|ALLOCATION_FAILED|cudaErrorMemoryAllocation"
)
_LIBRARY_FAILURE = re.compile(
    r"\b(?:CUDA|CUBLAS|CUDNN(?:_FE)?|CURAND|CUFFT|CUSPARSE|NCCL) (?:failure|error) -?\d+"
    r"|\bcudaError[A-Z]\w+"
)
# CUDA refuses a launch whose grid is empty or too large, before anything runs.
_NO_LAUNCH = re.compile(r"CUDA (?:failure|error) [19]\b|cudaErrorInvalid(?:Value|Configuration)")
# cuDNN's way to turn down a shape, such as an image smaller than the kernel.
_BAD_SHAPE = re.compile(r"CUDNN_STATUS_(?:BAD_PARAM|NOT_SUPPORTED)")
# Its frontend gives only a number: the shape cannot be deduced (2), is not supported (5), has no
# plan (6) or no engine (8). All of them come before any kernel is launched.
_NO_PLAN = re.compile(r"CUDNN_FE failure [2568]\b")

_NOISE = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in [
        (r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: ", ""),
        (r"\s*Stacktrace:.*| ; GPU=.*", ""),
        (r"Load model from .*? failed:", ""),
        (
            r"Non-zero status code returned while running (\S+) node\. "
            r"Name:'(.*?)' Status Message:",
            r"\1 node '\2':",
        ),
        (r" node '':", " node:"),
        # A source location, then the C++ signature or the bare name of the function there.
        (
            r"\S+\.(?:cc|cpp|cu|cuh|h|hpp):\d+ "
            r"(?:[\w:<>,*& ~]*?::[\w:<>,*& ~]*(?:\((?:[^()]|\([^()]*\))*\)[\w:<>]*)+"
            r"(?: const\b)?(?: \[with (?:[^][]|\[[^][]*\])*\])?|\w+(?:\(\))?)?",
            "",
        ),
        (r"(: |^)[^:]*? was false\.(?=\s*\S)", r"\1"),
        # A node's name looks like a path too, but stands in single quotes or brackets.
        (r"(?<![\w'(/.])/(?:[^\s/\"]+/)+", ""),
        (r"\s+", " "),
    ]
]


# A worker on a GPU puts its card's own test here.
device_works: Callable[[], bool] = lambda: True  # noqa: E731


class LoadError(Exception):
    """The model cannot be loaded. The text is for the operator, and names the cause."""


class InputError(ValueError):
    """A runner turns a request's values down on its model's behalf. The text is for the client."""


class DeviceError(Exception):
    """The device cannot be used. The text is for the operator, and says what it lacks."""


def classify(error: Exception) -> tuple[Fault, str]:
    """What a batch's exception means for the worker, and words for it that a client may see.

    ONNX Runtime raises the same classes for a bad request and a broken GPU, and most of CUDA's
    errors leave it sound. So an error that names CUDA is followed by a trivial operation.
    """
    text = str(error)
    if is_out_of_memory(error):
        return "memory", "the model ran out of memory"
    if _NO_PLAN.search(text):
        return "rejected", "cuDNN has no way to run a convolution on inputs of this shape"
    failure = _LIBRARY_FAILURE.search(text)
    if not failure or _BAD_SHAPE.search(text):
        return "device" if isinstance(error, DeviceError) else "rejected", plain_words(error)
    if isinstance(error, DeviceError) or not device_works():
        return "device", f"the device failed ({failure[0]})"
    if _NO_LAUNCH.search(text):
        return "rejected", f"the GPU cannot run it on inputs of this shape ({failure[0]})"
    return "internal", f"a call to the GPU failed ({failure[0]})"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_the_models(error: Exception) -> bool:
    """Whether the model objected to its inputs, as opposed to the server's own code failing."""
    if isinstance(error, InputError) or type(error).__module__.startswith("onnxruntime."):
        return True
    # A run with bound buffers raises this plain class instead.
    return isinstance(error, RuntimeError) and str(error).startswith("Error in execution: ")


def raise_if_device_failed(error: Exception) -> None:
    """For trials that outlive a model's errors, but must not carry on with a broken device."""
    fault, text = classify(error)
    if fault == "device":
        raise DeviceError(text) from error


def plain_words(error: Exception) -> str:
    """What ONNX Runtime objected to, without its source locations, folders or host name."""
    # The text may quote a request's strings, so it is bounded before any pattern sees it.
    text = str(error)[:4000]
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return text.strip()[:600] or type(error).__name__
