"""The service: command line, HTTP, codecs, model catalogue, scheduling and metrics."""

import os

# NumPy would start a thread for every core in each of our processes, beside the workers' own.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
