"""The top k of a product's scores, without storing the scores.

Cut a row into groups of neighbours, and rank the groups by their maxima, the earlier one first in
a tie. The k best scores lie in the k best groups: a score in any other group comes after k maxima.
So a kernel's epilogue keeps only the maxima, and only those groups' scores are computed again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import I32
from analysis.idioms.matching import Replacement, plus_zero
from analysis.idioms.shortcuts.gathers import take
from analysis.idioms.shortcuts.labelled import Labelled
from analysis.idioms.shortcuts.narrowing import LAUNCH_BYTES, Recipe
from analysis.program.graph import Op
from analysis.rules import elementwise, reductions

GROUP_SIZES = (16, 32, 64, 128, 256)
# For groups narrower than a tile, a kernel may store a partial maximum for each warp's 16 rows.
_TILE_WIDTH, _WARP_ROWS = 128, 16
_BULKY_BYTES = 32 << 20  # More partial maxima than this do not stay in the cache.
LONGEST_SORT = 1024  # What one block sorts in shared memory.
LEAST_GAIN = 2
# Costs are in bytes of memory traffic.
_RANKING_BYTES = 32  # For each score. On an H100, XLA's fastest top-k ranks 80 in a nanosecond.
_LAUNCHES = 12


@dataclasses.dataclass(frozen=True)
class _Ranking:
    """What a `top_k` or an `approx_top_k` asks for. Off a TPU the latter too is exact."""

    op: Op

    @property
    def axis(self) -> int:
        name = "axis" if self.op.name == "top_k" else "reduction_dimension"
        return self.op.params[name] % len(self.op.inputs[0].shape)

    @property
    def length(self) -> int:
        return self.op.inputs[0].shape[self.axis]

    @property
    def k(self) -> int:
        return self.op.outputs[0].shape[self.axis]

    def keys(self, scores: jax.Array) -> jax.Array:
        """Integers that are larger for better scores.

        `top_k` puts floats in their total order, from -NaN through -0 and 0 to NaN. A maximum of
        floats would rank a group by its -NaN.
        """
        keys = scores
        if dtypes.is_float(scores.dtype):
            if self.op.name == "approx_top_k":  # Its zeros are equal.
                scores = plus_zero(scores)
            signed = jnp.iinfo(f"int{dtypes.bits(scores.dtype)}")
            bits = lax.bitcast_convert_type(scores, signed.dtype).astype(I32)
            keys = bits ^ ((bits >> 31) & signed.max)
        return keys if self.op.params.get("is_max_k", True) else ~keys


def _maxima(keys: jax.Array, axis: int, size: int) -> jax.Array:
    """The largest key of each group along `axis`, which `size` divides. The groups come last."""
    grouped = keys.reshape(*keys.shape[:axis], -1, size, *keys.shape[axis + 1 :])
    return jnp.moveaxis(lax.reduce_max(grouped, [axis + 1]), axis, -1)


def _along(x: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, places, -1, mode="promise_in_bounds")


def _candidates(maxima: jax.Array, size: int, length: int, k: int) -> jax.Array:
    """The places, in order, of each row's k best groups and of what follows the last whole one."""
    groups = lax.sort(_best(maxima, k), is_stable=False)
    *rows, count = maxima.shape
    places = (groups[..., None] * size + lax.iota(I32, size)).reshape(*rows, k * size)
    rest = jnp.arange(count * size, length, dtype=I32)
    return jnp.concatenate([places, jnp.broadcast_to(rest, (*rows, rest.size))], -1)


