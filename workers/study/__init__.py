"""Learns what no graph declares: whether requests may merge, and what they must look like.

This file imports nothing, so that `samples` can be used without ONNX Runtime.
"""
