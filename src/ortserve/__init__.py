"""Serves ONNX models over HTTP. `app` and `workers` are links to the top of the repository."""
