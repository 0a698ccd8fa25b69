"""Names the machine that a figure was measured on."""

import os
import platform
from pathlib import Path


def describe() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    lines = (line for line in facts.splitlines() if line.startswith("model name"))
    name = next((line.partition(":")[2].strip() for line in lines), platform.machine())
    kind = " with VNNI" if "vnni" in facts else " with AVX2 and no VNNI" if "avx2" in facts else ""
    return f"{name}{kind}, {len(os.sched_getaffinity(0))} cores"
