"""Reads one element of a value as an expression, by following its definition upstream."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import numpy as np

from analysis.dtypes import BF16, F16
from analysis.ir.guard import ALWAYS
from analysis.ir.index import ZERO, flatten
from analysis.ir.nodes import Apply, Load, Node, constant, convert
from analysis.program.graph import Op, Value
from analysis.rules import elementwise, movement
from analysis.rules.movement import Coordinates


def operand_coordinates(value: Value, at: Coordinates) -> Coordinates:
    """Elementwise primitives broadcast scalars, and axes of size 1."""
    return tuple(ZERO if size == 1 else c for c, size in zip(at, value.shape, strict=False))


def apply(op: Op, args: Sequence[Node]) -> Node:
    """The elementwise operation `op` on one element of each operand."""
    if op.name in elementwise.IDENTITIES:
        return args[0]
    if op.name == "convert_element_type":
        return convert(args[0], op.output.dtype)
    if op.name in elementwise.CASTS:
        return Apply(op.output.dtype, elementwise.CASTS[op.name], tuple(args), ())
    params = tuple(int(op.params[name]) for name in elementwise.TABLE[op.name].params)
    return Apply(op.output.dtype, op.name, tuple(args), params)


def _may_be_wide(node: Node) -> bool:
    return isinstance(node, Apply) and node.dtype in (BF16, F16) and node.op != "convert"


class Reader:
    """Looks through the operations in `absorb`. Any other value is loaded, as array `number(v)`.

    XLA runs those in `repeated` too. Where one of them widens a value, the kernel must see the bits
    that XLA does: else `x - mean(x)` would not be zero for a constant `x`.
    """

    def __init__(
        self, absorb: Container[Op], number: Callable[[Value], int], repeated: Container[Op] = ()
    ) -> None:
        self._absorb, self._number, self._repeated = absorb, number, repeated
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
        args = [self(v, operand_coordinates(v, at)) for v in op.inputs]
        if op in self._repeated and op.name == "convert_element_type" and _may_be_wide(args[0]):
            args = [Apply(args[0].dtype, "stored", tuple(args), ())]
        return apply(op, args)
