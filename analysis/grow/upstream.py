"""Finds what comes before a kernel: the operations that it could do as it reads."""

from __future__ import annotations

import collections
from collections.abc import Container, Hashable, Sequence

from analysis import dtypes
from analysis.grow import limits
from analysis.grow.observed import Observed
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import movement, products, support, updates

_CHEAPER = Refusal("it has other users, and reading it is cheaper than computing it again")
_OBSERVED = Refusal(
    "it runs first and is computed once, as a comparison or a maximum could tell two results apart"
)


class _Part:
    """The left operands, the right ones or the epilogue, and what absorbing has added to them.

    A *view* is one way in which a value is indexed: the movements between it and the kernel.
    """

    def __init__(self, roots: Sequence[Value], spare_loads: int) -> None:
        self.roots = roots
        self.views: dict[Value, set[Hashable]] = collections.defaultdict(set)
        for root in roots:
            self.views[root].add(())
        self._depth = dict.fromkeys(roots, 0)
        self._spare_loads, self._evaluations = spare_loads, 0

    def _new_views(self, op: Op) -> set[tuple[Value, Hashable]]:
        views = self.views[op.output]
        found: set[tuple[Value, Hashable]]
        if op.name in movement.PULL:
            found = {(v, (view, op, i)) for view in views for i, v in enumerate(op.inputs)}
        else:
            found = {(value, view) for view in views for value in op.inputs}
        return {(v, view) for v, view in found if v.scalar is None and view not in self.views[v]}

    def has_room(self, op: Op) -> bool:
        count = len(self.views[op.output])
        return (
            self._depth[op.output] + limits.depth(op) <= limits.UPSTREAM_DEPTH
            and self._evaluations + count <= limits.EVALUATIONS
            and len(self._new_views(op)) - count <= self._spare_loads
        )

    def absorb(self, op: Op) -> None:
        """Operations come last to first, so every view of the result is known by now."""
        new, count = self._new_views(op), len(self.views[op.output])
        self._spare_loads -= len(new) - count
        self._evaluations += count
        for value, view in new:
            self.views[value].add(view)
        depth = self._depth[op.output] + limits.depth(op)
        for value in op.inputs:
            self._depth[value] = max(self._depth.get(value, 0), depth)


def operands(op: Op) -> Sequence[Value]:
    """What a kernel reads for `op`. Of an array that it updates it needs only the buffer."""
    return op.inputs[1:] if op.name in updates.NAMES else op.inputs


def find_upstream(
    multiplied: Sequence[Op],
    downstream: Sequence[Op],
    observed: Observed,
    blocked: dict[Op, Refusal],
) -> list[Op]:
    """The operations, in order, that prologues or the epilogue's loads could hold.

    Those at which it stops are added to `blocked`.
    """
    inside = {*multiplied, *downstream}
    lhs, rhs = (_Part([op.inputs[i] for op in multiplied], limits.OPERAND_LOADS) for i in (0, 1))
    loaded = [value for op in downstream for value in operands(op) if value.op not in inside]
    epilogue = _Part(loaded, limits.EPILOGUE_LOADS)
    cone = _cone((lhs, rhs, epilogue), blocked)
    for extents in multiplied[0].inputs[2:]:
        if extents.op is not None:
            blocked.setdefault(extents.op, Refusal("a kernel reads its extents from memory"))
    dearer = _dearer_than_reading(cone, inside.union(cone))

    absorbed: list[Op] = []
    sole = set(inside)  # Operations that nothing but this kernel would compute.
    for op in reversed(cone):
        parts = [part for part in (lhs, rhs, epilogue) if part.views.get(op.output)]
        if not parts:
            continue
        # XLA may be left any one part, and may repeat some of the epilogue.
        is_sole = parts in ([lhs], [rhs]) and not op.output.returned
        is_sole = is_sole and sole.issuperset(op.output.users)
        if op in dearer:
            blocked[op] = _CHEAPER
        elif not is_sole and not observed.may_repeat(op):
            blocked[op] = _OBSERVED
        elif not all(part.has_room(op) for part in parts):
            blocked[op] = limits.TOO_LARGE
        else:
            absorbed.append(op)
            if is_sole:
                sole.add(op)
            for part in parts:
                part.absorb(op)
    return absorbed[::-1]


def _cone(parts: Sequence[_Part], blocked: dict[Op, Refusal]) -> list[Op]:
    """The movements and elementwise operations behind the parts, each after its operands."""
    cone: dict[Op, None] = {}

    def gather(value: Value, distance: int, most: int) -> None:
        op = value.op
        if op is None or op in cone or op in blocked:
            return
        refusal = support.obstacle(op)
        if not refusal and op.name not in support.RECOMPUTABLE:
            kind = "is another product" if op.name in products.NAMES else "is a reduction"
            kind = "updates an array" if op.name in updates.NAMES else kind
            refusal = Refusal(f"it {kind}, so it runs first")
        if not refusal and (
            distance + limits.depth(op) > limits.UPSTREAM_DEPTH or len(cone) > most
        ):
            refusal = limits.TOO_LARGE
        if refusal:
            blocked[op] = refusal
            return
        for operand in op.inputs:
            gather(operand, distance + max(limits.depth(op), 1), most)
        cone[op] = None

    for part in parts:  # A long history of one operand takes nothing from the others.
        most = len(cone) + limits.OPERATIONS
        for root in part.roots:
            gather(root, 0, most)
    return list(cone)


def _dearer_than_reading(cone: Sequence[Op], inside: Container[Op]) -> set[Op]:
    """The operations with other users whose operands are too large to read in their place."""
    dearer: set[Op] = set()
    leaves: dict[Value, frozenset[Value]] = {}  # The arrays that are read to compute a value.
    for op in cone:
        value = op.output
        below = frozenset[Value]().union(*(leaves.get(v, {v}) for v in op.inputs))
        others = limits.other_users(value, inside)
        if value.returned or others:
            stored = value.returned or not all(
                support.is_fusible_by_xla(user) or user.name in products.NAMES for user in others
            )
            cost = sum(min(v.size, value.size) * dtypes.bits(v.dtype) // 8 for v in below)
            if cost > value.nbytes * (0.75 if stored else 1.5):
                dearer.add(op)
                continue
        leaves[value] = below
    return dearer
