"""Follows a product downstream, to learn where each of its elements goes and what it becomes.

A value is known as pieces. A slice adds a guard to each; a concatenation collects them.

Elementwise work needs its operands in one thread at one time. `silu(y[:, :h]) * y[:, h:]` pairs
columns that are h apart, so the kernel's n axis is *folded*: it covers h columns, with one
accumulator for column n and another for column n + h. Interleaved pieces and rotary embeddings are
folds of other distances.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Container, Mapping, Sequence

from analysis.grow import limits, statistics
from analysis.grow.downstream import LATE
from analysis.grow.piece import Piece
from analysis.grow.reader import Reader, apply, operand_coordinates, rounded
from analysis.grow.site import Site
from analysis.ir.guard import ALWAYS, NEVER, Guard
from analysis.ir.index import ZERO, Index, coordinate, flatten, substitute
from analysis.ir.nodes import Node, constant
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import movement, reductions, support, updates
from analysis.rules.movement import Coordinates

_MAX_PIECES = 64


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

    Values in `exact` are rounded to their type before anything uses them. The reductions in
    `in_tile` are taken within a tile where that can be, so that the epilogue goes on past them.

    Attributes:
        finished: the values that exist only once the kernel has ended.
        rows: statistics, and what is made of them alone, each with the guard of one place a row.
        spread: broadcasts of those, which have no pieces.
        met: the reductions whose statistics meet the product's elements again.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        seeds: Mapping[Value, Sequence[Piece]],
        extents: Mapping[str, int],
        read: Reader,
        exact: Container[Value] = (),
        ragged: str | None = None,
        in_tile: Container[Op] = (),
    ) -> None:
        self._extents, self._read, self._exact, self._ragged = extents, read, exact, ragged
        self._wide = {name: coordinate(name, extent) for name, extent in extents.items()}
        self.pieces: dict[Value, Sequence[Piece]] = {}
        self.absorbed: list[Op] = []
        self.stops: dict[Op, Refusal] = {}
        self.finished: set[Value] = set()
        self.rows: dict[Value, Guard] = {}
        self.spread: set[Value] = set()
        self.met: set[Op] = set()
        self._in_tile = in_tile
        self._pulled: dict[tuple[Value, Guard, Coordinates], Node] = {}
        self._origins: dict[Value, set[Op]] = {}  # The reductions that each of `rows` comes from.
        for value, pieces in seeds.items():
            self._record(value, pieces)
        outside: set[Value] = set()
        for op in ops:
            try:
                if outside.isdisjoint(op.inputs):
                    self._follow(op)
                    self.absorbed.append(op)
                    continue
            except Refusal as refusal:
                self.stops[op] = refusal
            outside.add(op.output)

    def _record(self, value: Value, pieces: Sequence[Piece]) -> None:
        if value in self._exact and value not in self.finished:
            pieces = [Piece(p.guard, p.at, rounded(p.node)) for p in pieces]
        self.pieces[value] = pieces

    def _follow(self, op: Op) -> None:
        held = [value for value in op.inputs if value in self.pieces or value in self.spread]
        if not self.finished.isdisjoint(held):
            raise Refusal(LATE)
        if all(value in self.rows or value in self.spread for value in held):
            self._follow_rows(op, held)
        elif op.name in support.RECOMPUTABLE:
            self._record(op.output, self._push(op))
        elif op in self._in_tile and (found := self._statistic(op)):
            pieces, self.rows[op.output] = found
            self._origins[op.output] = {op}
            self._record(op.output, pieces)
        else:
            pieces = self._update(op) if op.name in updates.NAMES else self._reduce(op)
            self.finished.add(op.output)
            self._record(op.output, pieces)

    def _push(self, op: Op) -> list[Piece]:
        if op.name not in movement.PULL:
            return self._combine(op)
        if len(op.inputs) > 1 and any(v in self.rows or v in self.spread for v in op.inputs):
            raise Refusal("it joins a statistic to other arrays")
        return self._move(op)

    def _statistic(self, op: Op) -> tuple[list[Piece], Guard] | None:
        return statistics.in_tile(op, self.pieces[op.inputs[0]], self._extents, self._ragged)

    def _follow_rows(self, op: Op, held: Sequence[Value]) -> None:
        if op.name not in support.RECOMPUTABLE:
            raise Refusal("it reads only statistics, which are small enough to leave to XLA")
        if any(value in self.spread or value.size < op.output.size for value in held):
            self.spread.add(op.output)
            return
        if len({self.rows[value] for value in held}) > 1:
            raise Refusal("it combines statistics of rows of different lengths")
        self._record(op.output, self._push(op))
        self.rows[op.output] = self.rows[held[0]]
        self._origins[op.output] = {origin for value in held for origin in self._origins[value]}

    def _pull(self, guard: Guard, value: Value, at: Coordinates) -> Node:
        """The element `at` of a value that is no piece of the product, where `guard` holds."""
        if (value, guard, at) not in self._pulled:
            self._pulled[value, guard, at] = self._define(guard, value, at)
        return self._pulled[value, guard, at]

    def _define(self, guard: Guard, value: Value, at: Coordinates) -> Node:
        if value in self.spread and (op := value.op):
            pull = functools.partial(self._pull, guard)
            if op.name in movement.PULL:
                return movement.PULL[op.name](op, at, pull)
            node = apply(op, [pull(v, operand_coordinates(v, at)) for v in op.inputs])
            return rounded(node) if value in self._exact else node
        if value not in self.rows:
            return self._read(value, at)
        wanted = substitute(at, self._wide)
        for piece in self.pieces[value]:
            if guard & piece.guard is guard and substitute(piece.at, self._wide) == wanted:
                self.met |= self._origins[value]
                return piece.node
        raise Refusal("it needs a statistic of other elements than those of its own row")

    def _move(self, op: Op) -> list[Piece]:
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

    def _combine(self, op: Op) -> list[Piece]:
        pushed = [value for value in op.inputs if value in self.pieces]
        found = {
            value: {(piece.guard, piece.at): piece.node for piece in self.pieces[value]}
            for value in [value for value in pushed if value not in self.rows] or pushed
        }
        if any(value.shape != op.output.shape for value in found):
            raise Refusal("it broadcasts the product")
        places = next(iter(found.values()))
        if any(nodes.keys() != places.keys() for nodes in found.values()):
            raise Misaligned

        def operand(value: Value, guard: Guard, at: Coordinates) -> Node:
            if value in found:
                return found[value][guard, at]
            return self._pull(guard, value, operand_coordinates(value, at))

        return [
            Piece(guard, at, apply(op, [operand(value, guard, at) for value in op.inputs]))
            for guard, at in places
        ]

    def _update(self, op: Op) -> list[Piece]:
        placed = []
        for piece in self.pieces[updates.update(op)]:
            at, kept = updates.push(op, piece.at, self._read)
            placed.append(Piece(piece.guard & kept, at, piece.node))
        return placed

    def _reduce(self, op: Op) -> list[Piece]:
        """One piece, whose coordinates are those of the result and then of the reduced axes."""
        piece, *others = self.pieces[op.inputs[0]]
        at, axes = substitute(piece.at, self._wide), op.params["axes"]
        kept = tuple(c for d, c in enumerate(at) if d not in axes)
        address = flatten(kept, op.output.shape)
        layout = reductions.layout(address, self._extents)
        if others:
            raise Refusal("it reduces several pieces of the product that have been joined")
        if layout is None or not address.names.isdisjoint(piece.guard.names):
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

    plain = {op for op in site.downstream if op.name in support.RECOMPUTABLE}
    Probe(plain, lambda value: 0)(op.output, (ZERO,) * len(op.output.shape))
    return found
