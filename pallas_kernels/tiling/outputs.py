"""What a block stores, and how XLA finishes what no single block can.

A block reduces its own tile and stores the partial result, and XLA reduces those. So does a block
with part of k. There are no atomics: results repeat bit for bit.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import F32, I32, DType
from analysis.ir.gemm import Array, GemmFusion, Result
from analysis.ir.guard import ALWAYS, NEVER, Guard, where
from analysis.ir.index import ZERO, Index, coordinate, flatten, substitute
from analysis.ir.nodes import Accumulator, Apply, Node, Position, constant, holding, select
from analysis.reasons import Refusal
from analysis.rules import reductions
from analysis.rules.elementwise import quick_exp
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.schedule import LANES, Schedule, ceil_div
from pallas_kernels.tiling.tiler import Tiler, lanes_of

_NO_POSITION = 2**31 - 1
_LONG = 8  # Tiles along an axis.


class Reduce(Node):
    """`op` over each run of `run` consecutive values of a lane, known to every lane of the run."""

    op: str
    value: Node
    lane: str
    run: int
    whole: bool  # The run is the whole tile, so the result does not vary with the lane.

    @functools.cached_property
    def names(self) -> frozenset[str]:
        names = self.value.names - {"accumulator"} | {"i", "j"}
        return names - {self.lane} if self.whole else names


@dataclasses.dataclass(frozen=True)
class Store:
    """Puts `value`, which has its memory type, in output number `buffer` where `guard` holds."""

    buffer: int
    address: Index
    value: Node
    guard: Guard


def linear_part(fusion: GemmFusion) -> Node | None:
    """What a block with part of k stores, if sums of that give the fusion's only result."""
    (result, *others), casts = fusion.results, 0
    if others or result.reduction or len(result.writes) > 1 or len(fusion.loops) > 1:
        return None
    node = result.writes[0].value
    while isinstance(node, Apply) and node.op in ("stored", "product", "convert"):
        casts += node.op == "convert"
        node = node.args[0]
    factor = node
    while (
        isinstance(factor, Apply)
        and factor.op == "mul"
        and "accumulator" not in factor.args[1].names
    ):
        factor = factor.args[0]
    same_kind = dtypes.is_float(result.array.dtype) == dtypes.is_float(node.dtype)
    plain = casts <= 1 and same_kind and dtypes.bits(result.array.dtype) >= 16
    return (
        node if plain and isinstance(factor, Accumulator) and node.dtype == factor.dtype else None
    )


def _identity(op: str, dtype: DType) -> Node:
    lo, hi = (-math.inf, math.inf) if dtype == F32 else dtypes.limits(dtype)
    return constant({"add": 0, "max": lo, "min": hi}[op], dtype)


