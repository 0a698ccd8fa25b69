"""The service: command line, HTTP, codecs, model catalogue, scheduling and metrics."""
