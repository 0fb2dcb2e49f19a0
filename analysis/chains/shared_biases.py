"""Sums each layer's share of the gradient of a bias that several softmaxes read.

JAX first adds up the layers' cotangents, each of the scores' size, and then sums over the axes
along which the bias was spread. That one addition would tie the chains of all layers together.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.chains.mixtures import softmax_scores
from analysis.chains.plane import REGROUPINGS
from analysis.dtypes import BF16, F16, F32
from analysis.idioms.matching import (
    CAST,
    DEPTH,
    Replacement,
    is_plain,
    is_positive_zero,
    is_private,
    made_by,
)
from analysis.idioms.rules import Idiom, restate
from analysis.program.graph import Graph, Op, Value

_TYPES = (F32, BF16, F16)


def _linear_operand(op: Op) -> Value | None:
    """What `op` only moves, casts or masks with zeros, so that it can do so to each term."""
    if not (is_plain(op) and dtypes.is_float(op.output.dtype)):
        return None
    if op.name == CAST or op.name in REGROUPINGS:
        return op.inputs[0]
    cases = [x for x in op.inputs[1:] if not is_positive_zero(x)]
    return cases[0] if op.name == "select_n" and len(cases) == 1 else None


def _way_to(total: Op) -> tuple[Value, list[Op]]:
    """The linear steps that end with the sum `total`, and the value that they start from."""
    value, steps = total.inputs[0], [total]
    while len(steps) < DEPTH and is_private(value) and value.op:
        if (source := _linear_operand(value.op)) is None:
            break
        steps.insert(0, value.op)
        value = source
    return value, steps


def _joins_softmaxes(op: Op) -> bool:
    """The derivative of one softmax may end in an addition too, whose sides share their scores."""
    first, second = map(softmax_scores, op.inputs)
    return bool(first and second) and first.isdisjoint(second)


def _terms(value: Value) -> list[Value]:
    terms, pending = [], [value]
    while pending:
        value = pending.pop()
        if (op := made_by(value, "add_any")) and is_private(value) and _joins_softmaxes(op):
            pending += op.inputs[::-1]
        else:
            terms.append(value)
    return terms


def _term_by_term(steps: Sequence[Op], masks: Sequence[jax.Array], *terms: jax.Array) -> jax.Array:
    """The terms may cancel, so nothing is rounded until they have been added."""
    *moves, total = steps

    def share(x: jax.Array) -> jax.Array:
        predicates = iter(masks)
        for op in moves:
            if op.name == "select_n":
                zeros = jnp.zeros_like(x)
                cases = (zeros if is_positive_zero(case) else x for case in op.inputs[1:])
                x = lax.select_n(next(predicates), *cases)
            elif op.name != CAST:
                x = op.primitive.bind(x, **op.params)
        return lax.reduce_sum(x, total.params["axes"])

    shares = (share(term.astype(F32)) for term in terms)
    return functools.reduce(lax.add, shares).astype(total.output.dtype)


def _replacement(total: Op) -> Replacement:
    start, steps = _way_to(total)
    terms = _terms(start)
    if start.dtype not in _TYPES or total.output.dtype not in _TYPES or len(terms) < 2:
        return None
    masks = [op.inputs[0] for op in steps if op.name == "select_n"]

    def restated(*arrays: jax.Array) -> jax.Array:
        return _term_by_term(steps, arrays[: len(masks)], *arrays[len(masks) :])

    return restated, [*masks, *terms]


def sum_each_layer(graph: Graph) -> None:
    """Restates each sum of `graph` whose operand adds up the cotangents of several softmaxes."""
    restate(graph, lambda _: {"reduce_sum": Idiom(_replacement, helps_xla=True)})
