"""Sums a whole plane row by row, as for a learnt scale's gradient, so that a sweep shares the work.

A sum or a maximum over both rows and columns would otherwise be a chain with one row, on one SM.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import jax
from jax import lax

from analysis.chains.plane import REDUCTIONS, Plane, is_inner
from analysis.dtypes import F32
from analysis.idioms.matching import is_plain
from analysis.program.graph import Graph, Op
from analysis.reasons import Refusal


def _whole_sums(plane: Plane) -> Iterator[tuple[Op, tuple[int, ...]]]:
    """Each sum over rows and columns, with the axes that the plane's first product sums over."""
    product = next((sink for sink in plane.sinks if sink.matrix), None)
    if product is None or product.matrix is None:
        return
    shared = frozenset().union(*(c.names for c in product.matrix[1]))
    rows = plane.digits.keys() - shared
    longest = max(sorted(rows), key=plane.digits.__getitem__, default=None)
    for sink in plane.sinks:
        if sink.is_statistic and longest in sink.over and product.over < sink.over:
            axes = tuple(d for d, c in enumerate(sink.at) if c.names and c.names <= product.over)
            if axes and is_plain(sink.op):
                yield sink.op, axes


def _in_two_steps(op: Op, first: tuple[int, ...], x: jax.Array) -> jax.Array:
    kept = [d for d in range(x.ndim) if d not in first]
    second = [i for i, d in enumerate(kept) if d in op.params["axes"]]
    if op.name == "reduce_max":
        return lax.reduce_max(lax.reduce_max(x, first), second)
    return lax.reduce_sum(lax.reduce_sum(x.astype(F32), first), second).astype(x.dtype)


def sum_by_rows(graph: Graph) -> None:
    """Restates each sum of `graph` that runs over the rows and the columns of a chain's scores."""
    sums = (op for op in graph.ops if op.name in REDUCTIONS and len(op.params["axes"]) > 1)
    sizes, found = {op.inputs[0].size for op in sums if is_plain(op)}, dict[Op, tuple[int, ...]]()
    for op in filter(is_inner, graph.ops):
        if op.output.size in sizes:
            with contextlib.suppress(Refusal):
                found = dict(_whole_sums(Plane(op))) | found
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if op in found:
            fn = functools.partial(_in_two_steps, op, found[op])
            graph.replace(op.output, *graph.trace(op, fn, *op.inputs))
    graph.prune()
