"""What runs in a worker process, and in `ipc` what all processes share.

Nothing here imports from `app`.
"""

import os

# Must precede the first import of ONNX Runtime, which otherwise uploads telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
