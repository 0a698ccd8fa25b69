"""The device calls on a real GPU. Every CUDA call of the bound path is in this file."""

from typing import Any

from cuda.bindings import runtime

# Addresses are unified, so CUDA tells a copy's direction from them.
_ANY_DIRECTION = runtime.cudaMemcpyKind.cudaMemcpyDefault
_SUCCESS = runtime.cudaError_t.cudaSuccess


def _check(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if status != _SUCCESS:
        # CUDA would keep the error, for whoever next asks whether a launch failed.
        runtime.cudaGetLastError()
        # ONNX Runtime's wording, so that one rule sorts the faults of both.
        raise RuntimeError(f"CUDA failure {int(status)}: {status.name}")
    return result[-1]


def _create_stream() -> int:
    return int(_check(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)))


def device_name() -> str:
    properties = _check(runtime.cudaGetDeviceProperties(0))
    return bytes(properties.name).partition(b"\0")[0].decode()


class CudaApi:
    device_type = "cuda"

    def __init__(self) -> None:
        self.uploads = _create_stream()
        self.compute = _create_stream()
        self.downloads = _create_stream()

    def provider_options(self, graphs: bool) -> dict[str, str]:
        return {"user_compute_stream": str(self.compute), "enable_cuda_graph": str(int(graphs))}

    def memory(self) -> tuple[int, int]:
        status, free, total = runtime.cudaMemGetInfo()
        _check((status,))
        return free, total

    def allocate(self, size: int) -> int:
        return int(_check(runtime.cudaMalloc(size)))

    def free(self, address: int) -> None:
        _check(runtime.cudaFree(address))

    def allocate_locked(self, size: int) -> int:
        return int(_check(runtime.cudaHostAlloc(size, runtime.cudaHostAllocDefault)))

    def free_locked(self, address: int) -> None:
        _check(runtime.cudaFreeHost(address))

    def lock(self, address: int, size: int) -> None:
        _check(runtime.cudaHostRegister(address, size, runtime.cudaHostRegisterDefault))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        _check(runtime.cudaMemcpyAsync(target, source, size, _ANY_DIRECTION, stream))

    def copy_lines(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        lines: int,
        stream: int,
    ) -> None:
        _check(
            runtime.cudaMemcpy2DAsync(
                target, target_pitch, source, source_pitch, width, lines, _ANY_DIRECTION, stream
            )
        )

    def clear(self, address: int, size: int, stream: int) -> None:
        _check(runtime.cudaMemsetAsync(address, 0, size, stream))

    def launch(self, session: Any, binding: Any, options: Any) -> None:
        session.run_with_iobinding(binding, options)

    def create_event(self) -> int:
        return int(_check(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming)))

    def destroy_event(self, event: int) -> None:
        _check(runtime.cudaEventDestroy(event))

    def record(self, event: int, stream: int) -> None:
        _check(runtime.cudaEventRecord(event, stream))

    def follow(self, stream: int, event: int) -> None:
        _check(runtime.cudaStreamWaitEvent(stream, event, 0))

    def reached(self, event: int) -> bool:
        # An error counts as reached, so that `wait` raises it for the batch that it belongs to.
        return bool(runtime.cudaEventQuery(event)[0] != runtime.cudaError_t.cudaErrorNotReady)

    def wait(self, event: int) -> None:
        _check(runtime.cudaEventSynchronize(event))

    def wait_for(self, stream: int) -> None:
        _check(runtime.cudaStreamSynchronize(stream))

    def drain(self) -> None:
        # A kernel that refuses to be captured can leave the stream capturing.
        _, capture = runtime.cudaStreamIsCapturing(self.compute)
        if capture not in (None, runtime.cudaStreamCaptureStatus.cudaStreamCaptureStatusNone):
            status, graph = runtime.cudaStreamEndCapture(self.compute)
            if status == _SUCCESS:
                runtime.cudaGraphDestroy(graph)
            runtime.cudaGetLastError()
        for stream in (self.uploads, self.compute, self.downloads):
            self.wait_for(stream)
