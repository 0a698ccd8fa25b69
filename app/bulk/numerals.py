"""Numbers written as text, with either decimal mark and never a guess between them."""

import re
from collections.abc import Iterable

_NUMERAL = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_WORD = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTHS = ("true", "false")
# A fraction in one country, and thousands in the next.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# As a spreadsheet shows numbers: with thousands separators, a currency sign or a unit.
_FORMATTED = re.compile(
    r"[-+]?[$€£¥]?\s?[-+]?(\d{1,3}([.,'\s]\d{3})+|\d+)([.,]\d+)?(\s?[%$€£¥°]|\s°?[^\W\d]{1,3})?"
)


def is_numeral(text: str) -> bool:
    return _NUMERAL.fullmatch(text.strip()) is not None


def is_meant_as_number(text: str) -> bool:
    """Even if `parse_numeral` refuses it: such a cell is no column's name, and no prose."""
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    return text in _TRUTHS or any(form.fullmatch(text) for form in (_NUMERAL, _WORD, _FORMATTED))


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
    if text.lower() in _TRUTHS:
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
