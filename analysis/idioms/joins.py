"""A product with a concatenation is the concatenation of the products with its pieces.

The cotangent of a joint projection is such an array: those of queries, keys and values side by
side. One kernel takes the weight's gradient with an accumulator for each piece, and another takes
the input's with a loop for each. So the concatenation is never stored.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from analysis.idioms.matching import (
    CAST,
    Replacement,
    cone,
    history,
    is_plain,
    is_positive_zero,
    made_by,
)
from analysis.idioms.sums import ADDITIONS, terms_of
from analysis.program.graph import Op, Value
from analysis.rules import products

LEAST_BYTES = 16 << 20  # A smaller concatenation stays in L2, and takes little time to make.
LEAST_WIDTH = 256  # A narrower piece wastes much of a tile.
_MOST_PIECES = 4
_LEAST_SAVING = 4  # How many times smaller the product is than the concatenation.
_STEPS = ("transpose", "reshape", CAST)


@dataclasses.dataclass(frozen=True)
class _Joined:
    """An array of equal `pieces` side by side.

    Attributes:
        path: the operation that joins them and each that follows, with their axis in its result.
    """

    pieces: Sequence[Value]
    path: Sequence[tuple[Op, int]]

    @property
    def axis(self) -> int:
        return self.path[-1][1]

    def after(self, op: Op) -> _Joined | None:
        """The result of `op` on this array, unless it interleaves the pieces."""
        old, new = op.inputs[0].shape, op.output.shape
        if op.name != "reshape":
            axes = [list(op.params.get("permutation", range(len(new)))).index(self.axis)]
        elif op.params["dimensions"]:
            axes = []
        else:
            run, count = math.prod(old[self.axis :]), len(self.pieces)
            axes = [d for d, n in enumerate(new) if math.prod(new[d:]) == run and n % count == 0]
        return _Joined(self.pieces, [*self.path, (op, axes[0])]) if axes else None

    def moved(self, piece: jax.Array) -> jax.Array:
        """The part of the array that `piece` becomes."""
        for op, axis in self.path:
            if op.name in ("transpose", CAST):
                piece = op.primitive.bind(piece, **op.params)
            else:
                shape = list(op.output.shape)
                shape[axis] //= len(self.pieces)
                piece = piece.reshape(shape)
        return piece


def _padded_pieces(op: Op) -> _Joined | None:
    """A sum of arrays padded with zeros, as the transpose of indexing gives, if they fill it."""
    pads = [pad for term in terms_of(op) if (pad := made_by(term, "pad"))]
    if len(pads) < len(terms_of(op)) or not all(is_positive_zero(pad.inputs[1]) for pad in pads):
        return None
    if any(pad.output.shape != op.output.shape for pad in pads):  # An addition may broadcast.
        return None
    configs = [pad.params["padding_config"] for pad in pads]
    axes = {axis for config in configs for axis, edges in enumerate(config) if any(edges)}
    if len(axes) != 1:
        return None
    (axis,) = axes
    pads.sort(key=lambda pad: pad.params["padding_config"][axis])
    sizes, extent = [pad.inputs[0].shape[axis] for pad in pads], op.output.shape[axis]
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    filling = [(start, extent - stop, 0) for start, stop in ends]
    if sum(sizes) != extent or [tuple(x.params["padding_config"][axis]) for x in pads] != filling:
        return None
    return _Joined([pad.inputs[0] for pad in pads], [(op, axis)])


def _follow_one_product(pieces: Sequence[Value]) -> bool:
    """Then its kernel can write them side by side, as for the halves of a gated layer."""
    shared = set.intersection(*(set(cone(piece)[1]) for piece in pieces))
    return any(made_by(value, *products.NAMES) for value in shared)


def _joined(value: Value) -> _Joined | None:
    source, steps = history(value, *_STEPS)
    joined = None
    if op := made_by(source, "concatenate", "stack"):
        joined = _Joined(
            op.inputs, [(op, op.params["axis" if op.name == "stack" else "dimension"])]
        )
    elif op := made_by(source, *ADDITIONS):
        joined = _padded_pieces(op)
    if not op or not joined or not is_plain(op) or not 1 < len(joined.pieces) <= _MOST_PIECES:
        return None
    if len({piece.shape for piece in joined.pieces}) > 1:  # A kernel's accumulators are alike.
        return None
    if source.nbytes < LEAST_BYTES or _follow_one_product(joined.pieces):
        return None
    for step in steps:
        joined = joined and joined.after(step)
    return joined


def _by_pieces(
    op: Op, side: int, joined: _Joined, other: jax.Array, *pieces: jax.Array
) -> jax.Array:
    """The other operand goes on the left, where the products that share it share a kernel."""
    axes, params = products.axes(op), dict(op.params)
    axis = axes.result.index((axes.lhs, axes.rhs)[side][joined.axis])
    order = list(range(len(axes.result)))
    if side == 0:
        params["dimension_numbers"] = tuple(pair[::-1] for pair in params["dimension_numbers"])
        params["precision"] = params["precision"] and params["precision"][::-1]
        swapped = sorted(axes.result, key=lambda role: "bnm".index(role[0]))
        order = [swapped.index(role) for role in axes.result]
    results = (op.primitive.bind(other, joined.moved(piece), **params) for piece in pieces)
    return jnp.concatenate([result.transpose(order) for result in results], axis)


def joined_operand(op: Op) -> Replacement:
    """The product piece by piece, if an operand is joined along an axis that is not summed."""
    axes = products.axes(op)
    if products.has_algorithm(op):
        return None
    for side, (operand, roles) in enumerate(zip(op.inputs, (axes.lhs, axes.rhs), strict=True)):
        joined = _joined(operand) if _LEAST_SAVING * op.output.size <= operand.size else None
        if not joined or roles[joined.axis][0] != "mn"[side]:
            continue
        if axes.extent("mn"[side]) >= LEAST_WIDTH * len(joined.pieces):
            args = op.inputs[1 - side], *joined.pieces
            return functools.partial(_by_pieces, op, side, joined), args
    return None
