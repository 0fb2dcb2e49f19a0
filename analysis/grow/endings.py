"""Moves the elementwise work that ends a program up to the values that it waits for.

An optimiser updates all weights together, long after the first gradient is made. An epilogue is
sought only among the operations soon after its product, so each update is put there.
"""

from __future__ import annotations

from collections.abc import Sequence

from analysis.grow import limits
from analysis.program.graph import Op
from analysis.rules import support


def with_early_endings(ops: Sequence[Op]) -> list[Op]:
    """`ops`, where each that leads to the results by cheap work alone runs as soon as it can."""
    if len(ops) <= limits.LOOKAHEAD:
        return list(ops)
    endings: set[Op] = set()
    for op in reversed(ops):
        if op.name in support.RECOMPUTABLE and endings.issuperset(op.output.users):
            endings.add(op)
    places: dict[Op, int] = {}
    for place, op in enumerate(ops):
        awaited = (places[value.op] for value in op.inputs if value.op)
        places[op] = max(awaited, default=0) if op in endings else place
    return sorted(ops, key=places.__getitem__)
