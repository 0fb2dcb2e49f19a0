"""The top k of a product's scores, without storing the scores.

Cut a row into groups of neighbours, and rank the groups by their maxima, the earlier one first in
a tie. The k best scores lie in the k best groups: a score in any other group comes after k maxima.
So a kernel's epilogue keeps only the maxima, and only those groups' scores are computed again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Set

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import I32, DType
from analysis.idioms.matching import DEPTH, Replacement, is_plain, made_by, plus_zero
from analysis.idioms.shortcuts.gathers import take
from analysis.idioms.shortcuts.labelled import Labelled
from analysis.idioms.shortcuts.narrowing import ELEMENTWISE, LAUNCH_BYTES, Recipe
from analysis.program.graph import Op, Value
from analysis.rules import elementwise, reductions

GROUP_SIZES = (16, 32, 64, 128, 256)
LONGEST_SORT = 512  # A longer row takes less time in two rounds of shorter sorts.
LEAST_GAIN = 2
# Costs are in bytes of memory traffic.
_RANKING_BYTES = 32  # For each score. On an H100, XLA's fastest top-k ranks 80 in a nanosecond.
_LAUNCHES = 12


@dataclasses.dataclass(frozen=True)
class _Ranking:
    """The `k` best along `axis` of `scores`, which `moves` then take to `op`.

    That is a `top_k` or an `approx_top_k`. Off a TPU the latter too is exact.
    """

    op: Op
    scores: Value
    axis: int
    k: int
    moves: tuple[tuple[Op, int], ...] = ()  # Each with the axis that it makes of the ranked one.

    @staticmethod
    def of(op: Op) -> _Ranking:
        scores = op.inputs[0]
        axis = op.params["axis" if op.name == "top_k" else "reduction_dimension"] % len(
            scores.shape
        )
        ranking = _Ranking(op, scores, axis, op.outputs[0].shape[axis])
        while earlier := ranking._before_a_move():
            ranking = earlier
        return ranking

    def _before_a_move(self) -> _Ranking | None:
        """The same ranking before a transposition, or a reshape of the other axes."""
        move = made_by(self.scores, "transpose", "reshape")
        if move is None or self.scores.returned or len(self.scores.users) > 1:
            return None
        source, axis = move.inputs[0], None
        if move.name == "transpose":
            axis = move.params["permutation"][self.axis]
        elif not move.params["dimensions"]:
            run = self.length, math.prod(self.scores.shape[self.axis :])
            runs = [(n, math.prod(source.shape[d:])) for d, n in enumerate(source.shape)]
            axis = runs.index(run) if run in runs else None
        if axis is None or not is_plain(move):
            return None
        return _Ranking(self.op, source, axis, self.k, ((move, self.axis), *self.moves))

    @property
    def length(self) -> int:
        return self.scores.shape[self.axis]

    @property
    def consumer(self) -> Op:
        return self.moves[0][0] if self.moves else self.op

    def finish(self, best: jax.Array) -> jax.Array:
        """Lays out `best`, whose last axis has each row's k, as `op` does."""
        best = jnp.moveaxis(best, -1, self.axis)
        for move, axis in self.moves:
            if move.name == "transpose":
                best = best.transpose(move.params["permutation"])
            else:
                best = best.reshape(*move.output.shape[:axis], -1, *move.output.shape[axis + 1 :])
        return best

    def to_keys(self, scores: jax.Array) -> jax.Array:
        """Integers that are larger for better scores.

        `top_k` puts floats in their total order, from -NaN through -0 and 0 to NaN. A maximum of
        floats would rank a group by its -NaN.
        """
        if not dtypes.is_float(scores.dtype):
            return self._directed(scores)
        if self.op.name == "approx_top_k":  # Its zeros are equal.
            scores = plus_zero(scores)
        bits = lax.bitcast_convert_type(scores, self._signed).astype(I32)
        return self._directed(self._mirror_negatives(bits))

    def to_scores(self, keys: jax.Array) -> jax.Array:
        if not dtypes.is_float(self.scores.dtype):
            return self._directed(keys)
        bits = self._mirror_negatives(self._directed(keys))
        return lax.bitcast_convert_type(bits.astype(self._signed), self.scores.dtype)

    @property
    def _signed(self) -> DType:
        return jnp.dtype(f"int{dtypes.bits(self.scores.dtype)}")

    def _mirror_negatives(self, bits: jax.Array) -> jax.Array:
        return bits ^ ((bits >> 31) & jnp.iinfo(self._signed).max)

    def _directed(self, keys: jax.Array) -> jax.Array:
        return keys if self.op.params.get("is_max_k", True) else ~keys


