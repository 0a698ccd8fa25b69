apiVersion: v2
name: ortserve
description: Serves ONNX models over HTTP, micro-batched onto CPU or GPU workers.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
