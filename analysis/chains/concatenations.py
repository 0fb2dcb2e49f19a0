"""Restates a softmax over joined scores piece by piece, so that each piece is a plane again.

An attention sink is often a column that is joined to the scores and cut off after the softmax. The
scores of a cache may be joined to those of new tokens in the same way. Elementwise work applies to
each piece, and a sum or a maximum along the joined axis is that of the pieces' own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis.chains.plane import FLOATS, REDUCTIONS, REGROUPINGS, is_inner, is_plain_product
from analysis.dtypes import F32
from analysis.idioms.matching import cone, is_plain
from analysis.program.graph import Graph, Op, Value
from analysis.rules import elementwise, products, support

_MAX_PIECES, _MAX_VALUES, _MAX_DEPTH = 3, 256, 64

type Range = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _Joint:
    """The axis along which an array is joined, and the range of each piece."""

    axis: int
    ranges: tuple[Range, ...]


def _is_open(op: Op) -> bool:
    return is_plain(op) and not support.obstacle(op)


def _joint(op: Op) -> tuple[_Joint, list[Value]] | None:
    """If `op` joins arrays along one axis, how, and each piece. Padding is a scalar piece."""
    if op.name == "concatenate":
        axis, pieces = op.params["dimension"], op.inputs
        sizes = [piece.shape[axis] for piece in pieces]
    elif op.name == "pad":
        padded = [(d, pad) for d, pad in enumerate(op.params["padding_config"]) if any(pad)]
        if len(padded) != 1 or min(padded[0][1]) < 0 or padded[0][1][2]:
            return None
        ((axis, (low, high, _)),), (x, fill) = padded, op.inputs
        sizes, pieces = [low, x.shape[axis], high], [fill, x, fill]
    else:
        return None
    ranges = tuple(itertools.pairwise(itertools.accumulate(filter(None, sizes), initial=0)))
    return _Joint(axis, ranges), list(itertools.compress(pieces, sizes))


def _kept_axes(op: Op) -> dict[int, int]:
    """For each axis that a regrouping leaves whole, where it is in the result."""
    old, new = op.inputs[0].shape, op.output.shape
    if op.name == "transpose":
        return {d: place for place, d in enumerate(op.params["permutation"])}
    if op.name == "broadcast_in_dim":
        return {d: e for d, e in enumerate(op.params["broadcast_dimensions"]) if old[d] == new[e]}
    if op.name == "reshape" and op.params["dimensions"] is not None:
        return {}
    places = {(math.prod(new[:e]), size): e for e, size in enumerate(new)}
    keys = ((math.prod(old[:d]), size) for d, size in enumerate(old))
    return {d: places[key] for d, key in enumerate(keys) if key in places}


def _window(op: Op) -> list[Range] | None:
    """The range that `op` keeps of each axis, if it is a slice. The gradient of a pad is one."""
    if op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
        return list(zip(op.params["start_indices"], op.params["limit_indices"], strict=True))
    if op.name == "pad" and all(max(pad) == 0 for pad in op.params["padding_config"]):
        pads = zip(op.params["padding_config"], op.inputs[0].shape, strict=True)
        return [(-low, size + high) for (low, high, _), size in pads]
    return None


def _takes_pieces(op: Op, joint: _Joint) -> bool:
    """Whether `_Cutter.consume` can restate this user of a joined value."""
    if window := _window(op):
        return window[joint.axis] in joint.ranges
    return is_plain_product(op) or (op.name in REDUCTIONS and op.output.dtype in FLOATS)


def _consumers(root: Value, joint: _Joint) -> dict[Op, tuple[int, _Joint]]:
    """What ends the elementwise work on joined scores, each with the operand that is joined.

    Nothing unless that work is a softmax for a product, and no step of it needs the array whole.
    """
    joints, found = {root: joint}, dict[Op, tuple[int, _Joint]]()
    pending = [root]
    for value in pending:
        joint = joints[value]
        if value.returned or len(pending) > _MAX_VALUES or not all(map(_is_open, value.users)):
            return {}
        for op in value.users:
            if op.name in elementwise.NAMES and op.output.shape == value.shape:
                after = joint
            elif op.name in REGROUPINGS and joint.axis in _kept_axes(op):
                after = _Joint(_kept_axes(op)[joint.axis], joint.ranges)
            elif _takes_pieces(op, joint):
                found[op] = op.inputs.index(value), joint
                continue
            else:
                return {}
            pending += [op.output] * (op.output not in joints)
            if joints.setdefault(op.output, after) != after:
                return {}
    has_maximum = any(
        op.name == "reduce_max" and joint.axis in op.params["axes"]
        for op, (_, joint) in found.items()
    )
    return found if has_maximum and any(op.name not in REDUCTIONS for op in found) else {}


class _Cutter:
    """Appends to a graph the operations that make pieces of its values."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made: dict[tuple[Value, int, Range], Value] = {}

    def _trace(self, like: Op, fn: Callable[..., jax.Array], *args: Value) -> Value:
        return self._graph.trace(like, fn, *args)[0]

    def _again(self, op: Op, args: Sequence[Value], **changed: object) -> Value:
        params = {**op.params, **changed}
        return self._trace(op, functools.partial(op.primitive.bind, **params), *args)

    def _cut(self, user: Op, value: Value, axis: int, span: Range, depth: int = 0) -> Value:
        """`span` of `value` along `axis`, made from no more of its operands than it needs."""
        if not value.shape or value.shape[axis] == 1:
            return value
        key, op = (value, axis, span), value.op
        if key not in self._made or getattr(self._made[key].op, "dead", False):
            is_open = op is not None and depth < _MAX_DEPTH and _is_open(op)
            made = self._through(op, axis, span, depth + 1) if op and is_open else None
            self._made[key] = made or self._trace(
                user, lambda x: lax.slice_in_dim(x, *span, axis=axis), value
            )
        return self._made[key]

    def _through(self, op: Op, axis: int, span: Range, depth: int) -> Value | None:
        shape = (*op.output.shape[:axis], span[1] - span[0], *op.output.shape[axis + 1 :])
        if op.name in elementwise.NAMES:
            return self._again(op, [self._cut(op, x, axis, span, depth) for x in op.inputs])
        if is_plain_product(op):
            role = products.axes(op).result[axis]
            return self._again(op, self._operands(op, role, span, depth))
        if op.name in REGROUPINGS:
            sources = [d for d, place in _kept_axes(op).items() if place == axis]
            x = self._cut(op, op.inputs[0], sources[0], span, depth) if sources else op.inputs[0]
            if op.name == "broadcast_in_dim":
                return self._again(op, [x], shape=shape)
            if op.name == "transpose":
                return self._again(op, [x])
            return self._trace(op, lambda x: x.reshape(shape), x) if sources else None
        joint, pieces = _joint(op) or (None, [])
        if joint is None or joint.axis != axis or span not in joint.ranges:
            return None
        piece = pieces[joint.ranges.index(span)]
        return piece if piece.shape else self._trace(op, lambda x: lax.broadcast(x, shape), piece)

    def _operands(self, op: Op, role: products.Role, span: Range, depth: int = 0) -> list[Value]:
        axes = products.axes(op)
        return [
            self._cut(op, x, roles.index(role), span, depth) if role in roles else x
            for x, roles in zip(op.inputs, (axes.lhs, axes.rhs), strict=True)
        ]

    def consume(self, op: Op, operand: int, joint: _Joint) -> Value:
        """The result of `op`, from the pieces of one operand."""
        if window := _window(op):
            piece = self._cut(op, op.inputs[0], joint.axis, window[joint.axis])
            if piece.shape == op.output.shape:
                return piece
            window[joint.axis] = 0, piece.shape[joint.axis]
            starts, stops = zip(*window, strict=True)
            return self._trace(op, lambda x: lax.slice(x, starts, stops), piece)
        if op.name in REDUCTIONS:
            pieces = [self._cut(op, op.inputs[0], joint.axis, span) for span in joint.ranges]
            return self._trace(op, functools.partial(_reduced, op, joint.axis), *pieces)
        axes = products.axes(op)
        role = (axes.lhs, axes.rhs)[operand][joint.axis]
        operands = [self._operands(op, role, span) for span in joint.ranges]
        if role in axes.result:
            parts = [self._again(op, pair) for pair in operands]
            return self._trace(op, lambda *xs: lax.concatenate(xs, axes.result.index(role)), *parts)
        parts = [self._again(op, pair, preferred_element_type=F32) for pair in operands]
        dtype = op.output.dtype
        return self._trace(op, lambda *xs: functools.reduce(lax.add, xs).astype(dtype), *parts)


