"""Strides and pointer advancement, read off an index map."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Literal

from analysis.ir.index import ZERO, Div, Index, Mod, Read, coordinate, flatten, substitute
from analysis.ir.terms import find, walk


@dataclasses.dataclass(frozen=True)
class Fragment:
    """One factor of an axis: `count` elements, `stride` apart, starting `offset` steps in."""

    stride: int
    count: int
    offset: int = 0


def digit_sizes(roots: object, name: str, extent: int) -> list[int]:
    """The factors, major to minor, into which the maps under `roots` cut a coordinate."""
    cuts = {1, extent}
    for term in walk(roots):
        if isinstance(term, Div | Mod) and term.names == {name}:
            match term.numerator.terms:
                case ((Div(_, below), _),):
                    cuts.add(below * term.divisor)
                case _:
                    cuts.add(term.divisor)
    chain = [1]
    for cut in sorted(cuts):
        if cut > 1 and cut % chain[-1] == 0 and extent % cut == 0:
            chain.append(cut)
    return [upper // lower for lower, upper in itertools.pairwise(chain)][::-1]


def as_digits[T](roots: T, name: str, sizes: list[int]) -> T:
    """Replaces a coordinate by its digits, which are called `name0` (major), `name1`, ..."""
    digits = [coordinate(f"{name}{i}", size) for i, size in enumerate(sizes)]
    return substitute(roots, {name: flatten(digits, sizes)})


@functools.lru_cache(maxsize=4096)
def fragments(address: Index, name: str, extent: int) -> tuple[Fragment, ...] | None:
    """The normal form of `address` along one axis, minor to major, or None if it has none.

    A broadcast is a fragment of stride 0. An axis of size 1 has no fragments.
    """
    sizes = digit_sizes(address, name, extent)
    split = as_digits(address, name, sizes)
    found: list[Fragment] = []
    for i, size in reversed(list(enumerate(sizes))):
        digit, part = coordinate(f"{name}{i}", size), split.part(f"{name}{i}")
        stride = part.terms[0][1] if part.terms else 0
        if part is not digit * stride:
            return None
        if found and stride == found[-1].stride * found[-1].count:
            found[-1] = Fragment(found[-1].stride, found[-1].count * size)
        else:
            found.append(Fragment(stride, size))
    return tuple(found)


@dataclasses.dataclass(frozen=True)
class Advance:
    """How a pointer moves from one step of the k loop to the next.

    Attributes:
        kind: "constant"; "periodic" if all lanes move together but not always by the same amount;
            "per-lane" if lanes move differently; "indirect" if the address is read from data.
        travelled: for the first two kinds, the distance from step 0, as a map of `step`.
        delta: the distance to the next step, as a map of `step` (and of `lane`, if per-lane).
    """

    kind: Literal["constant", "periodic", "per-lane", "indirect"]
    travelled: Index
    delta: Index

    def at(self, step: int, lane: int = 0) -> int:
        """The distance in elements from `step` to `step + 1`."""
        moved = substitute(self.delta, {"step": Index.of(step), "lane": Index.of(lane)})
        if moved.terms:
            raise ValueError(f"this advance is not one number: it is {moved}")
        return moved.offset

    def __str__(self) -> str:
        if self.kind == "constant":
            return f"{self.delta.offset} a step" if self.delta.offset else "does not move"
        if self.kind == "periodic":
            period = math.lcm(*(term.divisor for term in find(self.delta, Div)), 2)
            return ", ".join(str(self.at(step)) for step in range(min(period, 8))) + ", ..."
        return "different for each lane" if self.kind == "per-lane" else "read from an index"


@functools.lru_cache(maxsize=4096)
def advance(address: Index, extent: int, block_k: int) -> Advance:
    """The advance of a pointer to `address` in a loop that takes `block_k` of `extent` a step."""
    # One step to spare, so that the advance is also right in a loop of a single step.
    step = coordinate("step", -(-extent // block_k) + 1)
    moving = substitute(address, {"k": step * block_k + coordinate("lane", block_k)}).part("step")
    if any("step" in read.names for read in find(moving, Read)):
        return Advance("indirect", ZERO, ZERO)
    delta = substitute(moving, {"step": step + 1}) - moving
    if moving.names - {"step"}:
        return Advance("per-lane", ZERO, delta)
    travelled = moving - substitute(moving, {"step": ZERO})
    return Advance("periodic" if delta.terms else "constant", travelled, delta)
