"""Runs with_openvino.py in its own environment."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def openvino(python, graph, rows):
    """By a name for each precision: its rows a second, and its answers."""
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "rows.npz"), Path(folder, "result.npz")
        np.savez(given, *rows)
        script = Path(__file__).with_name("with_openvino.py")
        subprocess.run(
            [python, script, graph, given, result], check=True, stdout=subprocess.DEVNULL
        )
        found = dict(np.load(result))
    return {
        f"OpenVINO {name}, no HTTP, {found[f'{name}/way']}": (
            float(found[f"{name}/rate"]),
            found[f"{name}/answers"],
        )
        for name in ("default", "int8")
    }
