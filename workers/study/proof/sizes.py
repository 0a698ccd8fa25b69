"""Whole numbers that are not known until a request comes: polynomials over named symbols.

SymPy could do this, but importing it takes longer than the whole proof.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    # The two sizes that differ between a request alone and its batch. Each is at least 1.
    "rows",
    "length",
    # The same in both: a size, which is never negative, or any other number.
    "size",
    "number",
    # An element's own index along the axis that the name counts from the end.
    "position",
    # Differs from element to element. Where `parts` is given, it is a real index below parts[0].
    "element",
]


class Symbol(NamedTuple):
    kind: Kind
    name: str
    parts: "tuple[Size, ...]" = ()


Monomial: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True, slots=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: "Size") -> "Size":
        return _collected([*self.terms, *terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        pairs = itertools.product(self.terms, terms(other))
        return _collected((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        products = ("*".join([str(n), *(symbol.name for symbol in m)]) for m, n in self.terms)
        return f"({'+'.join(products)})"


Size: TypeAlias = int | Polynomial


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    """Highest degree last."""
    return size.terms if isinstance(size, Polynomial) else (((), size),) if size else ()


def _collected(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in parts:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = sorted(((m, n) for m, n in sums.items() if n), key=lambda term: (len(term[0]), term[0]))
    return Polynomial(tuple(kept)) if kept and kept[-1][0] else sums.get((), 0)


def named(kind: Kind, name: str, *parts: Size) -> Size:
    return of_symbol(Symbol(kind, name, parts))


def of_symbol(symbol: Symbol) -> Size:
    return Polynomial((((symbol,), 1),))


ROWS = named("rows", "rows")
LENGTH = named("length", "length")
_serial = itertools.count()


def fresh(kind: Kind = "size", *parts: Size) -> Size:
    """A symbol that equals no other."""
    return named(kind, f"#{next(_serial)}", *parts)


def position(axis: int) -> Size:
    """`axis` is negative, so that broadcasting leaves it as it is."""
    return named("position", str(axis))


def symbols(size: Size) -> set[Symbol]:
    return {symbol for monomial, _ in terms(size) for symbol in monomial}


def as_symbol(size: Size) -> Symbol | None:
    return next((symbol for symbol in symbols(size) if of_symbol(symbol) == size), None)


def has(size: Size, *kinds: Kind) -> bool:
    return not isinstance(size, int) and any(symbol.kind in kinds for symbol in symbols(size))


def varies(size: Size) -> bool:
    """Whether a batch may give it another value than the request alone does."""
    return has(size, "rows", "length")


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def substituted(size: Size, values: Mapping[Symbol, Size]) -> Size:
    total: Size = 0
    for monomial, factor in terms(size):
        total = total + factor * product(values.get(s, of_symbol(s)) for s in monomial)
    return total


def least(size: Size) -> float:
    """A number that it is never below."""
    total = 0
    for monomial, factor in terms(size):
        signed = any(s.kind == "number" or (s.kind == "element" and not s.parts) for s in monomial)
        if monomial and (factor < 0 or signed):
            return -math.inf
        total += factor * all(symbol.kind in ("rows", "length") for symbol in monomial)
    return total


def divided(size: Size, by: Size) -> Size | None:
    """The quotient, where it is whole whatever the symbols are."""
    if by == 0:
        return None
    divisor, scale = terms(by)[-1]
    quotient: Size = 0
    while size != 0:
        monomial, factor = terms(size)[-1]
        if factor % scale or Counter(divisor) - Counter(monomial):
            return None
        rest = (Counter(monomial) - Counter(divisor)).elements()
        step = _collected([(tuple(rest), factor // scale)])
        quotient, size = quotient + step, size - step * by
    return quotient


def minimum(a: Size, b: Size) -> Size:
    """Of two sizes that do not vary."""
    if least(b - a) >= 0 or least(a - b) >= 0:
        return a if least(b - a) >= 0 else b
    a, b = sorted((a, b), key=repr)
    return named("size" if min(least(a), least(b)) >= 0 else "number", f"min({a},{b})", a, b)


def broadcast(a: Size, b: Size) -> Size:
    """The size that two unequal ones give, in any run that does not fail on them."""
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members = {*_parts(a, "broadcast"), *_parts(b, "broadcast")}
    for member in list(members):
        # A table cut to n entries is as long as n, or else too long to broadcast.
        bounds = set(_parts(member, "min"))
        if any(isinstance(n, int) and n > 1 for n in bounds) and bounds & members:
            members.remove(member)
    parts = sorted(members, key=repr)
    return parts[0] if len(parts) == 1 else named("size", f"broadcast{parts}", *parts)


def _parts(size: Size, function: str) -> tuple[Size, ...]:
    symbol = as_symbol(size)
    return symbol.parts if symbol and symbol.name.startswith(function) else (size,)
