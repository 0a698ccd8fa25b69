"""The GPU path. Importing this package loads neither CUDA nor ONNX Runtime."""


def prepare() -> None:
    """Load NVIDIA's libraries and prove that CUDA works. Raises DeviceError where it does not."""
    from workers.gpu.readiness import prove_cuda

    prove_cuda()