def _reduced(op: Op, axis: int, *pieces: jax.Array) -> jax.Array:
    axes = op.params["axes"]
    if axis not in axes:
        place = axis - sum(d < axis for d in axes)
        return lax.concatenate([op.primitive.bind(x, **op.params) for x in pieces], place)

    def reduce(x: jax.Array) -> jax.Array:
        # One column is a row value, which a chain can compute beside its own statistics.
        is_column = all(x.shape[d] == 1 for d in axes)
        return jnp.squeeze(x, axes) if is_column else op.primitive.bind(x, **op.params)

    if op.name == "reduce_max":
        return functools.reduce(lax.max, map(reduce, pieces))
    total = functools.reduce(lax.add, (reduce(x.astype(F32)) for x in pieces))
    return total.astype(op.output.dtype)


def take_apart(graph: Graph) -> bool:
    """Restates each softmax whose scores are joined to others. False if `graph` has none."""
    consumers: dict[Op, tuple[int, _Joint]] = {}
    for op in graph.ops:
        if op.name not in ("concatenate", "pad") or not _is_open(op) or not (joined := _joint(op)):
            continue
        found = _consumers(op.output, joined[0]) if len(joined[1]) <= _MAX_PIECES else {}
        if found and any(leaf.op and is_inner(leaf.op) for leaf in cone(op.output)[1]):
            consumers = found | consumers
    if not consumers:
        return False
    ops, graph.ops, cutter = graph.ops, [], _Cutter(graph)
    for op in ops:
        graph.ops.append(op)
        if op in consumers and not op.dead:
            graph.replace(op.output, cutter.consume(op, *consumers[op]))
    graph.prune()
    return True
