"""Chooses which values an epilogue stores: a minimum cut between the product and its users.

A value that some later elementwise operation wants can be stored, or computed again there from
values that are stored. Under `grad`, a gated MLP wants five arrays of its activation; two suffice.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Sequence

from analysis.graph import Op, Value


def cheapest_stores(
    sources: Collection[Value],
    ops: Sequence[Op],
    stored: Collection[Value],
    wanted: Collection[Value],
) -> set[Value]:
    """The fewest bytes to store, beside `stored`, so that all of `wanted` can be had.

    Of equal choices it takes the latest, which leaves the least to compute again.
    """
    values = dict.fromkeys([*sources, *(op.output for op in ops)])
    # The flow runs upstream, from the users. Each value is an edge as wide as its bytes.
    room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)

    def connect(tail: Hashable, head: Hashable, width: float) -> None:
        room[tail][head] = width
        room[head].setdefault(tail, 0)

    for value in values:
        connect((value, "used"), (value, "made"), 0 if value in stored else value.nbytes or 1)
        if value in wanted:
            connect("users", (value, "used"), math.inf)
        if value in sources:
            connect((value, "made"), "product", math.inf)
    for op in ops:
        for operand in op.inputs:
            if operand in values:
                connect((op.output, "made"), (operand, "used"), math.inf)

    while True:
        parent: dict[Hashable, Hashable] = {"users": "users"}
        queue: list[Hashable] = ["users"]
        for tail in queue:
            for head, width in room[tail].items():
                if width > 0 and head not in parent:
                    parent[head] = tail
                    queue.append(head)
        if "product" not in parent:
            return {v for v in values if (v, "used") in parent and (v, "made") not in parent}
        path: list[tuple[Hashable, Hashable]] = []
        head = "product"
        while head != "users":
            path.append((parent[head], head))
            head = parent[head]
        flow = min(room[tail][head] for tail, head in path)
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow
