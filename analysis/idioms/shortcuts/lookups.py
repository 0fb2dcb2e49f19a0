"""Products with an operand that is one-hot, or is gathered."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.idioms.matching import (
    CAST,
    Replacement,
    history,
    is_plain,
    plus_zero,
    shows_signed_zeros,
)
from analysis.idioms.one_hot import OneHot, one_hot
from analysis.idioms.shortcuts.gathers import Picks, take
from analysis.idioms.shortcuts.labelled import Labelled, Product, longer_than_one, sum_type
from analysis.program.graph import Op

# Takes rows, each group's matrix, the groups' offsets, `precision` and `preferred_element_type`.
type GroupedDot = Callable[..., jax.Array]

# Sorting the rows takes a few kernels, in whose time XLA would gather about this much.
LEAST_GATHERED_BYTES = 64 << 20
_MOST_GROUPS = 1024
_TILE_ROWS = 64  # A pick for this many rows fills a tile without any sorting.


def one_hot_product(op: Op) -> Replacement:
    """A product with one-hot rows looks rows of the other operand up. It reads no others."""
    product = Product.of(op)
    if product is None or len(product.summed) != 1:
        return None
    for side in (0, 1):
        (axis,) = (d for d, role in enumerate(product.roles[side]) if role in product.summed)
        if hot := one_hot(op.inputs[side], axis):
            return _lookup(product, side, hot), (op.inputs[1 - side], *hot.sources)
    return None


def _lookup(product: Product, side: int, hot: OneHot) -> Callable[..., jax.Array]:
    (summed,), is_signed = product.summed, shows_signed_zeros(product.op.output)
    roles = [role for role in product.roles[side] if role != summed]
    batch = [label for label in product.labels(side) if label in product.labels(1 - side)]
    batch.remove(summed)
    rows = [label for label in product.labels(side) if label not in (summed, *batch)]
    columns = [label for label in product.labels(1 - side) if label not in (summed, *batch)]

    def look_up(table: jax.Array, places: jax.Array) -> jax.Array:
        return table.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def run(operand: jax.Array, *sources: jax.Array) -> jax.Array:
        table = Labelled.of(operand, product.roles[1 - side]).arranged([*batch, summed, *columns])
        place, valid = hot.places(*sources)
        places = Labelled.of(jnp.where(valid, place, -1), roles).arranged([*batch, *rows])
        mapped: Callable[..., jax.Array] = look_up
        for _ in batch:
            mapped = jax.vmap(mapped)
        found = product.finish(Labelled(mapped(table, places), (*batch, *rows, *columns)))
        return plus_zero(found) if is_signed else found

    return run


def picked_matrices(grouped_dot: GroupedDot, op: Op) -> Replacement:
    """Rows that each pick one of a few matrices are, sorted by their pick, a grouped product."""
    product = Product.of(op)
    if product is None or not dtypes.is_float(op.output.dtype):
        return None
    for side in (1, 0):
        origin, steps = history(op.inputs[side], "squeeze", "transpose", CAST)
        picks = Picks.of(origin.op)
        if picks and all(map(is_plain, [picks.op, *steps])):
            grouping = _Grouping(product, side, picks, steps, grouped_dot)
            if grouping.pays:
                return grouping.run, (op.inputs[1 - side], *picks.op.inputs)
    return None


class _Grouping:
    """A product whose operand on `side` is `picks` of a table, after `steps`."""

    def __init__(
        self, product: Product, side: int, picks: Picks, steps: Sequence[Op], dot: GroupedDot
    ) -> None:
        self._product, self._side, self._picks, self._dot = product, side, picks, dot
        self._casts = [op.output.dtype for op in steps if op.name == CAST]
        layout = list(picks.layout)
        for op in steps:
            if op.name == "transpose":
                layout = [layout[d] for d in op.params["permutation"]]
            elif op.name == "squeeze":
                layout = [each for d, each in enumerate(layout) if d not in op.params["dimensions"]]
        # The role in the product of each axis of the table, and of the points.
        self._role: dict[Hashable, Hashable] = dict(zip(layout, product.roles[side], strict=True))
        matrices, vectors = product.op.inputs[side], product.op.inputs[1 - side]
        self._sizes: dict[Hashable, int] = {
            **dict(zip(product.roles[side], matrices.shape, strict=True)),
            **dict(zip(product.roles[1 - side], vectors.shape, strict=True)),
        }
        named = longer_than_one(layout, matrices.shape)
        self._points = [self._role[label] for label in picks.points if label in named]
        whole = [self._role[label] for label in named if label not in picks.points]
        self._inner = [role for role in whole if role in product.summed]
        self._columns = [role for role in whole if role not in product.summed]
        self._rows = [r for r in product.labels(1 - side) if r not in product.labels(side)]
        self._groups = math.prod(picks.op.inputs[0].shape[axis] for axis in picks.picked)

    def _size(self, roles: Sequence[Hashable]) -> int:
        return math.prod(self._sizes[role] for role in roles)

    @property
    def pays(self) -> bool:
        other = self._product.labels(1 - self._side)
        return (
            bool(self._inner and self._columns)
            and not any(role in other for role in self._columns)
            and self._picks.op.output.nbytes >= LEAST_GATHERED_BYTES
            and self._picks.op.output.dtype in dtypes.NAMES
            and 1 < self._groups <= min(self._picks.count // 2, _MOST_GROUPS)
            and self._size(self._rows) < _TILE_ROWS
        )

    def _cast(self, table: jax.Array) -> jax.Array:
        for dtype in self._casts:
            table = table.astype(dtype)
        return table

    def run(self, operand: jax.Array, table: jax.Array, indices: jax.Array) -> jax.Array:
        product, picks, op = self._product, self._picks, self._product.op
        count, rows, inner = picks.count, self._size(self._rows), self._size(self._inner)
        places, valid = picks.places(indices)
        group = jnp.ravel_multi_index(
            list(places.values()), [table.shape[axis] for axis in places], mode="clip"
        ).reshape(count)
        order = jnp.argsort(group).astype(jnp.int32)
        inverse = (
            jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, count), unique_indices=True)
        )
        starts = jnp.sum(group < jnp.arange(self._groups + 1)[:, None], 1, dtype=jnp.int32)

        labels = [a if a in places else self._role.get(a) for a in range(table.ndim)]
        matrices = Labelled.of(self._cast(table), labels)
        stacked = matrices.arranged([*places, *self._inner, *self._columns])
        roles = [*self._points, *self._rows, *self._inner]
        vectors = Labelled.of(operand, product.roles[1 - self._side]).arranged(roles)
        vectors = jnp.broadcast_to(vectors, [self._sizes[role] for role in roles])
        vectors = vectors.reshape(count, rows, inner)

        is_final = not any(role in product.summed for role in self._points)
        dtype = op.output.dtype if is_final else sum_type(op.output.dtype)
        sorted_result = self._dot(
            take(vectors, order).reshape(count * rows, inner),
            stacked.reshape(self._groups, inner, -1),
            starts * rows,
            precision=op.params["precision"] or lax.Precision.DEFAULT,
            preferred_element_type=dtype,
        )
        result = take(sorted_result.reshape(count, rows, -1), inverse)
        if picks.fill is not None:
            fill = self._cast(jnp.asarray(picks.fill, table.dtype)).astype(jnp.float32)
            filled = jnp.sum(vectors.astype(jnp.float32) * fill, 2, keepdims=True)
            result = jnp.where(valid.reshape(count, 1, 1), result, filled.astype(dtype))
        roles = [*self._points, *self._rows, *self._columns]
        result = result.reshape([self._sizes[role] for role in roles])
        return product.finish(Labelled(result, tuple(roles)).summed_to(product.kept))
