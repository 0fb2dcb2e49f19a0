"""The table of reductions that end an epilogue. A new reduction is a new row.

No block sees a whole axis. So a row says how a block *starts* a partial result from its own tile,
how XLA *combines* the partial results of all tiles, and which part is the *finished* result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import F32, I32, DType
from analysis.ir.nodes import Node, constant, select
from analysis.rules.elementwise import quick_exp
from analysis.rules.reductions import finite_or_zero

_NO_POSITION = 2**31 - 1
_REDUCERS = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}

# Reduces a value over a tile's lanes by "add", "max" or "min".
type OverTile = Callable[[str, Node], Node]
type Parts = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """One kind of reduction.

    Attributes:
        start: a tile's parts, from its values and their positions along the reduced axis.
        combine: the parts of a whole axis, from those of its tiles along the given axes.
        finish: the number of the part that is the result.
        rounds: whether the values are first rounded to their type, as they are compared.
    """

    start: Callable[[OverTile, Node, Node], list[Node]]
    combine: Callable[[Parts, tuple[int, ...]], Parts]
    finish: int = 0
    rounds: bool = True


def identity(op: str, dtype: DType) -> Node:
    lo, hi = (-math.inf, math.inf) if dtype == F32 else dtypes.limits(dtype)
    return constant({"add": 0, "max": lo, "min": hi}[op], dtype)


def safe_shift(top: Node) -> Node:
    """A maximum to subtract before an exponential: zero where it is not finite."""
    return select(top.apply("abs").compare("lt", math.inf), top, 0)


def _plain(op: str) -> Reduction:
    return Reduction(
        lambda over_tile, value, position: [over_tile(op, value)],
        lambda parts, axes: [_REDUCERS[op](parts[0], axes)],
        rounds=op != "add",
    )


def _start_position(op: str, over_tile: OverTile, value: Node, position: Node) -> list[Node]:
    best = over_tile(op, value)
    found = value.compare("eq", best) | value.compare("ne", value)
    return [best, over_tile("min", select(found, position, constant(_NO_POSITION, I32)))]


def _combine_positions(op: str, parts: Parts, axes: tuple[int, ...]) -> Parts:
    values, positions = parts
    best = _REDUCERS[op](values, axes)
    found = (values == jnp.expand_dims(best, axes)) | (values != values)
    return [best, lax.reduce_min(jnp.where(found, positions, _NO_POSITION), axes)]


def _position(op: str) -> Reduction:
    """The first place of the extreme value, or of a NaN."""
    return Reduction(
        functools.partial(_start_position, op), functools.partial(_combine_positions, op), finish=1
    )


def _start_exp_sum(over_tile: OverTile, value: Node, position: Node) -> list[Node]:
    top = over_tile("max", value)
    return [top, over_tile("add", quick_exp(value - safe_shift(top)))]


def _combine_exp_sums(parts: Parts, axes: tuple[int, ...]) -> Parts:
    tops, sums = parts
    top = lax.reduce_max(tops, axes)
    shift = finite_or_zero(jnp.expand_dims(top, axes))
    # A tile of only minus infinity has a sum of zero, which no factor may turn into NaN.
    scale = jnp.exp(jnp.where(tops == -jnp.inf, -jnp.inf, finite_or_zero(tops) - shift))
    return [top, lax.reduce_sum(sums * scale, axes)]


TABLE = {
    "reduce_sum": _plain("add"),
    "reduce_max": _plain("max"),
    "reduce_min": _plain("min"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "exp_sum": Reduction(_start_exp_sum, _combine_exp_sums, finish=1),
}
