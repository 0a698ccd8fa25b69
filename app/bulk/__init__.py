"""Predicting over a whole file: row i of the output answers row i of the input."""
