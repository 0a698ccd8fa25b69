"""Turns a column into a model's datatype. A value that would change is a fault of its row."""

import contextlib
import json
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortserve.app.bulk.inputs.window import Cells, Column, values_of
from ortserve.app.bulk.numerals import parse_numeral
from ortserve.workers.ipc.tensors import DATATYPES, Array

# One array with rows along axis 0 or, where rows differ in shape or are at fault, one for each.
Values: TypeAlias = Array | list[Array | None]


class Converter:
    def __init__(self, dtype: np.dtype[Any], *, empty_as_nan: bool = False) -> None:
        self._dtype = dtype
        self._exact = dtype.kind in "iub"
        self._empty_as_nan = empty_as_nan and not self._exact and not dtype.hasobject

    def column(self, name: str, column: Column, faults: dict[int, str]) -> Values:
        """Adds to `faults` the rows that cannot be converted."""
        if not self._dtype.hasobject:
            with contextlib.suppress(ValueError, pa.ArrowException):
                return self._cast(self._at_once(column))
        decimal = column.decimal if isinstance(column, Cells) else "."
        rows: list[Array | None] = []
        for place, value in enumerate(values_of(column)):
            try:
                rows.append(
                    self._texts(value) if self._dtype.hasobject else self._row(value, decimal)
                )
            except ValueError as error:
                rows.append(None)
                faults.setdefault(place, f"column {name!r} {error}")
        return rows

    def _at_once(self, column: Column) -> Array:
        """Raises ValueError unless every row is plainly numbers of one shape."""
        if isinstance(column, Cells):
            texts = pc.ascii_trim_whitespace(column.texts)
            # Arrow reads hexadecimal integers, and a point as the decimal mark.
            foreign = "[xX]" if self._exact else None if column.decimal == "." else "[.]"
            if foreign and pc.any(pc.match_substring_regex(texts, foreign)).as_py():
                raise ValueError
            if column.decimal == ",":
                texts = pc.replace_substring(texts, ",", ".")
            column = texts.cast(pa.int64() if self._exact else pa.float64())
        if not isinstance(column, pa.Array):
            return np.asarray(column)
        shape = [len(column)]
        while not column.null_count and hasattr(column, "value_lengths"):
            lengths = column.value_lengths().to_numpy()
            if lengths.min() != lengths.max():
                raise ValueError
            shape.append(int(lengths[0]))
            column = column.flatten()
        if column.null_count:
            raise ValueError
        return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)

    def _row(self, value: Any, decimal: str | None) -> Array:
        if isinstance(value, str) and value.lstrip().startswith("["):
            try:
                value, decimal = json.loads(value), "."
            except (ValueError, RecursionError):
                raise ValueError(f"holds {value[:40]!r}, which is not a JSON array") from None
        if not isinstance(value, np.ndarray):
            value = self._numbers(value, decimal)
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError("holds lists of unequal lengths") from None
        if self._dtype.kind == "u" and array.dtype.kind == "f":
            # numpy takes floats for a mix of small integers and ones past int64.
            whole = np.array(value, object)
            if all(isinstance(n, int) and 0 <= n < 1 << 64 for n in whole.flat):
                array = whole.astype(np.uint64)
        return self._cast(array)

    def _numbers(self, value: Any, decimal: str | None, depth: int = 0) -> Any:
        if isinstance(value, list) and depth < 32:
            return [self._numbers(item, decimal, depth + 1) for item in value]
        if value is None or (isinstance(value, str) and not value.strip()):
            if self._empty_as_nan:
                return np.nan
            advice = "" if self._exact else " (--empty-as-nan passes it on as NaN)"
            raise ValueError(f"has a missing value{advice}")
        if isinstance(value, str):
            value = parse_numeral(value, decimal)
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
            if value.bit_length() > 1023:
                raise ValueError("holds a number that a float cannot represent")
            return float(value)
        if isinstance(value, Decimal):
            return float(value)
        if not isinstance(value, int | float):
            raise ValueError(f"holds {value!r:.40}, which is not a number")
        return value

    def _cast(self, array: Array) -> Array:
        if array.dtype == self._dtype:
            return array
        if array.dtype.kind not in "iufb":
            raise ValueError("does not hold numbers")
        with np.errstate(all="ignore"):
            cast = array.astype(self._dtype)
            changed = cast != array if self._exact else np.isinf(cast) & np.isfinite(array)
            if self._exact and array.dtype.kind == "f":
                # Beyond this, the float may already be another integer than the one written.
                changed |= np.abs(array) >= 2.0**53
        if changed.any():
            value = array[changed].flat[0]
            raise ValueError(f"holds {value}, which {DATATYPES[self._dtype]} cannot represent")
        return cast

    def _texts(self, value: Any) -> Array:
        array = np.array(value, dtype=object)
        for place, item in enumerate(array.flat):
            if item is None:
                raise ValueError("has a missing value")
            if isinstance(item, bytes):
                try:
                    array.flat[place] = item.decode()
                except UnicodeDecodeError:
                    raise ValueError("holds bytes that are not UTF-8") from None
            elif not isinstance(item, str):
                raise ValueError(f"holds {item!r:.40}, which is not text")
        return array