class Outputs:
    """The stores of one block.

    `run(axis, size)` says how many consecutive lanes the emitter can reduce at once, of a run of
    `size` (None for the whole axis).

    Attributes:
        buffers: the kernel's outputs.
        summed: values to add up over `r`. Stores know sum `i` as accumulator `products + i`.
    """

    def __init__(
        self, schedule: Schedule, run: Callable[[str, int | None], int], native_fp8: bool = False
    ) -> None:
        self._schedule, self._run, self._tile = schedule, run, Tiler(schedule)
        self._fusion = fusion = schedule.fusion
        self.buffers: list[Array] = []
        self.stores: list[Store] = []
        self.summed: list[Node] = []
        self._partials: dict[tuple[Node, Index], int] = {}
        self._block = {"m": schedule.config.block_m, "n": schedule.config.block_n}
        self._inside = schedule.valid["m"] & schedule.valid["n"]
        results = self._tile(fusion.results)
        self._numerics = Numerics(results, native_fp8)
        if schedule.config.split_k > 1:
            self._finishers = [self._split(results[0])]
        else:
            self._finishers = [
                self._reduced(result, untiled) if result.reduction else self._plain(result)
                for result, untiled in zip(results, fusion.results, strict=True)
            ]

    @functools.cached_property
    def branches(self) -> dict[Guard, list[Store]]:
        """The stores, under the part of their guards that is the same for a whole tile.

        A piece of the product that lies outside a tile is then not even computed.
        """
        found: dict[Guard, list[Store]] = {}
        for store in (store for store in self.stores if store.guard is not NEVER):
            uniform = Guard(tuple(c for c in store.guard.conditions if not lanes_of(c)))
            masked = Guard(tuple(c for c in store.guard.conditions if lanes_of(c)))
            found.setdefault(uniform, []).append(dataclasses.replace(store, guard=masked))
        return found

    def finish(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        """The fusion's results, from the kernel's outputs."""
        return [finish(buffers) for finish in self._finishers]

    def _buffer(self, shape: tuple[int, ...], dtype: DType) -> int:
        self.buffers.append(Array(shape, dtype))
        return len(self.buffers) - 1

    def _store(self, buffer: int, address: Index, value: Node, guard: Guard) -> None:
        address, guard = self._numerics.indices((address, guard))
        self.stores.append(Store(buffer, address, value, guard))

    def _plain(self, result: Result) -> Callable[..., jax.Array]:
        buffer = self._buffer(result.array.shape, result.array.dtype)
        for write in result.writes:
            value = self._numerics.in_memory(write.value)
            self._store(buffer, write.address, value, write.guard & self._inside)
        return lambda buffers: buffers[buffer]

    def _split(self, result: Result) -> Callable[..., jax.Array]:
        if (linear := linear_part(self._fusion)) is None:
            raise Refusal("k cannot be split under an epilogue that needs the whole sum")
        splits, array, (write,) = self._schedule.config.split_k, result.array, result.writes
        value = self._numerics.wide(self._tile(linear))
        buffer = self._buffer((splits, *array.shape), value.dtype)
        address = coordinate("split", splits) * array.size + write.address
        self._store(buffer, address, value, write.guard & self._inside)
        return lambda buffers: buffers[buffer].sum(0, dtype=value.dtype).astype(array.dtype)

    def _reduced(self, result: Result, untiled: Result) -> Callable[..., jax.Array]:
        fusion, (write,), kind = self._fusion, result.writes, str(result.reduction)
        op = reductions.KINDS[kind]
        value = (
            self._numerics.exact(write.value) if op != "add" else self._numerics.wide(write.value)
        )
        if fusion.r > 1:
            self.summed.append(value)
            value = Accumulator(value.dtype, fusion.products + len(self.summed) - 1)
        names = "bgmn" if fusion.partition and fusion.partition.axis == "k" else "bmn"
        extents = {name: fusion.extents[name] for name in names}
        layout = reductions.layout(untiled.writes[0].address, extents)
        assert layout is not None
        digits = {name: [(f.count, f.stride) for f in reversed(layout[name])] for name in names}

        axis, run = "n", 1
        for name in "mn":
            if digits[name] and not digits[name][-1][1]:
                size = digits[name][-1][0]
                if (longest := self._run(name, None if size == extents[name] else size)) >= run:
                    axis, run = name, longest
        if run > 1:
            digits[axis][-1] = ceil_div(digits[axis][-1][0], run), 0
            extents[axis] = ceil_div(extents[axis], run)
        lane = LANES[axis]
        whole = run == self._block[axis]
        order = [*names[:-2], *("nm" if axis == "n" and run > 1 else "mn")]
        at = {**self._schedule.at, axis: self._schedule.at[axis] // run}
        address = flatten([at[name] for name in order], [extents[name] for name in order])
        guard = (
            self._inside & where([-(self._schedule.at[axis] % run)]) if run > 1 else self._inside
        )
        if whole:
            guard = substitute(guard, {lane: ZERO})
        factors = [digit for name in order for digit in digits[name]]

        def parts(counted: Guard) -> list[Node]:
            def reduce(op: str, x: Node) -> Node:
                x = select(holding(write.guard & counted), x, _identity(op, x.dtype))
                return Reduce(x.dtype, op, x, lane, run, whole) if run > 1 else x

            first = reduce(op, value)
            if kind == "exp_sum":
                shift = select(first.apply("abs").compare("lt", math.inf), first, 0)
                return [first, reduce("add", quick_exp(value - shift))]
            if result.position is not None:
                found = value.compare("eq", first) | value.compare("ne", value)
                position = select(found, Position(I32, result.position), _NO_POSITION)
                return [first, reduce("min", position)]
            is_final = kind == "reduce_sum" and all(stride for _, stride in factors)
            return [formats.cast(first, result.array.dtype) if is_final else first]

        cases = self._edge_cases(axis) if run > 1 else {ALWAYS: ALWAYS}
        guards, size = [guard & tiles for tiles in cases], math.prod(n for n, _ in factors)
        buffers = [
            self._partial(dict(zip(guards, values, strict=True)), address, size)
            for values in zip(*map(parts, cases.values()), strict=True)
        ]
        return lambda outputs: _finish(kind, result.array, factors, [outputs[b] for b in buffers])

    def _edge_cases(self, axis: str) -> dict[Guard, Guard]:
        """Kinds of tile, each with the lanes that count in a reduction along `axis`.

        Leaving out the lanes past the edge takes an instruction for each element. If the epilogue
        does nothing but reduce along a long axis, only the tile at the edge pays for that.
        """
        valid, results, block = self._schedule.valid[axis], self._fusion.results, self._block[axis]
        places = {(result.reduction is None, result.writes[0].address) for result in results}
        if valid is ALWAYS or len(places) > 1 or self._fusion.extents[axis] < _LONG * block:
            return {ALWAYS: valid}
        inner = substitute(valid, {LANES[axis]: Index.of(block - 1)})
        (condition,) = inner.conditions
        return {inner: ALWAYS, where([-1 - condition]): valid}

    def _partial(self, values: Mapping[Guard, Node], address: Index, size: int) -> int:
        """The buffer of a partial result. One maximum serves both `max` and `exp_sum`."""
        first = next(iter(values.values()))
        if (first, address) not in self._partials:
            self._partials[first, address] = buffer = self._buffer((size,), first.dtype)
            for guard, value in values.items():
                self._store(buffer, address, value, guard)
        return self._partials[first, address]


def _finish(
    kind: str, array: Array, factors: Sequence[tuple[int, int]], parts: Sequence[jax.Array]
) -> jax.Array:
    """Reduces partial results, whose axes are `factors`, over those of stride 0."""
    first, *rest = (part.reshape([count for count, _ in factors]) for part in parts)
    axes = tuple(d for d, (_, stride) in enumerate(factors) if not stride)
    reducers: Mapping[str, Any] = {
        "add": lax.reduce_sum,
        "max": lax.reduce_max,
        "min": lax.reduce_min,
    }
    result = reducers[reductions.KINDS[kind]](first, axes)
    if kind == "exp_sum":
        shift = reductions.finite_or_zero(jnp.expand_dims(result, axes))
        # A tile of only minus infinity has a sum of zero, which no factor may turn into NaN.
        scale = jnp.exp(
            jnp.where(first == -jnp.inf, -jnp.inf, reductions.finite_or_zero(first) - shift)
        )
        result = lax.reduce_sum(rest[0] * scale, axes)
    elif rest:
        found = (first == jnp.expand_dims(result, axes)) | (first != first)
        result = lax.reduce_min(jnp.where(found, rest[0], _NO_POSITION), axes)
    strides = [stride for _, stride in factors if stride]
    order = sorted(range(len(strides)), key=lambda d: -strides[d])
    return result.transpose(order).reshape(array.shape).astype(array.dtype)


def store_lanes(store: Store) -> frozenset[str]:
    return lanes_of(store.value) | lanes_of(store.address) | lanes_of(store.guard)
