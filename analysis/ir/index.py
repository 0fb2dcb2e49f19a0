"""Index maps: from a product's coordinates to an address in an array.

Every movement of data is an index map. A map is a sum of multiples of atoms, and an atom is a
coordinate, a floor division, a remainder, or an integer read from another array. Maps compose by
substitution, and simplify as they are built, using the range that every expression carries.

Take a scale for each group of 128 rows, spelt `[g,1,n] -> [g,128,n] -> [g*128,n]`, with g = 4 and
n = 96. The product reads its right operand at (k, n). Going up through the program:

    reshape      (k, n)                 ->  (k // 128, k % 128, n)
    broadcast    (k // 128, k % 128, n) ->  (k // 128, 0, n)
    the array    row-major strides      ->  96 * (k // 128) + n

Nothing of the reshape or the broadcast is left but that address. A kernel that takes k in steps of
64 substitutes `64 * step + lane` for k. As `lane` is below 64, the address simplifies to
`96 * (step // 2) + n`: every lane of a step reads one row, and the pointer moves 0, 96, 0, 96, ...
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from analysis.ir.terms import Term, rewrite

_LONGEST_TEXT = 200


class Atom(Term):
    """An integer that a map cannot take apart any further."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        raise NotImplementedError


class Var(Atom):
    """A coordinate. Where a guard narrows its range, the same name appears with tighter bounds."""

    name: str
    lo: int
    hi: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.lo, self.hi

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({self.name})

    def rebuilt(self, *fields: Any) -> Index:
        return Index.of(self)

    def __str__(self) -> str:
        return self.name


class Div(Atom):
    """A floor division. The numerator is never negative, so hardware division agrees with it."""

    numerator: Index
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        lo, hi = self.numerator.bounds
        return lo // self.divisor, hi // self.divisor

    def rebuilt(self, *fields: Any) -> Index:
        return fields[0] // fields[1]

    def __str__(self) -> str:
        return f"({self.numerator.grouped()} // {self.divisor})"


class Mod(Atom):
    """A remainder. The numerator is never negative."""

    numerator: Index
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1

    def rebuilt(self, *fields: Any) -> Index:
        return fields[0] % fields[1]

    def __str__(self) -> str:
        return f"({self.numerator.grouped()} % {self.divisor})"


class Read(Atom):
    """An integer computed from data, clamped to [lo, hi] so that no input can leave the range."""

    value: Term
    lo: int
    hi: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.lo, self.hi

    def rebuilt(self, *fields: Any) -> Index:
        return Index.of(Read(*fields))

    def __str__(self) -> str:
        return "index[" + ",".join(sorted(self.names)) + "]"


class Index(Term):
    """`offset + sum(stride * atom)`. Build one with `coordinate` and Python's operators."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, Atom):
            lo, hi = value.bounds
            return Index((), lo) if lo == hi else Index(((value, 1),), 0)
        return Index((), int(value))

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        lo = hi = self.offset
        for atom, stride in self.terms:
            ends = [stride * end for end in atom.bounds]
            lo, hi = lo + min(ends), hi + max(ends)
        return lo, hi

    @property
    def alignment(self) -> int:
        """The largest number known to divide every value (zero for the constant zero)."""
        return math.gcd(self.offset, *(stride for _, stride in self.terms))

    def part(self, *names: str) -> Index:
        """The terms that vary with any of the named coordinates."""
        return Index(tuple(t for t in self.terms if not t[0].names.isdisjoint(names)), 0)

    def rebuilt(self, *fields: Any) -> Index:
        return _sum(*fields)

    def __add__(self, other: Index | int) -> Index:
        if type(other) is int:
            return Index(self.terms, self.offset + other)
        return _sum(((self, 1), (Index.of(other), 1)))

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        factor = int(factor)
        return Index(tuple((a, s * factor) for a, s in self.terms), self.offset * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return _sum(((self, 1), (Index.of(other), -1)))

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return _divmod(self, int(divisor))[0]

    def __mod__(self, divisor: int) -> Index:
        return _divmod(self, int(divisor))[1]

    def grouped(self) -> str:
        simple = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset
        return self._text if simple else f"({self._text})"

    @functools.cached_property
    def _text(self) -> str:
        """A numerator's text. Each reshape can double it, so a long one is left out."""
        text = str(self)
        return text if len(text) <= _LONGEST_TEXT else f"f({', '.join(sorted(self.names))})"

    def __str__(self) -> str:
        parts = [str(a) if s == 1 else f"{s}*{a}" for a, s in self.terms]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")


ZERO = Index((), 0)


@functools.lru_cache(maxsize=1 << 10)
def coordinate(name: str, extent: int) -> Index:
    """A coordinate that runs from 0 to `extent - 1`. An axis of size 1 is just zero."""
    return Index.of(Var(name, 0, extent - 1))


