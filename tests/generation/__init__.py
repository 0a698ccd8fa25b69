"""Tiny language models as optimum exports them, and what transformers writes with them."""

import json
import tarfile
from pathlib import Path

EXPORTS = Path(__file__).with_name("exports")
REFERENCES = json.loads((EXPORTS / "references.json").read_text())


def unpack(name, root):
    with tarfile.open(EXPORTS / f"{name}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return Path(root, name)
