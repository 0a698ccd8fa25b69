"""A worker process and the study's helper: their start, their loads and the loop."""
