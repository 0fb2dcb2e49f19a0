"""Guards: the range of coordinates in which an index map holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from analysis.ir.index import Div, Index, Var
from analysis.ir.terms import Term


class Guard(Term):
    """Holds where every one of `conditions` is at least zero. Build one with `where`."""

    conditions: tuple[Index, ...]

    def rebuilt(self, *fields: Any) -> Guard:
        return where(fields[0])

    def __and__(self, other: Guard) -> Guard:
        return where(self.conditions + other.conditions)

    def narrowed(self) -> dict[str, Index]:
        """Coordinates with the tighter bounds that they have wherever the guard holds."""
        bounds: dict[str, tuple[int, int]] = {}
        for condition in self.conditions:
            match condition.terms:
                case ((Var(name, lo, hi), sign),):
                    lo, hi = bounds.get(name, (lo, hi))
                    if sign > 0:
                        bounds[name] = max(lo, -condition.offset), hi
                    else:
                        bounds[name] = lo, min(hi, condition.offset)
        return {name: Index.of(Var(name, lo, hi)) for name, (lo, hi) in bounds.items()}

    def __str__(self) -> str:
        return " and ".join(f"{condition} >= 0" for condition in self.conditions) or "always"


ALWAYS = Guard(())
NEVER = Guard((Index.of(-1),))


def _simplest(condition: Index) -> Index:
    """An equivalent condition without the digits that cannot change its sign."""
    for unit in sorted({abs(stride) for _, stride in condition.terms} - {1}, reverse=True):
        coarse = condition // unit
        if {atom for atom, _ in coarse.terms} <= {atom for atom, _ in condition.terms}:
            return _simplest(coarse)
    match condition.terms:
        case ((Div(number, divisor), 1),):
            return _simplest(number + condition.offset * divisor)
        case ((Div(number, divisor), -1),):
            return _simplest((condition.offset + 1) * divisor - 1 - number)
    return condition


def where(conditions: Iterable[Index]) -> Guard:
    """The guard under which all of `conditions` are at least zero."""
    tightest: dict[Index, int] = {}
    for condition in map(_simplest, conditions):
        lo, hi = condition.bounds
        if hi < 0:
            return NEVER
        if lo < 0:
            varying = Index(condition.terms, 0)
            tightest[varying] = min(condition.offset, tightest.get(varying, condition.offset))
    if any(offset + tightest.get(-varying, -offset) < 0 for varying, offset in tightest.items()):
        return NEVER
    kept = (Index(varying.terms, offset) for varying, offset in tightest.items())
    return Guard(tuple(sorted(kept, key=lambda condition: condition.digest)))


def within(index: Index, start: Index | int, stop: Index | int) -> Guard:
    """The guard `start <= index < stop`."""
    return where((index - start, Index.of(stop) - 1 - index))
