"""What a block stores, and how XLA finishes what no single block can.

A block reduces its own tile and stores the partial result, and XLA reduces those. So does a block
with part of k. So results repeat bit for bit. Only a sum by key takes atomics, as under XLA.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax

from analysis.dtypes import I32, DType
from analysis.ir.gemm import Array, Result, Update
from analysis.ir.guard import ALWAYS, Guard, where
from analysis.ir.index import ZERO, Index, coordinate, flatten, substitute
from analysis.ir.nodes import Accumulator, Node, Position, RowSum, Statistic, holding, select
from analysis.ir.terms import Term, rewrite
from analysis.reasons import Refusal
from analysis.rules import reductions
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.program import Peer, Reduce, Store, row_sum
from pallas_kernels.tiling.reductions import TABLE, Reduction, identity
from pallas_kernels.tiling.schedule import LANES, Schedule, ceil_div
from pallas_kernels.tiling.split_k import SPLIT, linear_part
from pallas_kernels.tiling.tiler import Tiler, holds_runs

_LONG = 8  # Tiles along an axis.


@dataclasses.dataclass(frozen=True)
class _Partials:
    """How the partial results of a reduction lie in their buffer.

    Attributes:
        axis, run: a block reduces each `run` consecutive values along `axis`.
        factors: the buffer's axes, each a count and its stride in the result. XLA reduces those
            of stride 0.
        rows: if that axis is n, it then reduces so many rows of those results.
        address, guard: where a lane's partial result goes, and which lanes store one.
    """

    axis: str
    run: int
    factors: Sequence[tuple[int, int]]
    address: Index
    guard: Guard
    rows: int = 1


def _row_sum(term: Term) -> Term | None:
    return row_sum(term.number) if isinstance(term, RowSum) else None


class Outputs:
    """The stores of one block.

    `run(axis, size)` says how many consecutive lanes the emitter can reduce at once, of a run of
    `size` (None for the whole axis).

    Attributes:
        inputs, buffers: the types of the kernel's inputs and outputs.
        aliases: for each output that has the buffer of an input, that input.
        summed: the accumulators that add up over `r`, each with its term.
    """

    def __init__(
        self, schedule: Schedule, run: Callable[[str, int | None], int], native_fp8: bool = False
    ) -> None:
        self._schedule, self._run, self._tile = schedule, run, Tiler(schedule)
        self._fusion = fusion = schedule.fusion
        self.inputs = list(fusion.inputs)
        self.buffers: list[Array] = []
        self.aliases: dict[int, int] = {}
        self.stores: list[Store] = []
        self.summed: dict[Accumulator, Node] = {}
        self._partials: dict[tuple[Node, Index], int] = {}
        self._block = {"m": schedule.config.block_m, "n": schedule.config.block_n}
        self._inside = schedule.valid["m"] & schedule.valid["n"]
        results = self._tile(fusion.results, _row_sum)
        self._numerics = Numerics(results, native_fp8)
        if not holds_runs(fusion, schedule.config):
            raise Refusal(f"a {schedule.config} tile does not hold whole rows of its statistics")
        if schedule.config.split_k > 1 and SPLIT not in results[0].writes[0].address.names:
            self._finishers = [self._split(results[0])]
        else:
            self._finishers = [
                self._reduced(result, untiled) if result.reduction else self._plain(result)
                for result, untiled in zip(results, fusion.results, strict=True)
            ]

    def start(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The kernel's inputs, from the fusion's."""
        pairs = zip(inputs, self.inputs, strict=True)
        return [x if x.dtype == array.dtype else x.astype(array.dtype) for x, array in pairs]

    def finish(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        """The fusion's results, from the kernel's outputs."""
        return [finish(buffers) for finish in self._finishers]

    def _buffer(self, shape: tuple[int, ...], dtype: DType) -> int:
        self.buffers.append(Array(shape, dtype))
        return len(self.buffers) - 1

    def _store(
        self, buffer: int, address: Index, value: Node, guard: Guard, adds: bool = False
    ) -> None:
        address, guard = self._numerics.indices((address, guard))
        self.stores.append(Store(buffer, address, self._over_lanes(value), guard, adds))

    def _over_lanes(self, value: Node) -> Node:
        """`value` with each statistic as a reduction of the lanes that are inside the product."""

        @functools.cache
        def rule(term: Term) -> Node | None:
            if not isinstance(term, Statistic):
                return None
            terms, run = rewrite(term.value, rule), term.run
            if run == self._fusion.n:
                inside, run = holding(self._schedule.valid["n"]), self._block["n"]
                terms = select(inside, terms, identity(term.op, term.dtype))
            own = Reduce(term.dtype, term.op, terms, LANES["n"], run, run == self._block["n"])
            return own.apply(term.op, Peer(term.dtype, own)) if term.run > run else own

        return rewrite(value, rule) if self._fusion.runs else value

    def _plain(self, result: Result) -> Callable[..., jax.Array]:
        array, adds = result.array, isinstance(result, Update) and result.adds
        # Sums by key are kept in 32 bits until the last term has arrived.
        dtype = formats.register_type(array.dtype) if adds else array.dtype
        buffer = self._buffer(array.shape, dtype)
        if isinstance(result, Update):
            self.aliases[buffer], self.inputs[result.base] = result.base, self.buffers[buffer]
        for write in result.writes:
            value = (self._numerics.wide if adds else self._numerics.in_memory)(write.value)
            self._store(buffer, write.address, value, write.guard & self._inside, adds)
        return lambda buffers: buffers[buffer].astype(array.dtype)

    def _split(self, result: Result) -> Callable[..., jax.Array]:
        linear = linear_part(self._fusion)
        assert linear is not None
        splits, array, (write,) = self._schedule.config.split_k, result.array, result.writes
        value = self._numerics.wide(self._tile(linear))
        buffer = self._buffer((splits, *array.shape), value.dtype)
        address = coordinate(SPLIT, splits) * array.size + write.address
        self._store(buffer, address, value, write.guard & self._inside)
        return lambda buffers: buffers[buffer].sum(0, dtype=value.dtype).astype(array.dtype)

    def _reduced(self, result: Result, untiled: Result) -> Callable[..., jax.Array]:
        (write,), reduction = result.writes, TABLE[str(result.reduction)]
        value = (self._numerics.exact if reduction.rounds else self._numerics.wide)(write.value)
        if self._fusion.r > 1:
            total = Accumulator(value.dtype, self._fusion.products + len(self.summed))
            self.summed[total], value = self._over_lanes(value), total
        partials = self._lay_out(untiled.writes[0].address)
        lane, run = LANES[partials.axis], partials.run
        is_final = result.reduction == "reduce_sum" and all(s for _, s in partials.factors)

        def parts(counted: Guard) -> list[Node]:
            def over_tile(op: str, x: Node) -> Node:
                x = select(holding(write.guard & counted), x, identity(op, x.dtype))
                whole = run == self._block[partials.axis]
                x = Reduce(x.dtype, op, x, lane, run, whole) if run > 1 else x
                if (rows := partials.rows) == 1:
                    return x
                x = select(holding(self._schedule.valid["m"]), x, identity(op, x.dtype))
                return Reduce(x.dtype, op, x, LANES["m"], rows, rows == self._block["m"])

            started = reduction.start(over_tile, value, Position(I32, result.position or ZERO))
            return [formats.cast(started[0], result.array.dtype)] if is_final else started

        cases = self._edge_cases(partials.axis, run)
        guards = [partials.guard & tiles for tiles in cases]
        size = math.prod(count for count, _ in partials.factors)
        buffers = [
            self._partial(dict(zip(guards, values, strict=True)), partials.address, size)
            for values in zip(*map(parts, cases.values()), strict=True)
        ]
        return lambda outputs: _finish(
            reduction, result.array, partials.factors, [outputs[b] for b in buffers]
        )

    def _lay_out(self, address: Index) -> _Partials:
        """Chooses the longest run to reduce in a block, for a result at `address`."""
        fusion = self._fusion
        names = fusion.tile_axes
        extents = {name: fusion.extents[name] for name in names}
        layout = reductions.layout(address, extents)
        assert layout is not None
        digits = {name: [(f.count, f.stride) for f in reversed(layout[name])] for name in names}
        runs = dict.fromkeys("nm", 1)
        for name in (name for name in runs if digits[name] and not digits[name][-1][1]):
            size = digits[name][-1][0]
            runs[name] = self._run(name, None if size == extents[name] else size)
        axis = "n" if runs["n"] >= min(runs["m"], self._block["n"]) else "m"
        if runs["n"] < self._block["n"]:  # Only whole rows go on to be reduced with each other.
            runs["m" if axis == "n" else "n"] = 1

        guard, at = self._inside, dict(self._schedule.at)
        for name, run in runs.items():
            if run > 1:
                digits[name][-1] = ceil_div(digits[name][-1][0], run), 0
                extents[name] = ceil_div(extents[name], run)
                guard &= where([-(at[name] % run)])
                at[name] //= run
            if run == self._block[name]:
                guard = substitute(guard, {LANES[name]: ZERO})
        run, rows = runs[axis], runs["m"] if axis == "n" else 1
        # The axis that is not reduced comes last, so that neighbouring lanes store neighbours.
        # Finished runs go straight to their places along a row, or XLA would have to move them.
        kept = [stride for count, stride in digits["n"] if count > 1]
        is_turned = axis == "n" and run > 1 and not (all(kept) and 1 in kept)
        order = [*names[:-2], *("nm" if is_turned else "mn")]
        place = flatten([at[name] for name in order], [extents[name] for name in order])
        return _Partials(axis, run, [d for name in order for d in digits[name]], place, guard, rows)

    def _edge_cases(self, axis: str, run: int) -> dict[Guard, Guard]:
        """Kinds of tile, each with the lanes that count in a reduction along `axis`.

        Leaving out the lanes past the edge takes an instruction for each element. If the epilogue
        does nothing but reduce along a long axis, only the tile at the edge pays for that.
        """
        is_ragged = self._fusion.partition is not None and self._fusion.partition.axis == axis
        if run == 1 or (self._fusion.extents[axis] % run == 0 and not is_ragged):
            return {ALWAYS: ALWAYS}  # No run straddles the edge, and those past it are not stored.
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
    reduction: Reduction,
    array: Array,
    factors: Sequence[tuple[int, int]],
    parts: Sequence[jax.Array],
) -> jax.Array:
    """Reduces partial results, whose axes are `factors`, over those of stride 0."""
    shaped = [part.reshape([count for count, _ in factors]) for part in parts]
    axes = tuple(d for d, (_, stride) in enumerate(factors) if not stride)
    result = reduction.combine(shaped, axes)[reduction.finish]
    strides = [stride for _, stride in factors if stride]
    order = sorted(range(len(strides)), key=lambda d: -strides[d])
    return result.transpose(order).reshape(array.shape).astype(array.dtype)
