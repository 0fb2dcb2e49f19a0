"""Recognises an array that is 1 at no more than one place along an axis, and 0 elsewhere."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import DType
from analysis.grow.reader import Reader
from analysis.idioms.matching import CAST, history, is_plain, made_by, replay
from analysis.ir.index import Index, coordinate
from analysis.ir.nodes import Apply, Constant, Node, Position
from analysis.program.graph import Op, Value

_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "gather", "stop_gradient", "pvary")


@dataclasses.dataclass(frozen=True)
class OneHot:
    """An array that is `moves` applied to `equal`, which compares labels with positions.

    Attributes:
        side: which operand of `equal` has the labels.
        first: the label that stands for place 0.
    """

    moves: Sequence[Op]
    equal: Op
    side: int
    axis: int
    first: int

    @property
    def sources(self) -> list[Value]:
        """What `places` takes: the labels, and the indices of any gather among the moves."""
        return [self.equal.inputs[self.side], *(v for op in self.moves for v in op.inputs[1:])]

    def places(self, labels: jax.Array, *indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where along the axis each 1 is, and whether there is one. Neither has that axis."""
        spread = jnp.broadcast_to(labels, self.equal.output.shape)
        moved = replay(self.moves, spread, indices)
        labels = lax.index_in_dim(moved, 0, self.axis, keepdims=False)
        places = labels.astype(jnp.int32)
        is_whole = places.astype(labels.dtype) == labels
        places -= self.first
        return places, is_whole & (places >= 0) & (places < moved.shape[self.axis])


def _counts_to(dtype: DType, last: int) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return last <= min(2 ** (jnp.finfo(dtype).nmant + 1), float(jnp.finfo(dtype).max))
    return jnp.issubdtype(dtype, jnp.integer) and last <= dtypes.limits(dtype)[1]


def _first_position(node: Node, along: Index) -> int | None:
    """If `node` counts up with the coordinate `along` and never repeats, where it starts."""
    first = 0
    match node:
        case Apply(dtypes.I32, "add", (Position() as position, Constant() as offset)):
            node, first = position, offset.value
    while isinstance(node, Apply) and node.op == "convert":
        if not _counts_to(node.dtype, along.bounds[1]):
            return None
        node = node.args[0]
    return first if isinstance(node, Position) and node.index is along else None


def one_hot(value: Value, axis: int) -> OneHot | None:
    """How `value` is made, if it is a comparison of labels with the positions along `axis`."""
    source, steps = history(value, CAST, *_MOVES)
    if (equal := made_by(source, "eq")) is None or value.shape[axis] == 1:
        return None
    ops = [*steps, equal]
    for operand in equal.inputs:
        origin, before = history(operand, CAST, "add", *_MOVES)
        ops += [*before, *filter(None, [made_by(origin, "iota")])]
    types = {v.dtype for op in ops for v in op.outputs}
    if not all(map(is_plain, ops)) or any(jnp.issubdtype(t, jnp.complexfloating) for t in types):
        return None
    at = tuple(coordinate(f"d{d}", size) for d, size in enumerate(value.shape))
    node = Reader(set(ops), lambda value: 0)(value, at)
    while isinstance(node, Apply) and node.op == "convert":
        node = node.args[0]
    if isinstance(node, Apply) and node.op == "eq":
        for side in (0, 1):
            labels, positions = node.args[side], node.args[1 - side]
            first = _first_position(positions, at[axis])
            if first is not None and labels.names.isdisjoint(at[axis].names):
                return OneHot([op for op in steps if op.name != CAST], equal, side, axis, first)
    return None
