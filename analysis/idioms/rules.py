"""Applies the rules to a graph. Those for scales and empty slices are here too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import F32
from analysis.idioms import joins, nibbles, routing, rows, scatters, sums
from analysis.idioms.matching import (
    Replacement,
    feeds_product,
    follows_product,
    is_plain,
    is_positive_zero,
    spelling,
)
from analysis.program.graph import Graph, Op, Restatement
from analysis.rules import products


def _scaling(op: Op) -> Replacement:
    """Beside a real product, one that sums nothing is a multiplication: a scale in `einsum`."""
    (contracted, _), out = op.params["dimension_numbers"][0], op.output
    is_mixed = op.inputs[0].dtype != op.inputs[1].dtype  # JAX casts both to the result's type then.
    exact = out.dtype in (F32, dtypes.BF16, dtypes.F16) and all(
        v.dtype in dtypes.NAMES and (is_mixed or dtypes.holds(out.dtype, v.dtype))
        for v in op.inputs
    )
    if contracted or not exact or products.has_algorithm(op):
        return None
    if out.size > max(v.size for v in op.inputs) or out.shape != out.aval.shape:
        return None
    if not (feeds_product(out) or any(map(follows_product, op.inputs))):
        return None
    axes = products.axes(op)

    def spread(x: jax.Array, roles: Sequence[products.Role]) -> jax.Array:
        places = [axes.result.index(role) for role in roles]
        ordered = lax.transpose(x.astype(out.dtype), np.argsort(places).tolist())
        return lax.broadcast_in_dim(ordered, out.shape, sorted(places))

    return lambda x, y: spread(x, axes.lhs) * spread(y, axes.rhs), op.inputs


def _slice(op: Op) -> Replacement:
    """An empty piece needs nothing of its operand, which would otherwise have to be stored."""
    out = op.output
    if out.size != 0 or out.dtype not in dtypes.NAMES:
        return None
    varying = tuple(out.aval.mat.varying)  # In a `shard_map`, its users expect the same type.
    return lambda: lax.pcast(jnp.zeros(out.shape, out.dtype), varying, to="varying"), ()


type Rule = Callable[[Op], Replacement]

# The rules for sorts and sums by key, marked None, share what they learn of permutations.
BEFORE_CHAINS: Mapping[str, Rule | None] = {
    "gather": rows.label_gather,
    "dot_general": _scaling,
    "slice": _slice,
    "scatter": scatters.last_wins,
    "scatter-sub": scatters.subtraction,
    **dict.fromkeys(nibbles.ENDINGS, nibbles.unpacked),
    **dict.fromkeys(("sort", "scatter-add")),
}
# Sums and products are left as they are written until chains, which carry them online, have chosen.
AFTER_CHAINS: Mapping[str, Rule | None] = {
    "reduce_sum": rows.row_sum,
    "dot_general": joins.joined_operand,
    **dict.fromkeys(sums.ADDITIONS, sums.summed_products),
}
_HELP_XLA_TOO = (_scaling, _slice, None)


def restate(graph: Graph, *stages: Mapping[str, Rule | None]) -> None:
    """Applies the rules of `stages` to `graph`, or else all of them."""
    for rules in stages or (BEFORE_CHAINS, AFTER_CHAINS):
        _apply(graph, rules)


def _apply(graph: Graph, rules: Mapping[str, Rule | None]) -> None:
    ops, graph.ops = graph.ops, []
    permutations = routing.Permutations(graph)
    for op in ops:
        graph.ops.append(op)
        if op.name not in rules or op.dead or not is_plain(op):
            continue
        found: Replacement = None
        if rule := rules[op.name]:
            found = rule(op)
        elif op.name == "sort":
            if inverse := permutations.sort(op):
                graph.replace(op.outputs[1], inverse)
        elif is_positive_zero(op.inputs[0]) and dtypes.is_float(op.output.dtype):
            found = rows.label_scatter(op) or permutations.scatter(op)
        else:
            found = routing.histogram(op)
        if found:
            (fn, args), first_new = found, len(graph.ops)
            (result,) = graph.trace(op, fn, *args)
            if rule not in _HELP_XLA_TOO:
                new = graph.ops[first_new:]
                graph.tentative.append(Restatement(args, spelling(op, args), new, result))
            graph.replace(op.output, result)
    graph.prune()
