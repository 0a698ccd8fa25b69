"""Random graphs on which the server's answers are compared with ONNX Runtime's for a lone request.

python -m tests.workers.study.random_graphs --help
"""
