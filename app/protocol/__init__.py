"""Codecs and handlers of the tensor routes."""
