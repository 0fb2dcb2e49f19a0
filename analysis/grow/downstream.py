"""Finds what follows a product: the operations that an epilogue could hold, and its siblings."""

from __future__ import annotations

from collections.abc import Container, Sequence

from analysis import dtypes
from analysis.grow import limits
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import movement, products, reductions, support, updates

LATE = "it needs the whole product first"


def is_statistic(op: Op) -> bool:
    """Whether `op` reduces rows so short that a tile could hold them, and go on from the result."""
    return (
        op.name in reductions.KINDS
        and not op.name.startswith("arg")
        and op.inputs[0].size <= op.output.size * limits.LONGEST_RUN
    )


class Downstream:
    """One scan of the operations after the product at `position`.

    A *sibling* is a later product of the same left operand. Only those in `siblings` are taken, or
    any if that is None.

    Attributes:
        products: the product and its siblings.
        met: those of `products` whose results meet the first one's in an operation.
        ops: operations on their results that an epilogue could hold, in order.
        blocked: operations on those results that it could not, each with why.
        waiting: operations that must run after the kernel, up to position `end`.
    """

    def __init__(self, ops: Sequence[Op], position: int, siblings: Container[Op] | None) -> None:
        first = ops[position]
        self.products, self.met, self.end = [first], {first}, position + 1
        self.ops: list[Op] = []
        self.blocked: dict[Op, Refusal] = {}
        self.waiting: set[Op] = set()
        self._siblings = siblings
        # For each value that the kernel could hold, the products that it comes from.
        self._sources = {first.output: frozenset({first})}
        self._depth = {first.output: 0}
        self._rows: set[Value] = set()  # Statistics of short rows, and what is made of them alone.
        self._late: set[Value] = set()  # Values that exist only once the kernel has finished.
        self._foreign: set[Value] = (
            set()
        )  # Values of later products, which would have to run first.
        self._awaited: set[Value] = set()  # Those of them that the epilogue reads.
        # The devices' partial products are summed before anything else is done with them.
        self._unseen = set() if support.summed_axes(first) else set(first.output.users)
        for index in range(position + 1, min(position + limits.LOOKAHEAD, len(ops))):
            if not self._unseen:
                break
            if not ops[index].dead and self._visit(ops[index]):
                self.end = index + 1

    def _visit(self, op: Op) -> bool:
        """Sorts one operation, and says whether the kernel could hold it."""
        held = [value for value in op.inputs if value in self._sources]
        is_late = not self._late.isdisjoint(op.inputs)
        if not held and not is_late:
            if is_sibling := self._is_sibling(op):
                self.products.append(op)
                self._hold(op.output, frozenset({op}), 0)
            elif op.name in products.NAMES or not self._foreign.isdisjoint(op.inputs):
                self._foreign.update(op.outputs)
            return is_sibling
        self._unseen.discard(op)
        self.waiting.add(op)
        if op.effects:
            self._unseen.clear()  # Nothing may be moved across it.
            return False
        if refusal := self._refusal(op, held, is_late) if held else Refusal(LATE):
            self._late.update(op.outputs)
            self.blocked[op] = refusal
            return False
        self.ops.append(op)
        self._awaited |= self._foreign.intersection(op.inputs)
        if is_statistic(op):
            # No sibling is worth its accumulator just for a statistic.
            self._hold(op.output, frozenset(), self._depth_of(op, held))
            self._rows.add(op.output)
        elif op.name in reductions.KINDS or op.name in updates.NAMES:
            self._late.add(op.output)
        else:
            sources = frozenset[Op]().union(*(self._sources[value] for value in held))
            self._hold(op.output, sources, self._depth_of(op, held))
            if self._rows.issuperset(held):
                self._rows.add(op.output)
        return True

    def _hold(self, value: Value, sources: frozenset[Op], depth: int) -> None:
        self._sources[value], self._depth[value] = sources, depth
        self._unseen.update(value.users)
        if self.products[0] in sources:
            self.met |= sources

    def _depth_of(self, op: Op, held: Sequence[Value]) -> int:
        # After a product, a movement leaves the expression as it is. A reshape deepens the address.
        own = 2 * (op.name == "reshape") if op.name in movement.PUSH else limits.depth(op)
        return own + max(self._depth[value] for value in held)

    def _is_sibling(self, op: Op) -> bool:
        first = self.products[0]
        return (
            op.primitive is first.primitive
            and (self._siblings is None or op in self._siblings)
            and len(self.products) < limits.ACCUMULATORS
            and op.inputs[::2] == first.inputs[::2]
            and op.inputs[1].aval == first.inputs[1].aval
            and op.params == first.params
        )

    def _refusal(self, op: Op, held: Sequence[Value], is_late: bool) -> Refusal | None:
        if op.name in products.NAMES:
            return Refusal("it is another product")
        if refusal := support.obstacle(op):
            return refusal
        if is_late:
            return Refusal("another of its operands needs the whole product first")
        if dtypes.bits(op.output.dtype) < 8:
            return Refusal("kernels do not write arrays of 4-bit elements")
        if len(self.ops) == limits.OPERATIONS or self._depth_of(op, held) > limits.DOWNSTREAM_DEPTH:
            return limits.TOO_LARGE
        awaited = self._awaited | self._foreign.intersection(op.inputs)
        if len(awaited) > len(self.products) + limits.LATER_PRODUCTS:
            return Refusal("it also needs a later product, whose own kernel can do it")
        if op.name in updates.NAMES and held != [updates.update(op)]:
            return Refusal("the product is not just the values that it writes")
        is_spread = op.name == "broadcast_in_dim" and self._rows.issuperset(held)
        if op.name in movement.PULL and not is_spread:
            if op.name not in movement.PUSH or op.output.size > sum(v.size for v in op.inputs):
                return Refusal("it does not take each element of the product to one place")
            if not all(value in self._sources or value.size == 0 for value in op.inputs):
                return Refusal("it joins the product to other arrays")
        return None


def find_downstream(ops: Sequence[Op], position: int, alone: bool) -> Downstream:
    """What follows a product, with the siblings that meet it unless it is to stay `alone`."""
    found = Downstream(ops, position, () if alone else None)
    return found if len(found.met) == len(found.products) else Downstream(ops, position, found.met)
