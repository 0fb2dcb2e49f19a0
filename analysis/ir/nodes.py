"""Kernel values: one element of an array, as an expression of the product's coordinates.

No movement appears here. Reshapes, broadcasts and slices have all become the address of a `Load`.
"""

from __future__ import annotations

import ast
import functools
import operator
from typing import Any

from analysis.dtypes import BOOL, DType, holds, is_float
from analysis.ir.guard import ALWAYS, NEVER, Guard
from analysis.ir.index import Index
from analysis.ir.terms import Term

type Operand = Node | float | int


class Node(Term):
    """A value of type `dtype` at each coordinate. Operators build `Apply` nodes."""

    dtype: DType

    def apply(self, op: str, *others: Operand, dtype: DType | None = None) -> Node:
        args = (self, *(o if isinstance(o, Node) else constant(o, self.dtype) for o in others))
        return Apply(self.dtype if dtype is None else dtype, op, args, ())

    def compare(self, op: str, other: Operand) -> Node:
        other = other if isinstance(other, Node) else constant(other, self.dtype)
        if isinstance(self, Constant) and isinstance(other, Constant):
            return constant(getattr(operator, op)(self.value, other.value), BOOL)
        return self.apply(op, other, dtype=BOOL)

    def __add__(self, other: Operand) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Node:
        return self.apply("mul", other)

    def __and__(self, other: Operand) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Node:
        return self.apply("or", other)

    def __lshift__(self, other: Operand) -> Node:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Node:
        """An arithmetic shift of a signed value, and a logical one of an unsigned value."""
        return self.apply("shr", other)


class Constant(Node):
    """A number, kept as text so that NaN equals itself and -0.0 differs from 0.0."""

    text: str

    @property
    def value(self) -> Any:
        return float(self.text) if is_float(self.dtype) else ast.literal_eval(self.text)


class Load(Node):
    """An element of input number `array`. Memory is not touched where `guard` fails."""

    array: int
    address: Index
    guard: Guard


class Position(Node):
    """The value of an index map itself, as `iota` gives it."""

    index: Index


class Holds(Node):
    """Whether a guard holds."""

    guard: Guard

    def rebuilt(self, *fields: Any) -> Node:
        return holding(fields[1])


class Accumulator(Node):
    """The result of product number `number`."""

    number: int

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({"accumulator"})


class RowSum(Node):
    """The total over k of a row's term number `number`, kept beside the products."""

    number: int

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({"accumulator"})


class Statistic(Node):
    """The "add", "max" or "min" of `value` over each `run` consecutive values of `along`.

    It is known at every coordinate of the run, so a tile must hold whole runs.
    """

    op: str
    value: Node
    along: Index
    run: int


class Apply(Node):
    """An elementwise operation."""

    op: str
    args: tuple[Node, ...]
    params: tuple[Any, ...]

    def rebuilt(self, *fields: Any) -> Node:
        dtype, op, args, params = fields
        if op == "convert":
            return convert(args[0], dtype)
        return select(*args) if op == "select" else Apply(dtype, op, args, params)


def constant(value: Any, dtype: DType) -> Constant:
    kind = float if is_float(dtype) else bool if dtype == BOOL else int
    return Constant(dtype, repr(kind(value)))


def holding(guard: Guard) -> Node:
    return constant(guard is ALWAYS, BOOL) if guard in (ALWAYS, NEVER) else Holds(BOOL, guard)


def select(condition: Node, then: Operand, otherwise: Operand) -> Node:
    dtype = next(x.dtype for x in (then, otherwise) if isinstance(x, Node))
    a, b = (x if isinstance(x, Node) else constant(x, dtype) for x in (then, otherwise))
    if isinstance(condition, Constant):
        return a if condition.value else b
    return a if a is b else Apply(dtype, "select", (condition, a, b), ())


def convert(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if isinstance(node, Constant) and holds(dtype, node.dtype):
        return constant(node.value, dtype)
    return Apply(dtype, "convert", (node,), ())


def unwidened(node: Node) -> Node:
    """`node` without the exact conversions at its end."""
    while isinstance(node, Apply) and node.op == "convert":
        if not holds(node.dtype, node.args[0].dtype):
            break
        node = node.args[0]
    return node
