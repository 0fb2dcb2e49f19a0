"""Keeps a device from holding many gathered arrays at once.

XLA's scheduler starts all-gathers early, and leaves for last the kernels that nothing waits for,
such as weights' gradients. So each large gather here waits until the last but one has been used.
It can still overlap the kernel that reads the one before it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from analysis.program.graph import PARTITIONED, Op, Value
from fusion.meshes import tree


def _large_gathers(ops: Sequence[Op]) -> dict[Value, Op]:
    """By their results. XLA is left free to combine the smaller ones."""
    gathers = {op.output: op for op in ops if op.name == PARTITIONED and op.params["is_gather"]}
    largest = max((value.nbytes for value in gathers), default=0)
    return {value: op for value, op in gathers.items() if 2 * value.nbytes > largest}


def _on_demand(ops: Sequence[Op], gathers: Mapping[Value, Op]) -> Iterator[Op]:
    """`ops`, with each of `gathers` just before its first reader."""
    waiting = dict(gathers)

    def with_operands(op: Op) -> Iterator[Op]:
        for value in op.inputs:
            if value in waiting:
                yield from with_operands(waiting.pop(value))
        yield op

    for op in ops:
        if gathers.keys().isdisjoint(op.outputs):
            yield from with_operands(op)
    while waiting:
        yield from with_operands(waiting.popitem()[1])


def _small_sequels(
    gathered: Value, ops: Sequence[Op], gathers: Collection[Value]
) -> Iterator[Value]:
    """The smaller shards that follow from `ops[0]`'s use of `gathered`, and no later gather."""
    derived = {gathered}
    for op in ops:
        if derived.isdisjoint(op.inputs):
            continue
        if op is ops[0] or not any(value in gathers for value in op.inputs):
            derived.update(op.outputs)
            if (
                op.name != PARTITIONED and op.name not in tree.NESTING
            ):  # Those may give whole arrays.
                yield from (value for value in op.outputs if value.nbytes < gathered.nbytes)


def paced(ops: Sequence[Op], wanted: Sequence[Value]) -> tuple[list[Op], dict[Op, list[Value]]]:
    """An order for `ops`, and for some gathers, the shards that must be made before they start.

    Each of those shards is still needed then, since XLA drops the unused results of a barrier.
    """
    gathers = _large_gathers(ops)
    order = list(_on_demand(ops, gathers))
    last_use = {value: place for place, op in enumerate(order) for value in op.inputs}
    last_use |= dict.fromkeys(wanted, len(order))
    spent = collections.deque[Value]()
    waits = collections.defaultdict[Op, list[Value]](list)
    for place, op in enumerate(order):
        while len(spent) > 1 and not gathers.keys().isdisjoint(op.outputs):
            gathered = spent.popleft()
            sequels = _small_sequels(gathered, order[last_use[gathered] : place], gathers)
            waits[op] += itertools.islice((v for v in sequels if last_use.get(v, 0) > place), 1)
        spent += (v for v in dict.fromkeys(op.inputs) if v in gathers and last_use[v] == place)
    return order, waits
