"""A rough model of how XLA assigns buffers, which gives a report its peak memory."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from analysis.program.graph import Op, Value
from analysis.rules import products
from fusion.report import traffic
from fusion.report.traffic import Pass, size

_BARRIER = "optimization_barrier"
_PASSING_ON = frozenset({"scan", "while", _BARRIER})


@dataclasses.dataclass(eq=False)
class _Buffer:
    """Memory that is in use from the launch numbered `first` to that numbered `last`."""

    nbytes: int
    first: int
    last: int


def _overwrites(launch: Pass, written: Value, read: Value) -> bool:
    """Whether `written` may take the buffer of `read`, as elementwise work and a carry do."""
    is_in_place = traffic.is_fusible(launch.op) or launch.op.name in _PASSING_ON
    return is_in_place and (written.size, size(written)) == (read.size, size(read))


def _temporaries(
    launches: Sequence[Pass], results: Collection[Value], lenders: Collection[Value]
) -> Iterable[_Buffer]:
    last_use = {value: i for i, launch in enumerate(launches) for value in launch.reads}
    held: dict[Value, _Buffer] = {}
    dead: dict[int, list[_Buffer]] = collections.defaultdict(list)  # By size.
    for i, launch in enumerate(launches):
        dying = {v: held.pop(v) for v in launch.reads if v in held and last_use[v] == i}
        for value in launch.writes:
            taken = next((v for v in dying if _overwrites(launch, value, v)), None)
            if launch.op.name == _BARRIER and not taken:
                continue  # It passes on an argument, or a buffer that is still in use.
            if value not in results:
                held[value] = dying.pop(taken) if taken else _Buffer(size(value), i, i)
                held[value].last = last_use.get(value, i)
            elif value in lenders and taken:
                del dying[taken]
            elif value in lenders and dead[size(value)]:
                dead[size(value)].pop()
        for buffer in dying.values():
            dead[buffer.nbytes].append(buffer)
    return itertools.chain(held.values(), *dead.values())


def _masked_copies(op: Op) -> int:
    """XLA runs a ragged product on one masked copy of its rows for each component."""
    is_ragged = op.name in products.NAMES and op.name != "dot_general"
    return size(op.inputs[0]) * traffic.components(op) if is_ragged else 0


def peak_bytes(
    launches: Sequence[Pass],
    results: Collection[Value],
    lenders: Collection[Value],
    inner: Mapping[Op, int],
) -> int:
    """The most bytes that are live at once, beside `results`.

    Args:
        lenders: the results whose buffers are free for other use until they are written.
        inner: what each kernel, loop or call needs while it runs.
    """
    changes = [0] * (len(launches) + 1)
    for buffer in _temporaries(launches, results, lenders):
        changes[buffer.first] += buffer.nbytes
        changes[buffer.last + 1] -= buffer.nbytes
    live = zip(launches, itertools.accumulate(changes), strict=False)
    return max((n + inner.get(x.op, 0) + _masked_copies(x.op) for x, n in live), default=0)
