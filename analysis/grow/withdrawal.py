"""Takes back the idioms that no kernel used.

A reduction that an idiom makes costs an epilogue almost nothing. Under XLA it is another pass over
the product, and it breaks the pattern by which XLA runs a softmax as one kernel.
"""

from __future__ import annotations

import functools

import jax

from analysis.program.graph import Graph, Restatement, evaluate
from analysis.rules import products, reductions


def _is_idle(restated: Restatement) -> bool:
    """Whether XLA would run all of its sums, and on the values that it was made for."""
    live = [op for op in restated.new if not op.dead]
    sums = [op for op in restated.new if op.name in (*reductions.KINDS, *products.NAMES)]
    read = {value for op in live for value in op.inputs}
    is_whole = all(op in live for op in (*sums, restated.result.op))
    return is_whole and read.issuperset(restated.args)


def _as_written(restated: Restatement, *arrays: jax.Array) -> jax.Array:
    known = dict(zip(restated.args, arrays, strict=True))
    return evaluate(restated.written, known, restated.written[-1].outputs)[0]


def withdraw(graph: Graph) -> None:
    """Gives XLA the program as it was written, wherever no kernel took an idiom's reductions."""
    by_last_op = {restated.result.op: restated for restated in graph.tentative}
    ops, graph.ops, graph.tentative = graph.ops, [], []
    for op in ops:
        graph.ops.append(op)
        if (restated := by_last_op.get(op)) and _is_idle(restated):
            written = functools.partial(_as_written, restated)
            graph.replace(restated.result, *graph.trace(op, written, *restated.args))
    graph.prune()
