"""Finds models, and reads what their files say about them."""