def _best(keys: jax.Array, k: int) -> jax.Array:
    """The places of each row's k largest keys. XLA sorts for that, so long rows go by groups."""
    length = keys.shape[-1]
    size = math.isqrt(length // k)
    if length <= LONGEST_SORT or size < 4:
        return lax.top_k(keys, k)[1]
    maxima = _maxima(keys[..., : length - length % size], keys.ndim - 1, size)
    places = _candidates(maxima, size, length, k)
    return _along(places, _best(_along(keys, places), k))


def _first(count: int, axis: int, x: Labelled) -> Labelled:
    if axis not in x.labels:
        return x
    return Labelled(lax.slice_in_dim(x.array, 0, count, axis=x.labels.index(axis)), x.labels)


def _at(places: Labelled, axis: int, x: Labelled) -> Labelled:
    """Each row's own `places` along `axis`."""
    if axis not in x.labels:
        return x
    rows = [label for label in x.labels if label in places.labels and label != axis]
    rest = [label for label in x.labels if label not in places.labels]
    shape = places.array.shape
    own = (lax.broadcasted_iota(I32, shape, places.labels.index(label)) for label in rows)
    taken = take(x.arranged([*rows, axis, *rest]), *own, places.array)
    return Labelled(taken, (*places.labels, *rest))


def _jumps(recipe: Recipe) -> bool:
    """Whether a product's last place could change a score by much, as in `where(y > 0, y, inf)`.

    A group could then be chosen for a score that it no longer has when it is computed again.
    """
    inexact = {value for value in recipe.products if dtypes.is_float(value.dtype)}
    for op in recipe.between:
        if inexact.isdisjoint(op.inputs):
            continue
        tests_for_nan = op.name in ("eq", "ne") and op.inputs[0] is op.inputs[1]
        if tests_for_nan or op.name == "is_finite":
            continue
        row = elementwise.TABLE.get(op.name)
        is_sharp = row is not None and row.sharp and op.name != "reduce_precision"
        if is_sharp or not dtypes.is_float(op.output.dtype):
            return True
        inexact.add(op.output)
    return False


def _group_size(ranking: _Ranking, recipe: Recipe) -> int | None:
    """The size that costs least, if that is clearly less than to store and rank all scores."""
    scores, length = recipe.source, ranking.length
    candidate_bytes = _RANKING_BYTES
    for each in recipe.products.values():
        for labels, operand in zip(each.labels, each.product.op.inputs, strict=True):
            sizes: dict[Hashable, int] = dict(zip(labels, operand.shape, strict=True))
            if ranking.axis in sizes:
                depth = math.prod(n for label, n in sizes.items() if not isinstance(label, int))
                candidate_bytes += depth * operand.dtype.itemsize

    def cost(size: int) -> int:
        candidates = ranking.k * size + length % size
        row = length // size * _RANKING_BYTES + candidates * candidate_bytes
        return scores.size // length * row + _LAUNCHES * LAUNCH_BYTES

    def is_bulky(size: int) -> bool:
        return size < _TILE_WIDTH and scores.size // _WARP_ROWS * I32.itemsize > _BULKY_BYTES

    as_written = scores.size * (scores.dtype.itemsize + _RANKING_BYTES)
    paying = (
        n for n in GROUP_SIZES if length // n > ranking.k and cost(n) * LEAST_GAIN <= as_written
    )
    return min(paying, key=lambda size: (is_bulky(size), cost(size)), default=None)


def top_of_product(op: Op) -> Replacement:
    ranking, scores = _Ranking(op), op.inputs[0]
    if scores.dtype not in reductions.TYPES or not ranking.k:
        return None
    recipe = Recipe.of(scores, op)
    if not recipe.products or _jumps(recipe) or not (size := _group_size(ranking, recipe)):
        return None
    axis, length, k, args = ranking.axis, ranking.length, ranking.k, recipe.args
    labels = tuple(range(len(scores.shape)))
    by_row = (*labels[:axis], *labels[axis + 1 :], axis)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(args, arrays, strict=True))
        grouped = recipe.select(
            given, labels, functools.partial(_first, length - length % size, axis)
        )
        maxima = _maxima(ranking.keys(grouped.arranged(labels)), axis, size)
        places = _candidates(maxima, size, length, k)
        pick = functools.partial(_at, Labelled.of(places, by_row), axis)
        again = recipe.select(given, by_row, pick).arranged(by_row)
        best = _best(ranking.keys(again), k)
        return [jnp.moveaxis(_along(x, best), -1, axis) for x in (again, places)]

    return run, args
