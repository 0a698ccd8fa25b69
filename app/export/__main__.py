"""The export that `serve` starts for a PyTorch model: see app/formats/exports.py."""

import os
import sys
import threading
from functools import partial
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.export import export_model


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        export_model(sys.argv[1], Path(sys.argv[2]), None, partial(print, flush=True))
    except UserError as error:
        print(f"Error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(1)
