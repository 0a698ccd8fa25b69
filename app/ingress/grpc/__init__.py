"""The gRPC transport: Triton's `inference.GRPCInferenceService`, with health and reflection."""
