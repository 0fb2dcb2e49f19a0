"""The neighbourhood of a product: every operation that its kernel could absorb.

Finding it looks only at the shape of the graph, and is cheap. Index maps are then built once for
each distinct `signature`, so the equal layers of a model are analysed once.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from analysis import dtypes
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import movement, products, reductions, support

# Bounds on one kernel, which keep the analysis linear in the length of the program.
_LOOKAHEAD, _MAX_OPERATIONS, _MAX_DEPTH, MAX_ACCUMULATORS = 200, 96, 40, 8

_TOO_LARGE = Refusal("the kernel already holds as many operations as one may")
_LATE = Refusal("it needs the whole product first")


def is_fusible_by_xla(op: Op) -> bool:
    """Whether an operation can recompute its operand on the fly, without it being in memory."""
    return op.name in support.RECOMPUTABLE or op.name in reductions.KINDS


class Site:
    """One product of `ops`, and what surrounds it.

    Attributes:
        products: that product, and later ones on the same left operand that meet it.
        downstream: operations on their results that an epilogue could hold, in order.
        upstream: operations that a prologue, or a load in the epilogue, could hold, in order.
        blocked: neighbouring operations that are in neither, each with why.
        waiting: operations that must run after the kernel, up to position `end`.
        ops, values: all of the above numbered, in the same way at sites of equal `signature`.
    """

    def __init__(self, ops: Sequence[Op], position: int) -> None:
        self.blocked: dict[Op, Refusal] = {}
        met = self._look_ahead(ops, position, None)
        if len(met) < len(self.products):
            self._look_ahead(ops, position, met)
        self._look_back()
        self.ops = [*self.upstream, *self.products, *self.downstream]
        self.values = list(
            dict.fromkeys(v for op in self.ops for v in itertools.chain(op.inputs, op.outputs))
        )

    def _look_ahead(self, ops: Sequence[Op], position: int, siblings: set[Op] | None) -> set[Op]:
        """Finds what follows the product, and returns the products that meet it."""
        first = ops[position]
        self.products, self.downstream, self.end = [first], list[Op](), position + 1
        self.waiting: set[Op] = set()
        self.blocked.clear()
        if support.summed_axes(first):
            return {first}
        roots: dict[Value, frozenset[Op]] = {first.output: frozenset({first})}
        late: set[Value] = set()  # Values that exist only once the kernel has finished.
        met, unseen = {first}, set(first.output.users)
        for index in range(position + 1, min(position + _LOOKAHEAD, len(ops))):
            op = ops[index]
            if not unseen:
                break
            if op.dead:
                continue
            sources = [roots[v] for v in op.inputs if v in roots]
            is_late = not late.isdisjoint(op.inputs)
            if not sources and not is_late:
                if not self._is_sibling(op, siblings):
                    continue
                self.products.append(op)
                sources = [frozenset({op})]
            else:
                unseen.discard(op)
                self.waiting.add(op)
                if op.effects:
                    break  # Nothing may be moved across it.
                refusal = self._refuse(op, roots, is_late) if sources else None
                if refusal or not sources:
                    late.update(op.outputs)
                    self.blocked[op] = refusal or _LATE
                    continue
                if op.name in reductions.KINDS:
                    late.update(op.outputs)
                self.downstream.append(op)
            self.end = index + 1
            if op.output not in late:
                roots[op.output] = frozenset().union(*sources)
                unseen.update(op.output.users)
                if first in roots[op.output]:
                    met |= roots[op.output]
        return met

    def _is_sibling(self, op: Op, allowed: set[Op] | None) -> bool:
        first = self.products[0]
        return (
            op.primitive is first.primitive
            and (allowed is None or op in allowed)
            and len(self.products) < MAX_ACCUMULATORS
            and op.inputs[::2] == first.inputs[::2]
            and op.inputs[1].aval == first.inputs[1].aval
            and op.params == first.params
        )

    def _refuse(self, op: Op, derived: Iterable[Value], is_late: bool) -> Refusal | None:
        if op.name in products.NAMES:
            return Refusal("it is another product")
        if refusal := support.obstacle(op):
            return refusal
        if is_late:
            return Refusal("another of its operands needs the whole product first")
        if dtypes.bits(op.output.dtype) < 8:
            return Refusal("kernels do not write arrays of 4-bit elements")
        if len(self.downstream) == _MAX_OPERATIONS:
            return _TOO_LARGE
        if op.name in movement.PULL:
            if op.name not in movement.PUSH or op.output.size > sum(v.size for v in op.inputs):
                return Refusal("it does not take each element of the product to one place")
            if not all(v in derived or v.size == 0 for v in op.inputs):
                return Refusal("it joins the product to other arrays")
        return None

    def _look_back(self) -> None:
        inside = {*self.products, *self.downstream}
        parts = [[op.inputs[side] for op in self.products] for side in (0, 1)]
        parts.append([v for op in self.downstream for v in op.inputs if v.op not in inside])
        cone: dict[Op, None] = {}

        def gather(value: Value, depth: int, most: int) -> None:
            op = value.op
            if op is None or op in cone or op in self.blocked:
                return
            refusal = support.obstacle(op)
            if not refusal and op.name not in support.RECOMPUTABLE:
                kind = "is another product" if op.name in products.NAMES else "is a reduction"
                refusal = Refusal(f"it {kind}, so it runs first")
            if not refusal and (depth > _MAX_DEPTH or len(cone) > most):
                refusal = _TOO_LARGE
            if refusal:
                self.blocked[op] = refusal
                return
            for operand in op.inputs:
                gather(operand, depth + 1, most)
            cone[op] = None

        for roots in parts:  # A long history of one operand takes nothing from the others.
            most = len(cone) + _MAX_OPERATIONS
            for root in roots:
                gather(root, 0, most)
        for extents in self.products[0].inputs[2:]:
            if extents.op is not None:
                self.blocked.setdefault(
                    extents.op, Refusal("a kernel reads its extents from memory")
                )

        # The arrays that are read to compute a value, if it is computed here.
        leaves: dict[Value, frozenset[Value]] = {}
        for op in cone:
            value = op.output
            below = frozenset().union(*(leaves.get(v, {v}) for v in op.inputs))
            others = [user for user in value.users if user not in cone and user not in inside]
            if value.returned or others:
                stored = value.returned or not all(
                    is_fusible_by_xla(user) or user.name in products.NAMES for user in others
                )
                cost = sum(min(v.size, value.size) * dtypes.bits(v.dtype) // 8 for v in below)
                if cost > value.nbytes * (0.75 if stored else 1.5):
                    self.blocked[op] = Refusal(
                        "it has other users, and reading it is cheaper than computing it again"
                    )
                    continue
            leaves[value] = below
        wanted = set(itertools.chain(*parts))
        self.upstream: list[Op] = []
        for op in reversed(cone):
            if op.output in wanted and op.output in leaves:
                self.upstream.append(op)
                wanted.update(op.inputs)
        self.upstream.reverse()

    @property
    def repeated(self) -> set[Op]:
        """The operations upstream that XLA must also run, for users outside the site."""
        alone, repeated = set(self.ops), set()
        for op in reversed(self.upstream):
            if op.output.returned or not alone.issuperset(op.output.users):
                alone.remove(op)
                repeated.add(op)
        return repeated

    @property
    def signature(self) -> Hashable:
        number = {value: i for i, value in enumerate(self.values)}
        inside = set(self.ops)

        def demand(value: Value) -> Any:
            others = [user for user in value.users if user not in inside]
            hard = sum(not is_fusible_by_xla(user) for user in others)
            return value.returned, bool(others), hard

        return (
            len(self.upstream),
            tuple(
                (op.primitive, *op.params.items(), *map(number.get, op.inputs), demand(op.output))
                for op in self.ops
            ),
            tuple((v.aval, v.scalar is None or np.array(v.scalar).tobytes()) for v in self.values),
        )
