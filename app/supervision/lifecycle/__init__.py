"""Loads, reloads and retires models. `rules` decides, and the other modules carry that out."""
