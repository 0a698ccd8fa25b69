"""Numbers written as text, with either decimal mark and never a guess between them."""

import re
from collections.abc import Iterable

_NUMERAL = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_WORD = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
# A fraction in one country, and thousands in the next.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_numeral(text: str) -> bool:
    return _NUMERAL.fullmatch(text.strip()) is not None


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The mark that these cells prove, if they prove exactly one."""
    clear = (cell for cell in cells if is_numeral(cell) and not _AMBIGUOUS.fullmatch(cell))
    marks = {mark for cell in clear for mark in ".," if mark in cell}
    return marks.pop() if len(marks) == 1 else None


def parse_numeral(text: str, decimal: str | None) -> int | float:
    """Raises ValueError with the rest of a sentence that begins with the column's name."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if _WORD.fullmatch(text):
        return float(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    shown = repr(text[:40])
    if not is_numeral(text):
        raise ValueError(f"holds {shown}, which is not a plain number")
    if decimal is None and _AMBIGUOUS.fullmatch(text):
        raise ValueError(
            f"holds {shown}, which could be a fraction or thousands: pass --decimal '.' or ','"
        )
    if decimal and ("," if decimal == "." else ".") in text:
        raise ValueError(f"holds {shown}, but the decimal mark is {decimal!r} (see --decimal)")
    whole = text.lstrip("+-").isdigit() and len(text) <= 21
    return int(text) if whole else float(text.replace(",", "."))