def _grouped(keys: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts `axis` into the groups, and after it their `size` members."""
    return keys.reshape(*keys.shape[:axis], -1, size, *keys.shape[axis + 1 :])


def _along(x: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, places, -1, mode="promise_in_bounds")


def _best_groups(maxima: jax.Array, k: int) -> jax.Array:
    """In the order of their places, by which ties between their members go."""
    return lax.sort(_best(maxima, k), is_stable=False)


def _candidates(groups: jax.Array, size: int, length: int) -> jax.Array:
    """The places in each row's `groups`, and those that follow the last whole group."""
    rows = groups.shape[:-1]
    places = (groups[..., None] * size + lax.iota(I32, size)).reshape(*rows, -1)
    rest = jnp.arange(length - length % size, length, dtype=I32)
    return jnp.concatenate([places, jnp.broadcast_to(rest, (*rows, rest.size))], -1)


def _best(keys: jax.Array, k: int) -> jax.Array:
    """The places of each row's k largest keys. XLA sorts for that, so long rows go by groups."""
    length = keys.shape[-1]
    # The square root, rounded down to a power of two, which XLA reads as vectors.
    size = (1 << math.isqrt(length // k).bit_length()) // 2
    if length <= LONGEST_SORT or size < 4:
        return lax.top_k(keys, k)[1]
    maxima = _grouped(keys[..., : length - length % size], keys.ndim - 1, size).max(-1)
    places = _candidates(_best_groups(maxima, k), size, length)
    return _along(places, _best(_along(keys, places), k))


def _first(count: int, axis: int, x: Labelled) -> Labelled:
    if axis not in x.labels:
        return x
    return Labelled(lax.slice_in_dim(x.array, 0, count, axis=x.labels.index(axis)), x.labels)


def _at(places: Labelled, axis: int, strided: Set[Hashable], x: Labelled) -> Labelled:
    """Each row's own `places` along `axis`.

    The `strided` axes come first, so that XLA's neighbouring threads read neighbours in memory.
    """
    if axis not in x.labels:
        return x
    outer = [label for label in x.labels if label in strided]
    rows = [label for label in x.labels if label in places.labels and label != axis]
    inner = [label for label in x.labels if label not in (*outer, *places.labels)]
    shape = places.array.shape
    own = (lax.broadcasted_iota(I32, shape, places.labels.index(label)) for label in rows)
    whole = [slice(None)] * len(outer)
    taken = take(x.arranged([*outer, *rows, axis, *inner]), *whole, *own, places.array)
    return Labelled(taken, (*outer, *places.labels, *inner))


def _innermost(value: Value, depth: int = 0) -> int:
    """The axis along which the array in memory that `value` is made of has its neighbours."""
    op = value.op
    if op is not None and depth < DEPTH:
        if op.name == "transpose":
            return list(op.params["permutation"]).index(_innermost(op.inputs[0], depth + 1))
        for operand in op.inputs if op.name in ELEMENTWISE else ():
            if operand.shape == value.shape and not made_by(operand, "broadcast_in_dim"):
                return _innermost(operand, depth + 1)
    return len(value.shape) - 1


def _strided_sums(recipe: Recipe, axis: int) -> set[Hashable]:
    """The summed axes of operands whose neighbours lie along `axis`, as those of `w` in `x @ w`."""
    return {
        label
        for each in recipe.products.values()
        for labels, operand in zip(each.labels, each.product.op.inputs, strict=True)
        if axis in labels and labels[_innermost(operand)] == axis
        for label in labels
        if not isinstance(label, int)
    }


def _jumps(recipe: Recipe) -> bool:
    """Whether a product's last place could change a score by much, as in `where(y > 0, y, inf)`."""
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


def _upheld(
    ranking: _Ranking, again: jax.Array, size: int, maxima: jax.Array, leaders: jax.Array
) -> jax.Array:
    """The candidates' scores, where no group has lost the one for which it was chosen.

    A score that jumps down when it is computed `again` would leave its rank to one that is no
    candidate. It keeps its first value instead. `leaders` says which member had each of `maxima`.
    """
    members, rest = jnp.split(again, [ranking.k * size], -1)
    members = _grouped(members, again.ndim - 1, size)
    fell = ranking.to_keys(members) < maxima.min(-1)[..., None, None]
    led = leaders[..., None] == lax.iota(I32, size)
    members = jnp.where(led & fell, ranking.to_scores(maxima)[..., None], members)
    return jnp.concatenate([members.reshape(*again.shape[:-1], -1), rest], -1)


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

    as_written = scores.size * (scores.dtype.itemsize + _RANKING_BYTES)
    paying = (
        n for n in GROUP_SIZES if length // n > ranking.k and cost(n) * LEAST_GAIN <= as_written
    )
    return min(paying, key=cost, default=None)


def top_of_product(op: Op) -> Replacement:
    ranking = _Ranking.of(op)
    if ranking.scores.dtype not in reductions.TYPES or not ranking.k:
        return None
    recipe = Recipe.of(ranking.scores, ranking.consumer)
    if not recipe.products or not (size := _group_size(ranking, recipe)):
        return None
    axis, length, args = ranking.axis, ranking.length, recipe.args
    labels = tuple(range(len(ranking.scores.shape)))
    strided = _strided_sums(recipe, axis)
    by_row = (*labels[:axis], *labels[axis + 1 :], axis)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(args, arrays, strict=True))
        whole_groups = functools.partial(_first, length - length % size, axis)
        scores = recipe.select(given, labels, whole_groups).arranged(labels)
        keys = _grouped(ranking.to_keys(scores), axis, size)
        maxima = keys.max(axis + 1).transpose(by_row)
        groups = _best_groups(maxima, ranking.k)
        places = _candidates(groups, size, length)
        candidates = functools.partial(_at, Labelled.of(places, by_row), axis, strided)
        again = recipe.select(given, by_row, candidates).arranged(by_row)
        # Or XLA could compute them once to rank and once to return, with other roundings.
        again = lax.optimization_barrier(again)
        if _jumps(recipe):
            leaders = lax.argmax(keys, axis + 1, I32).transpose(by_row)
            again = _upheld(ranking, again, size, _along(maxima, groups), _along(leaders, groups))
        best = _best(ranking.to_keys(again), ranking.k)
        return [ranking.finish(_along(x, best)) for x in (again, places)]

    return run, args
