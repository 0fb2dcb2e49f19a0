"""Follows a product downstream, to learn where each of its elements goes and what it becomes.

A value is known as pieces. A piece says: at the kernel's coordinates where `guard` holds, the
element at `at` is `node`. A slice adds a guard; a concatenation collects pieces.

Elementwise work needs its operands in one thread at one time. `silu(y[:, :h]) * y[:, h:]` pairs
columns that are h apart, so the kernel's n axis is *folded*: it covers h columns, with one
accumulator for column n and another for column n + h. Interleaved pieces and rotary embeddings are
folds of other distances.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence

from analysis.grow import limits
from analysis.grow.reader import Reader, apply, operand_coordinates, rounded
from analysis.grow.site import Site
from analysis.ir.guard import ALWAYS, NEVER, Guard
from analysis.ir.index import ZERO, Index, coordinate, flatten, substitute
from analysis.ir.nodes import Node, constant
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import movement, reductions
from analysis.rules.movement import Coordinates

_MAX_PIECES = 64


@dataclasses.dataclass(frozen=True)
class Piece:
    guard: Guard
    at: Coordinates
    node: Node


@dataclasses.dataclass(frozen=True)
class Fold:
    """Takes an axis `count` elements at a time, `distance` apart."""

    distance: int = 1
    count: int = 1

    def extent(self, whole: int) -> int:
        return -(-whole // (self.distance * self.count)) * self.distance

    def unfold(self, at: Index, which: int) -> Index:
        """The product's coordinate for accumulator `which` at the kernel's coordinate `at`."""
        return (at // self.distance * self.count + which) * self.distance + at % self.distance

    @staticmethod
    def joining(groups: Sequence[Sequence[int]]) -> Fold | None:
        """The smallest fold under which the coordinates of each group are taken together."""
        distance = math.gcd(*(c - min(group) for group in groups for c in group))
        if distance == 0:
            return Fold()
        for count in range(2, limits.ACCUMULATORS + 1):
            if all(len({c // (distance * count) for c in group}) == 1 for group in groups):
                return Fold(distance, count)
        return None


class Misaligned(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "it combines elements of the product that no tile holds together",
            "combine equal pieces of one axis",
        )


class Epilogue:
    """The pieces of every value downstream of `seeds`.

    Values in `exact` are rounded to their type before anything uses them.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        seeds: Mapping[Value, Sequence[Piece]],
        extents: Mapping[str, int],
        read: Reader,
        exact: Container[Value] = (),
        ragged: str | None = None,
    ) -> None:
        self._extents, self._read, self._exact, self._ragged = extents, read, exact, ragged
        self._wide = {name: coordinate(name, extent) for name, extent in extents.items()}
        self.pieces: dict[Value, Sequence[Piece]] = {}
        self.absorbed: list[Op] = []
        self.stops: dict[Op, Refusal] = {}
        for value, pieces in seeds.items():
            self._record(value, pieces)
        outside: set[Value] = set()
        for op in ops:
            try:
                if outside.isdisjoint(op.inputs):
                    self._record(op.output, self._follow(op))
                    self.absorbed.append(op)
                    continue
            except Refusal as refusal:
                self.stops[op] = refusal
            outside.add(op.output)

    def _record(self, value: Value, pieces: Sequence[Piece]) -> None:
        if value in self._exact and not (value.op and value.op.name in reductions.KINDS):
            pieces = [Piece(p.guard, p.at, rounded(p.node)) for p in pieces]
        self.pieces[value] = pieces

    def _follow(self, op: Op) -> Sequence[Piece]:
        if op.name in reductions.KINDS:
            return self._reduce(op)
        return self._move(op) if op.name in movement.PUSH else self._combine(op)

    def _move(self, op: Op) -> Sequence[Piece]:
        moved = []
        for operand, value in enumerate(op.inputs):
            for piece in self.pieces.get(value, ()):
                at, kept = movement.PUSH[op.name](op, operand, piece.at)
                if kept is ALWAYS:
                    moved.append(Piece(piece.guard, at, piece.node))
                elif (guard := piece.guard & substitute(kept, self._wide)) is not NEVER:
                    moved.append(Piece(guard, substitute(at, guard.narrowed()), piece.node))
        if len(moved) > _MAX_PIECES:
            raise Refusal(f"it would cut the product into {len(moved)} pieces")
        return moved

    def _combine(self, op: Op) -> Sequence[Piece]:
        found = {
            value: {(piece.guard, piece.at): piece.node for piece in self.pieces[value]}
            for value in op.inputs
            if value in self.pieces
        }
        if any(value.shape != op.output.shape for value in found):
            raise Refusal("it broadcasts the product")
        places = next(iter(found.values()))
        if any(nodes.keys() != places.keys() for nodes in found.values()):
            raise Misaligned

        def operand(value: Value, guard: Guard, at: Coordinates) -> Node:
            if value in found:
                return found[value][guard, at]
            return self._read(value, operand_coordinates(value, at))

        return [
            Piece(guard, at, apply(op, [operand(value, guard, at) for value in op.inputs]))
            for guard, at in places
        ]

    def _reduce(self, op: Op) -> Sequence[Piece]:
        """One piece, whose coordinates are those of the result and then of the reduced axes."""
        piece, *others = self.pieces[op.inputs[0]]
        at, axes = substitute(piece.at, self._wide), op.params["axes"]
        kept = tuple(c for d, c in enumerate(at) if d not in axes)
        address = flatten(kept, op.output.shape)
        layout = reductions.layout(address, self._extents)
        if others or layout is None or not address.names.isdisjoint(piece.guard.names):
            raise Refusal("its operand is not the product with whole axes regrouped")
        if self._ragged in layout and not all(part.stride for part in layout[self._ragged]):
            raise Refusal("it reduces over the ragged axis")
        return [Piece(piece.guard, (*kept, *(at[d] for d in axes)), piece.node)]


def first_elements(site: Site, op: Op) -> list[tuple[Index, ...]]:
    """The elements of the products that the first element of the result of `op` is made from."""
    results = {product.output for product in site.products}
    found: list[tuple[Index, ...]] = []

    class Probe(Reader):
        def _define(self, value: Value, at: Coordinates) -> Node:
            if value in results:
                found.append(at)
                return constant(0, value.dtype)
            return super()._define(value, at)

    Probe(site.downstream, lambda value: 0)(op.output, (ZERO,) * len(op.output.shape))
    return found
