"""Which results of a kernel can be written over its inputs."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

from analysis.ir.gemm import GemmFusion, Update
from analysis.ir.guard import ALWAYS
from analysis.ir.nodes import Load
from analysis.ir.terms import find
from analysis.program.graph import Graph, Value

# Pairs of a result's number, and the number of the input whose buffer it takes.
type Reuses = tuple[tuple[int, int], ...]


def donated_positions[T](types: Sequence[T], program: Sequence[tuple[T, bool]]) -> list[int]:
    """Which arguments of a part of a program are donated, going by their `types` alone.

    `program` has the type of each argument of the whole, and whether it is donated.
    """
    marks: dict[T, list[bool]] = collections.defaultdict(list)
    for kind, is_donated in program:
        marks[kind].append(is_donated)
    places: dict[T, list[int]] = collections.defaultdict(list)
    for place, kind in enumerate(types):
        places[kind].append(place)
    found: list[int] = []
    for kind in places.keys() & marks.keys():
        if len(marks[kind]) == len(places[kind]):
            found += itertools.compress(places[kind], marks[kind])
        elif all(marks[kind]):
            found += places[kind]
    return sorted(found)


def takers(graph: Graph, donated: Collection[Value]) -> dict[Value, Value]:
    """For each donated input, the result that gets its buffer: the first free one of its type."""
    given = set(donated)
    free: dict[object, collections.deque[Value]] = collections.defaultdict(collections.deque)
    for value in dict.fromkeys(graph.outputs):
        free[value.shape, value.dtype].append(value)
    pairs = {}
    for value in filter(given.__contains__, graph.inputs):
        if alike := free[value.shape, value.dtype]:
            pairs[value] = alike.popleft()
    return pairs


def can_overwrite(fusion: GemmFusion, number: int, array: int) -> bool:
    """Whether each element of input `array` is read only where result `number` then replaces it.

    A block makes all such reads before its stores, so none sees a new value.
    """

    def reads(roots: object) -> list[Load]:
        return [load for load in find(roots, Load) if load.array == array]

    result = fusion.results[number]
    if isinstance(result, Update) or fusion.inputs[array] != result.array:
        return False
    # Only these run in one stretch of code, at every coordinate.
    plain = [w for r in fusion.results if not r.reduction for w in r.writes if w.guard is ALWAYS]
    others = [write for r in fusion.results for write in r.writes if write not in plain]
    places = {write.address for write in result.writes}
    loads = reads([write.value for write in plain])
    return (
        all(write in plain and write.address.names >= {"m", "n"} for write in result.writes)
        and not reads((fusion.loops, others, [write.address for write in plain]))
        and bool(loads)
        and all(load.address in places for load in loads)
    )


def reuses(
    fusion: GemmFusion,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    pairs: Mapping[Value, Value],
) -> Reuses:
    """Those of `pairs`, of an input and its taker, that a kernel can serve with one buffer."""
    wanted = ((outputs.index(pairs[v]), i) for i, v in enumerate(inputs) if pairs.get(v) in outputs)
    return tuple(pair for pair in wanted if can_overwrite(fusion, *pair))


def in_place(fusion: GemmFusion, pairs: Reuses) -> GemmFusion:
    results = list(fusion.results)
    for number, base in pairs:
        array, writes = results[number].array, results[number].writes
        results[number] = Update(array, writes, base=base, elements=array.size)
    return dataclasses.replace(fusion, results=tuple(results)) if pairs else fusion
