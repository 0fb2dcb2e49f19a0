"""Reads one element of a value as an expression, by following its definition upstream."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import numpy as np

from analysis.dtypes import BOOL, is_float
from analysis.ir.guard import ALWAYS
from analysis.ir.index import ZERO, flatten
from analysis.ir.nodes import Apply, Load, Node, constant, convert, select
from analysis.program.graph import Op, Value
from analysis.rules import elementwise, movement
from analysis.rules.movement import Coordinates


def operand_coordinates(value: Value, at: Coordinates) -> Coordinates:
    """Elementwise primitives broadcast scalars, and axes of size 1."""
    return tuple(ZERO if size == 1 else c for c, size in zip(at, value.shape, strict=False))


def rounded(node: Node) -> Node:
    """`node` with the bits that it would have in memory, and no more."""
    is_rounded = isinstance(node, Apply) and node.op == "stored"
    return node if is_rounded else Apply(node.dtype, "stored", (node,), ())


def _masked(op: Op, args: Sequence[Node]) -> Node | None:
    """An array times a mask of its shape, as a select. So XLA has it, which hides a masked NaN."""
    for mask, node, other in zip(op.inputs, args, args[::-1], strict=True):
        cast = mask.op
        if cast is None or cast.name != "convert_element_type" or cast.inputs[0].dtype != BOOL:
            continue
        if is_float(mask.dtype) and op.inputs[0].shape == op.inputs[1].shape:
            if isinstance(node, Apply) and node.op == "convert":
                return select(node.args[0], other, 0)
            return select(node.compare("ne", 0), other, 0)
    return None


def apply(op: Op, args: Sequence[Node]) -> Node:
    """The elementwise operation `op` on one element of each operand."""
    if op.name in elementwise.IDENTITIES:
        return args[0]
    if op.name == "convert_element_type":
        return convert(args[0], op.output.dtype)
    if op.name in elementwise.CASTS:
        return Apply(op.output.dtype, elementwise.CASTS[op.name], tuple(args), ())
    if op.name == "mul" and (masked := _masked(op, args)):
        return masked
    params = tuple(int(op.params[name]) for name in elementwise.TABLE[op.name].params)
    if op.name == "reduce_precision" and elementwise.has_format(op.output.dtype, *params):
        return rounded(args[0])
    return Apply(op.output.dtype, op.name, tuple(args), params)


class Reader:
    """Looks through the operations in `absorb`. Any other value is loaded, as array `number(v)`.

    Values in `exact` are rounded to their type before anything uses them.
    """

    def __init__(
        self, absorb: Container[Op], number: Callable[[Value], int], exact: Container[Value] = ()
    ) -> None:
        self._absorb, self._number, self._exact = absorb, number, exact
        self._read: dict[tuple[Value, Coordinates], Node] = {}

    def __call__(self, value: Value, at: Coordinates) -> Node:
        if (value, at) not in self._read:
            self._read[value, at] = self._define(value, at)
        return self._read[value, at]

    def _define(self, value: Value, at: Coordinates) -> Node:
        op = value.op
        if value.scalar is not None:
            return constant(np.asarray(value.scalar).astype(value.dtype), value.dtype)
        if op is None or op not in self._absorb:
            return Load(value.dtype, self._number(value), flatten(at, value.shape), ALWAYS)
        if op.name in movement.PULL:
            return movement.PULL[op.name](op, at, self)
        node = apply(op, [self(v, operand_coordinates(v, at)) for v in op.inputs])
        return rounded(node) if value in self._exact else node
