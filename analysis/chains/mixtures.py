"""Gives each softmax of a sum its own product, as in `(p - gain * q) @ v`, and so its own chain."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax

from analysis import dtypes
from analysis.chains.plane import REGROUPINGS, is_inner, is_plain_product
from analysis.dtypes import F32
from analysis.idioms.matching import CAST, cone, history, is_plain, made_by, replay
from analysis.program.graph import Graph, Op, Value


def softmax_scores(term: Value) -> set[Value]:
    """If `term` comes from a softmax, the products that it is made from."""
    leaves = cone(term)[1]
    if not any(made_by(leaf, "reduce_max") for leaf in leaves):
        return set()
    return {x for x in leaves if x.op and is_inner(x.op) and x.size == term.size}


def _mixture(weights: Value) -> tuple[Op, list[Op]] | None:
    """The sum of two softmaxes that `weights` are, and the steps from there to them."""
    total, steps = history(weights, CAST, *REGROUPINGS)
    op = made_by(total, "add", "sub")
    if op is None or total.size != weights.size or any(x.shape != total.shape for x in op.inputs):
        return None
    if not all(dtypes.is_float(step.output.dtype) and is_plain(step) for step in (op, *steps)):
        return None
    first, second = map(softmax_scores, op.inputs)
    # The terms may cancel. Rounding each is harmless only if their scores were rounded as much.
    is_coarse = all(x.dtype == step.output.dtype for x in first | second for step in steps[-1:])
    return (op, steps) if first and second and first.isdisjoint(second) and is_coarse else None


def _distributed(
    product: Op, side: int, join: Op, steps: Sequence[Op], other: jax.Array, *terms: jax.Array
) -> jax.Array:
    params = {**product.params, "preferred_element_type": F32}
    pairs = ((other, replay(steps, x)) if side else (replay(steps, x), other) for x in terms)
    parts = [product.primitive.bind(*pair, **params) for pair in pairs]
    return join.primitive.bind(*parts, **join.params).astype(product.output.dtype)


def distribute(graph: Graph) -> None:
    """Restates each product of `graph` that weighs its values by a sum of two softmaxes."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if op.dead or not (is_plain_product(op) and is_plain(op)):
            continue
        for side, weights in enumerate(op.inputs):
            if found := _mixture(weights):
                fn = functools.partial(_distributed, op, side, *found)
                graph.replace(
                    op.output, *graph.trace(op, fn, op.inputs[1 - side], *found[0].inputs)
                )
                break
    graph.prune()
