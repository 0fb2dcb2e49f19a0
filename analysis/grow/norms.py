"""A norm before a product, whose sum of squares the kernel takes from the tiles that it multiplies.

That sum is known only when the k loop ends, so the norm's factor then multiplies the finished
product. This moves a cast that only feeds a product. It holds for squares alone, which leave the
range of f32 long before the unscaled product does. A mean could be taken out only by cancellation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import TypeGuard

from analysis.dtypes import BF16, F32
from analysis.grow.reader import Reader
from analysis.ir.index import Read, coordinate
from analysis.ir.nodes import Apply, Load, Node, RowSum, constant, convert, unwidened
from analysis.ir.terms import find
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise, support
from analysis.rules.movement import Coordinates

_MOST_STEPS = 4  # From the values that a prologue reads to their sum: casts, and a square.
_NO_FACTOR = Refusal("its statistic is no factor of the whole row")


def find_head(multiplied: Sequence[Op], upstream: Sequence[Op]) -> list[Op]:
    """A sum that serves only the left operands of `multiplied`, after the work on its terms."""
    inside, read = set(upstream), {value for op in upstream for value in op.inputs}

    @functools.cache
    def serves(op: Op) -> bool:
        value = op.output
        others = (x for x in value.users if x not in multiplied or value in x.inputs[1:])
        return not value.returned and all(user in inside and serves(user) for user in others)

    def is_step(op: Op | None) -> TypeGuard[Op]:
        return op is not None and op.name in elementwise.NAMES and not support.obstacle(op)

    for total in (value.op for op in upstream for value in op.inputs):
        if total is None or total.name != "reduce_sum" or support.obstacle(total):
            continue
        head = [total]
        while len(head) <= _MOST_STEPS and (terms := head[0].inputs[0]) not in read:
            if not is_step(terms.op) or terms.op in inside:
                break
            head.insert(0, terms.op)
        if head[0].inputs[0] in read and serves(total):
            return head
    return []


class SummingReader(Reader):
    """Reads `total`, a sum over the `extent` of k, as a `RowSum`. `terms` then has its term."""

    def __init__(
        self,
        absorb: Container[Op],
        number: Callable[[Value], int],
        exact: Container[Value],
        total: Op,
        extent: int,
    ) -> None:
        super().__init__(absorb, number, exact)
        self._total, self._extent = total, extent
        self.terms: list[Node] = []

    def _define(self, value: Value, at: Coordinates) -> Node:
        if value.op is not self._total:
            return super()._define(value, at)
        (source,), (axis, *others) = self._total.inputs, self._total.params["axes"]
        is_row = not any("k" in place.names for place in at)
        if others or not is_row or source.shape[axis] != self._extent or value.dtype != F32:
            raise Refusal("its sum is not along the axis that the product sums over")
        term = self(source, (*at[:axis], coordinate("k", self._extent), *at[axis:]))
        if not _is_square(unwidened(term)):
            raise Refusal("its sum is not one of squares")
        self.terms.append(term)
        return RowSum(F32, len(self.terms) - 1)

    def factored(self, operand: Node) -> tuple[Node, Node]:
        """`operand` without the norm's factor, and that factor."""
        rest, factor = _split(operand)
        if factor is None or find(find(factor, Read), RowSum):
            raise _NO_FACTOR
        for term in (self.terms[total.number] for total in find(factor, RowSum)):
            if not (term.names <= rest.names and set(find(term, Load)) <= set(find(rest, Load))):
                raise Refusal("its sum reads other values than the product does")
        return rest, factor


def _is_square(node: Node) -> bool:
    match node:
        case Apply(_, "square", _) | Apply(_, "integer_pow", _, (2,)):
            return True
        case Apply(_, "mul", (x, y)):
            return x is y
    return False


def _split(node: Node) -> tuple[Node, Node | None]:
    """Takes the one factor that depends on a row's sum out of a product of factors."""

    def is_factor(x: Node) -> bool:
        return "k" not in x.names and bool(find(x, RowSum))

    if not find(node, RowSum):
        return node, None
    if node.dtype not in (F32, BF16):  # What the factor brought into range must stay there.
        raise _NO_FACTOR
    match node:
        case Apply(dtype, "convert", (x,)):
            rest, factor = _split(x)
            stored = unwidened(rest)  # With no gain, what is left is the array itself.
            return stored if stored.dtype == dtype else convert(rest, dtype), factor
        case Apply(_, "div", (x, y)) if is_factor(y) and not find(x, RowSum):
            return x, constant(1, F32).apply("div", convert(y, F32))
        case Apply(_, "mul", operands):
            for x, y in (operands, operands[::-1]):
                if is_factor(y) and not find(x, RowSum):
                    return x, convert(y, F32)
                if not find(x, RowSum):
                    rest, factor = _split(y)
                    return rest * x, factor
    raise _NO_FACTOR
