"""Made-up arrays for an excerpt's inputs, which cost about what real ones would.

Zeros would not do: they draw less power, send every gather to one row and leave every component of
a ragged product empty. So each input is drawn for the use that the excerpt makes of it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.program.graph import Op, Value
from analysis.rules import products, support
from fusion.trials.excerpt import Excerpt

_WANT_POSITIVE = frozenset({"sqrt", "rsqrt", "log", "log1p", "pow"})
_ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_SEGMENTS = 8  # Of an array of identifiers, such as the documents of a packed sequence.
_SEQUENCE = 64  # An axis at least this long is taken for positions, and a shorter one for a batch.

type _Use = tuple[Op, int]


def _bits(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """A hash of each element's position. It compiles far faster than `jax.random`."""
    x = jnp.broadcast_to(seed * np.uint32(0x632BE5AB), shape)
    for axis in range(len(shape)):
        x = x * np.uint32(0x9E3779B1) + lax.broadcasted_iota(np.uint32, shape, axis)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(factor)
    return x ^ (x >> 16)


def _bell(bits: jax.Array) -> jax.Array:
    """The sum of two uniform halves, with mean 0 and variance 1."""
    return ((bits >> 16) + (bits & 0xFFFF)).astype(jnp.float32) * (6**0.5 / 65535) - 6**0.5


def _below(bits: jax.Array, bound: int) -> jax.Array:
    return bits % np.uint32(max(bound, 1))


def _ramp(shape: tuple[int, ...], bound: int) -> jax.Array:
    """Rises from 0 to just under `bound` along the longest axis."""
    if not shape:
        return jnp.float32(bound // 2)
    axis = int(np.argmax(shape))
    return jnp.floor(lax.broadcasted_iota(np.float32, shape, axis) * (bound / max(shape[axis], 1)))


def _extents(product: Op) -> np.ndarray:
    """Uneven components that hold every row."""
    shape, is_cumulative = product.inputs[2].shape, product.name == "grouped_dot"
    axes = products.axes(product)
    rows = axes.extent(axes.ragged or "b")
    loads = np.random.default_rng(0).lognormal(sigma=0.5, size=shape[-1] - is_cumulative)
    ends = np.round(np.cumsum([0, *loads]) / loads.sum() * rows)
    return np.broadcast_to(ends if is_cumulative else np.diff(ends), shape)


def _index_bound(op: Op, place: int) -> int | None:
    """How many values an operand can usefully take, if it is an index."""
    shape = op.inputs[0].shape
    if op.name == "gather" and place == 1:
        axes = op.params["dimension_numbers"].start_index_map
        return min((shape[axis] for axis in axes), default=1)
    if op.name.startswith("scatter") and place == 1:
        axes = op.params["dimension_numbers"].scatter_dims_to_operand_dims
        return min((shape[axis] for axis in axes), default=1)
    if op.name == "dynamic_slice" and place >= 1:
        return shape[place - 1] - op.output.shape[place - 1] + 1
    if op.name == "dynamic_update_slice" and place >= 2:
        return shape[place - 2] - op.inputs[1].shape[place - 2] + 1
    return None


class _Drawer:
    def __init__(self, excerpt: Excerpt) -> None:
        self._uses: dict[Value, list[_Use]] = collections.defaultdict(list)
        self._counters: dict[Value, int] = {}  # For what comes from an iota, its extent.
        for op in excerpt.ops:
            for place, value in enumerate(op.inputs):
                self._uses[value].append((op, place))
            if op.name == "iota":
                self._counters[op.output] = op.output.shape[op.params["dimension"]]
            elif extents := [self._counters[v] for v in op.inputs if v in self._counters]:
                self._counters[op.output] = max(extents)

    def _later_uses(self, value: Value) -> Iterator[_Use]:
        """The uses of `value`, and of numbers of its kind computed from it, nearest first."""
        reached = [value]
        for source in reached:
            for op, place in self._uses[source]:
                yield op, place
                is_same_kind = op.output.dtype.kind == source.dtype.kind or (
                    dtypes.is_float(op.output.dtype) and dtypes.is_float(source.dtype)
                )
                passes = op.name in support.RECOMPUTABLE and _index_bound(op, place) is None
                if passes and is_same_kind and op.output not in reached:
                    reached.append(op.output)

    def _floats(self, value: Value, bits: jax.Array) -> jax.Array:
        for op, place in self._later_uses(value):
            if op.name in _WANT_POSITIVE or (op.name, place) == ("div", 1):
                return 1 + _bell(bits) / 4
            if op.name in products.NAMES:
                # As weights are drawn, so that what follows a product neither overflows nor dies.
                is_weight = place == 1 and dtypes.bits(value.dtype) > 8
                depth = products.axes(op).extent("k") if is_weight else 1
                return _bell(bits) / math.sqrt(depth)
        return _bell(bits)

    def _integers(self, value: Value, bits: jax.Array) -> jax.Array | np.ndarray:
        uses = list(self._later_uses(value))
        for op, place in uses:
            if op.name in products.NAMES and place == 2 and value.shape == op.inputs[2].shape:
                return _extents(op)
            if (bound := _index_bound(op, place)) is not None:
                bound = min(bound, int(jnp.iinfo(value.dtype).max) + 1)
                is_sorted = op.params.get("indices_are_sorted") or op.params.get("unique_indices")
                return _ramp(value.shape, bound) if is_sorted else _below(bits, bound)
        for op, place in uses:
            is_comparison = op.name in _ORDERINGS or op.name in ("eq", "ne")
            if is_comparison and (extent := self._counters.get(op.inputs[1 - place])):
                if op.name not in _ORDERINGS:  # A label.
                    return _below(bits, extent)
                if max(value.shape, default=1) >= _SEQUENCE:  # Positions.
                    return _ramp(value.shape, extent)
                return extent - 1 - _below(bits, extent // 4)  # Lengths, of a cache nearly full.
        is_code = dtypes.bits(value.dtype) <= 8 or not dtypes.is_signed(value.dtype)
        return bits if is_code else _ramp(value.shape, _SEGMENTS)

    def draw(self, value: Value, seed: jax.Array) -> jax.Array:
        bits = _bits(value.shape, seed)
        if value.dtype == dtypes.BOOL:
            return _below(bits, 8) > 0  # Most masks keep most things.
        kind = self._floats if dtypes.is_float(value.dtype) else self._integers
        return jnp.asarray(kind(value, bits)).astype(value.dtype)


def maker(excerpt: Excerpt) -> Callable[[jax.Array], list[jax.Array]]:
    """A function to compile, from a `uint32` seed to an array for each of the excerpt's inputs."""
    drawer, count = _Drawer(excerpt), len(excerpt.inputs)

    def stand_ins(seed: jax.Array) -> list[jax.Array]:
        return [drawer.draw(value, seed * count + i) for i, value in enumerate(excerpt.inputs)]

    return stand_ins
