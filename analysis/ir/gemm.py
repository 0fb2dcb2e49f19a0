"""`GemmFusion`: all that one kernel computes, as a frozen value.

Its coordinates are `b` (batch), `m`, `n` and `k`, with `g` for the component of a ragged product
and `r` for a batch axis that the kernel sums over. Two layers that compute the same thing on arrays
of the same types are equal fusions, and share a kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from analysis import dtypes
from analysis.dtypes import DType
from analysis.ir.guard import Guard
from analysis.ir.index import Index, coordinate, substitute
from analysis.ir.nodes import Load, Node, Statistic
from analysis.ir.terms import find, fingerprint


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * dtypes.bits(self.dtype) // 8)

    def __str__(self) -> str:
        return dtypes.spell(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class Loop:
    """A stretch of k. Accumulator `i` gains `lhs[i] * rhs[i]` at each of `extent` values."""

    extent: int
    lhs: tuple[Node, ...]
    rhs: tuple[Node, ...]

    @property
    def row_terms(self) -> tuple[Node, ...]:
        return ()


@dataclasses.dataclass(frozen=True)
class SummingLoop(Loop):
    """A loop in which `RowSum` number `i` also gains `terms[i]`, made of what `lhs` reads."""

    terms: tuple[Node, ...]

    @property
    def row_terms(self) -> tuple[Node, ...]:
        return self.terms


@dataclasses.dataclass(frozen=True)
class Write:
    """Puts `value` at `address` of a result, at the coordinates where `guard` holds."""

    value: Node
    address: Index
    guard: Guard


@dataclasses.dataclass(frozen=True)
class Result:
    """An array that the kernel makes.

    With a `reduction` (a primitive's name), the values written to one address are reduced, and
    `position` is each value's place along the axis of an argmax or argmin.
    """

    array: Array
    writes: tuple[Write, ...]
    reduction: str | None = None
    position: Index | None = None

    @property
    def nbytes(self) -> int:
        """What the kernel writes of it."""
        return self.array.nbytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update(Result):
    """A result in the buffer of input `base`. What no write reaches keeps its value.

    The writes bring `elements` values. If they `add` to what is there, several may have one
    address, and their order is not fixed.
    """

    base: int
    elements: int
    adds: bool = False

    @property
    def nbytes(self) -> int:
        return self.elements * self.array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Partition:
    """Cuts one axis into `groups` components whose extents are data.

    Input `array` holds rows of extents, or of running offsets if `cumulative`. `row` says which of
    them applies to a batch coordinate.
    """

    axis: str
    groups: int
    array: int
    cumulative: bool
    row: Index


@dataclasses.dataclass(frozen=True)
class GemmFusion:
    """A product, or several that share an operand, with its prologues and its epilogue.

    Attributes:
        loops: the stretches of k. Operands have the type that the tensor cores take. With none,
            the kernel is an epilogue alone.
        exact: f32 operands are multiplied in full, not as TF32.
    """

    inputs: tuple[Array, ...]
    b: int
    m: int
    n: int
    loops: tuple[Loop, ...]
    results: tuple[Result, ...]
    accumulator: DType
    exact: bool = False
    partition: Partition | None = None
    r: int = 1

    @functools.cached_property
    def k(self) -> int:
        return sum(loop.extent for loop in self.loops)

    @functools.cached_property
    def products(self) -> int:
        return len(self.loops[0].lhs) if self.loops else 0

    @functools.cached_property
    def operand_type(self) -> DType:
        return self.loops[0].lhs[0].dtype if self.loops else self.accumulator

    @property
    def sums_rows(self) -> bool:
        """Whether a block needs all of k, with the operands as they stand."""
        return any(loop.row_terms for loop in self.loops)

    @property
    def updates(self) -> list[Update]:
        return [result for result in self.results if isinstance(result, Update)]

    @functools.cached_property
    def runs(self) -> frozenset[tuple[str, int]]:
        """The axis and the length of the runs that its statistics are taken over."""
        found = find(self.results, Statistic)
        return frozenset((name, node.run) for node in found for name in node.along.names)

    @property
    def flops(self) -> int:
        return 2 * self.b * self.r * self.m * self.n * self.k * self.products

    @property
    def extents(self) -> dict[str, int]:
        """The extent of every coordinate but k."""
        groups = self.partition.groups if self.partition else 1
        return {"b": self.b, "r": self.r, "g": groups, "m": self.m, "n": self.n}

    @property
    def tile_axes(self) -> str:
        """The coordinates that tell the elements of a product apart."""
        return "bgmn" if self.partition and self.partition.axis == "k" else "bmn"

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(self)

    def __hash__(self) -> int:
        return hash(self.digest)

    def operands(self, side: str) -> tuple[Node, ...]:
        """The distinct operands on side "lhs" or "rhs"."""
        return tuple(dict.fromkeys(node for loop in self.loops for node in getattr(loop, side)))

    def bytes_read(self, roots: Sequence[object]) -> int:
        """The least traffic that the loads under `roots` cause: each element once."""
        spans = {**self.extents, "k": max((loop.extent for loop in self.loops), default=0)}
        elements: dict[int, int] = {}
        for load in find(tuple(roots), Load):
            reach = math.prod(spans[name] for name in load.address.names)
            elements[load.array] = elements.get(load.array, 0) + reach
        return sum(
            min(count, self.inputs[i].size) * dtypes.bits(self.inputs[i].dtype) // 8
            for i, count in elements.items()
        )

    @functools.cached_property
    def flat(self) -> GemmFusion:
        """The same computation on arrays of one axis, which is all that its addresses know."""

        def flatten(array: Array) -> Array:
            return Array((array.size,), array.dtype)

        results = tuple(dataclasses.replace(r, array=flatten(r.array)) for r in self.results)
        return dataclasses.replace(self, inputs=tuple(map(flatten, self.inputs)), results=results)

    @functools.cached_property
    def transposed(self) -> GemmFusion:
        """The same computation with the operands swapped, and m and n with them."""
        assert not self.sums_rows
        swap = {"m": coordinate("n", self.m), "n": coordinate("m", self.n)}
        loops, results = substitute((self.loops, self.results), swap)
        partition = self.partition
        if partition and partition.axis != "k":
            partition = dataclasses.replace(partition, axis="n" if partition.axis == "m" else "m")
        return dataclasses.replace(
            self,
            m=self.n,
            n=self.m,
            loops=tuple(Loop(loop.extent, loop.rhs, loop.lhs) for loop in loops),
            results=results,
            partition=partition,
        )
