"""python -m benchmarks.gpu.report [--short | --rehearse]: the parts of scripts/gpu, in one report.

Each part is a process of its own, so that one which fails, crashes or hangs ends no other.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from benchmarks.hardware import describe

SHORT_SECONDS = 300
LINES_OF_A_FAILURE = 30
GPU, CARD = "tests/workers/gpu", "tests/workers/gpu/test_card.py"


class Part(NamedTuple):
    title: str
    # What the short form keeps for it. It may also use what earlier parts have left.
    seconds: float
    arguments: tuple[str, ...]
    # Its output goes into the report even if it passes.
    shown: bool = False


def tests(title, seconds, *arguments, marks="gpu"):
    flags = "-m", marks, "--quiet", "--tb=short", "--show-capture=log", "--timeout=600"
    return Part(title, seconds, ("-m", "pytest", *flags, *arguments))


def figures(*arguments):
    return Part(f"Figures: {' '.join(arguments)}", 0, ("-m", "benchmarks.gpu", *arguments), True)


DOCTOR = Part("The machine", 15, ("-m", "ortserve", "doctor"), shown=True)
# The least certain come first.
CHECKS = [
    tests("Decoders", 45, "tests/generation"),
    tests("Whisper", 40, CARD, "-k", "whisper and fp16"),
    tests("Attention by lengths", 25, f"{GPU}/test_exports.py", "-k", "roberta or e5 or vit"),
    tests("Odd requests", 30, f"{GPU}/test_odd_inputs.py"),
    tests("Buckets", 30, *(f"{GPU}/test_{name}.py" for name in ("checks", "buckets", "bound"))),
    tests("The fused bias", 40, CARD, "-k", "fused_bias"),
    tests("Eviction", 20, CARD, "-k", "evicted"),
    tests("Every GPU, and predict", 30, CARD, "-k", "every_gpu or predict"),
    tests("TensorRT", 25, CARD, "-k", "tensorrt"),
]
FURTHER = [
    tests("Whisper in fp32", 0, CARD, "-k", "whisper and fp32"),
    tests("Whole exports", 0, f"{GPU}/test_exports.py", f"{GPU}/test_served.py"),
]
FIGURES = "served", "embeddings", "whisper", "ways"


def run(part, seconds):
    """Returns the verdict, and what the part printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, *part.arguments], stdout=output, stderr=output)
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            verdict = "ran out of time"
            # Servers have sessions of their own.
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        output.seek(0)
        text = output.read().strip()
    return "skipped" if re.search(r"^\d+ skipped", text, re.M) else verdict, text


def report(parts, seconds=None):
    """Returns the report, and whether nothing went wrong."""
    table, details, good = ["| Part | Result | Seconds |", "|---|---|--:|"], [], True
    began = time.monotonic()
    for place, part in enumerate(parts):
        print(f"{part.title}...", file=sys.stderr, flush=True)
        started, kept = time.monotonic(), sum(later.seconds for later in parts[place + 1 :])
        verdict, text = run(part, seconds and max(0, began + seconds - started - kept))
        table.append(f"| {part.title} | {verdict} | {time.monotonic() - started:.0f} |")
        good &= (fine := verdict in ("passed", "skipped"))
        if part.shown or not fine:
            details += ["", f"{part.title}:", "```", *_excerpt(text, part.shown), "```"]
    return "\n".join([f"ortserve {_commit()} on {describe()}", "", *table, *details]), good


def _excerpt(text, whole):
    lines = text.splitlines()
    telling = [line for line in lines if re.match(r"E  |FAILED|ERROR", line) or "dropped" in line]
    return lines if whole else [line[:300] for line in (telling or lines)[-LINES_OF_A_FAILURE:]]


def _commit():
    return subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "(no commit)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        bound = tests("Buckets", 0, f"{GPU}/test_bound.py", "-k", "overlapped", marks="not gpu")
        text, good = report([DOCTOR, bound, figures("ways", "served", "embeddings", "--rehearse")])
    elif arguments.short:
        text, good = report([DOCTOR, *CHECKS], SHORT_SECONDS)
    else:
        text, good = report([DOCTOR, *CHECKS, *FURTHER, *map(figures, FIGURES)])
    print(text)
    return 0 if good else 1


if __name__ == "__main__":
    raise SystemExit(main())
