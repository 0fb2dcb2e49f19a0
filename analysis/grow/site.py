"""The neighbourhood of a product: every operation that its kernel could absorb.

Finding it looks only at the shape of the graph, and is cheap. Index maps are then built once for
each distinct `signature`, so the equal layers of a model are analysed once.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from analysis.grow import limits
from analysis.grow.downstream import find_downstream
from analysis.grow.norms import find_head
from analysis.grow.observed import Observed
from analysis.grow.upstream import find_upstream
from analysis.program.graph import Op, Value
from analysis.rules.support import is_fusible_by_xla


def _in_order(upstream: Sequence[Op], head: Sequence[Op]) -> list[Op]:
    """Both, each after its operands: `head` comes just before all that depends on it."""
    later = set(head)
    for op in upstream:
        if any(value.op in later for value in op.inputs):
            later.add(op)
    earlier = [op for op in upstream if op not in later]
    return [*earlier, *head, *(op for op in upstream if op in later)]


class Site:
    """One product of `ops`, and what surrounds it.

    Attributes:
        products: that product and, unless it is `alone`, the siblings that meet it.
        downstream: operations on their results that an epilogue could hold, in order.
        upstream: operations that a prologue, or a load in the epilogue, could hold, in order.
        head: a norm's sum before those, and the work on its terms, which the k loop could hold.
        blocked: neighbouring operations that are in neither, each with why.
        waiting: operations that must run after the kernel, up to position `end`.
        ops, values: all of the above numbered, in the same way at sites of equal `signature`.
        rounded: values that the kernel must round to their type, as they are observed.
        once: operations that XLA must not compute again if the kernel computes them.
    """

    def __init__(
        self, ops: Sequence[Op], position: int, observed: Observed, alone: bool = False
    ) -> None:
        after = find_downstream(ops, position, alone)
        self.products, self.downstream, self.blocked = after.products, after.ops, after.blocked
        self.waiting, self.end = after.waiting, after.end
        self.upstream = find_upstream(self.products, self.downstream, observed, self.blocked)
        # A norm's factor takes a rounding with it, which another copy of the product would show.
        is_observed = any(op.output in observed for op in self.products)
        self.head = [] if is_observed else find_head(self.products, self.upstream)
        self.ops = [*_in_order(self.upstream, self.head), *self.products, *self.downstream]
        self.values = list(
            dict.fromkeys(v for op in self.ops for v in itertools.chain(op.inputs, op.outputs))
        )
        # A kernel's casts round as it is.
        self.rounded = {
            op.output
            for op in self.ops
            if observed.must_round(op) and op.name != "convert_element_type"
        }
        self.once = {op for op in self.downstream if not observed.may_repeat(op)}

    @property
    def signature(self) -> Hashable:
        number = {value: i for i, value in enumerate(self.values)}
        inside = set(self.ops)

        def demand(value: Value) -> Hashable:
            others = limits.other_users(value, inside)
            hard = sum(not is_fusible_by_xla(user) for user in others)
            return value.returned, bool(others), hard, value in self.rounded, value.op in self.once

        return (
            len(self.upstream),
            tuple(
                (op.primitive, *op.params.items(), *map(number.get, op.inputs), demand(op.output))
                for op in self.ops
            ),
            tuple((v.aval, v.scalar is None or np.array(v.scalar).tobytes()) for v in self.values),
        )