def _sorted(strides: Mapping[Atom, int], offset: int) -> Index:
    terms = [term for term in strides.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-abs(term[1]), term[0].digest))
    return Index(tuple(terms), offset)


def _combine(multiples: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    strides: dict[Atom, int] = {}
    for part, factor in multiples:
        offset += part.offset * factor
        for atom, stride in part.terms:
            strides[atom] = strides.get(atom, 0) + stride * factor
    return _sorted(strides, offset)


def _add(parts: Iterable[Index], offset: int = 0) -> Index:
    return _combine(((part, 1) for part in parts), offset)


@functools.lru_cache(maxsize=1 << 14)
def _sum(multiples: tuple[tuple[Index, int], ...], offset: int = 0) -> Index:
    return _joined(_combine(multiples, offset))


def total(parts: Iterable[Index], offset: int = 0) -> Index:
    """A sum, in which neighbouring digits of one number are joined again."""
    return _sum(tuple((part, 1) for part in parts), offset)


def _joined(index: Index) -> Index:
    """`index` with a remainder and the digit above it, if it has both, as one number again."""
    for atom, stride in index.terms if len(index.terms) > 1 else ():
        if isinstance(atom, Mod) and (found := _with_next_digit(index, atom, stride)):
            digits, number = found
            return total((index, digits * -stride, number * stride))
    return index


def _with_next_digit(index: Index, low: Mod, stride: int) -> tuple[Index, Index] | None:
    """`low` and the digit above it in `index`, as a sum of the two and as one number."""
    number, base = low.numerator, low.divisor
    above, strides = number // base, dict(index.terms)
    # x % 4 + 4 * (x // 4) is x.
    if above.terms and all(strides.get(atom) == s * stride * base for atom, s in above.terms):
        return _add((Index.of(low), above * base)), number
    # x % 4 + 4 * (x // 4 % 3) is x % 12.
    for high, high_stride in index.terms:
        if isinstance(high, Mod) and high.numerator is above and high_stride == stride * base:
            digits = _add((Index.of(low), Index.of(high) * base))
            joined = number % (base * high.divisor)
            if joined is not digits:  # The remainder may simplify to these very digits.
                return digits, joined
    return None


def _separate(index: Index, divisor: int) -> tuple[Index, Index]:
    """`(whole, rest)` with `index = whole * divisor + rest` and `rest` starting in [0, divisor)."""
    rest = Index(tuple(t for t in index.terms if t[1] % divisor), index.offset % divisor)
    borrow = min(rest.bounds[0] // divisor, 0)
    if rest.bounds[0] // divisor == rest.bounds[1] // divisor:
        borrow = rest.bounds[0] // divisor
    whole = {atom: stride // divisor for atom, stride in index.terms if stride % divisor == 0}
    return (
        _sorted(whole, index.offset // divisor + borrow),
        Index(rest.terms, rest.offset - borrow * divisor),
    )


@functools.lru_cache(maxsize=1 << 14)
def _divmod(index: Index, divisor: int) -> tuple[Index, Index]:
    whole, rest = _separate(index, divisor)
    if rest.bounds[1] < divisor:
        return whole, rest
    # In `(64 * step + lane) // 128` the lane cannot carry, so only the step is divided.
    for unit in sorted({math.gcd(stride, divisor) for _, stride in rest.terms} - {1})[::-1]:
        coarse, fine = _separate(rest, unit)
        if fine.bounds[1] < unit:
            quotient, remainder = _divmod(coarse, divisor // unit)
            return _add((whole, quotient)), _add((remainder * unit, fine))
    quotient, remainder = Index.of(Div(rest, divisor)), Index.of(Mod(rest, divisor))
    match rest.terms:
        case ((Div(inner, size), 1),):
            quotient = (inner + rest.offset * size) // (size * divisor)
        case ((Mod(inner, size), 1),) if size % divisor == 0 and not rest.offset:
            quotient, remainder = inner // divisor % (size // divisor), inner % divisor
    return _add((whole, quotient)), remainder


def substitute[T](roots: T, values: Mapping[str, Index]) -> T:
    """Replaces coordinates by name, all at once, in anything that holds terms."""

    def rule(term: Term) -> Term | None:
        if term.names.isdisjoint(values):
            return Index.of(term) if isinstance(term, Atom) else term
        return values[term.name] if isinstance(term, Var) else None

    return rewrite(roots, rule)


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major address of `coordinates` in an array of `shape`."""
    strides = (int(math.prod(shape[d + 1 :])) for d in range(len(coordinates)))
    return _sum(tuple(zip(coordinates, strides, strict=True)))


def unflatten(address: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for an address inside the array."""
    digits = []
    for d, size in enumerate(shape):
        digit = address // math.prod(shape[d + 1 :])
        outermost = math.prod(shape[:d]) == 1
        digits.append(ZERO if size == 1 else digit if outermost else digit % size)
    return tuple(digits)
