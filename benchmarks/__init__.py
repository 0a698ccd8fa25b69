"""Benchmarks. Each runs as `python -m benchmarks.NAME`."""

# Switches ONNX Runtime's telemetry off before any benchmark imports it.
import ortserve.workers  # noqa: F401
