"""Puts what a client sent into an error message, at a bounded length."""

from collections.abc import Iterable
from itertools import islice


def clip(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def quoted(name: str) -> str:
    return repr(clip(name))


def listed(names: Iterable[str]) -> str:
    shown = [quoted(name) for name in islice(names, 21)]
    return ", ".join(shown[:20] + ["..."] * (len(shown) > 20)) or "none"


def near(text: bytes, offset: int) -> str:
    start = max(offset - 16, 0)
    return "near " + repr(" ".join(text[start : offset + 16].decode(errors="replace").split()))


def shown(shape: Iterable[int]) -> str:
    return clip(str(list(shape)))
