"""The process that runs one instance of a `model.py` written for Triton's Python backend."""
