"""ortserve beside bare ONNX Runtime and the servers that people use today."""
