"""Applies the rules to a graph. Those for scales and empty slices are here too."""

from __future__ import annotations

import dataclasses
import functools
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


def _sort(graph: Graph, permutations: routing.Permutations, op: Op) -> Replacement:
    """Only the order is replaced, as the sorted keys may still be needed."""
    if inverse := permutations.sort(op):
        graph.replace(op.outputs[1], inverse)
    return None


def _sum_by_key(permutations: routing.Permutations, op: Op) -> Replacement:
    if is_positive_zero(op.inputs[0]) and dtypes.is_float(op.output.dtype):
        return rows.label_scatter(op) or permutations.scatter(op)
    return routing.histogram(op)


@dataclasses.dataclass(frozen=True)
class Idiom:
    """A rule. Unless it `helps_xla` too, it is taken back where no kernel uses what it made."""

    rule: Callable[[Op], Replacement]
    helps_xla: bool = False


type Stage = Callable[[Graph], Mapping[str, Idiom]]  # The idiom of each primitive.


def before_chains(graph: Graph) -> Mapping[str, Idiom]:
    permutations = routing.Permutations(graph)
    return {
        "gather": Idiom(rows.label_gather),
        "scatter": Idiom(scatters.last_wins),
        "scatter-sub": Idiom(scatters.subtraction),
        **dict.fromkeys(nibbles.ENDINGS, Idiom(nibbles.unpacked)),
        "dot_general": Idiom(_scaling, helps_xla=True),
        "slice": Idiom(_slice, helps_xla=True),
        "sort": Idiom(functools.partial(_sort, graph, permutations), helps_xla=True),
        "scatter-add": Idiom(functools.partial(_sum_by_key, permutations), helps_xla=True),
    }


def after_chains(graph: Graph) -> Mapping[str, Idiom]:
    """Sums are left as they are written until chains, which carry them online, have chosen."""
    return {
        "reduce_sum": Idiom(rows.row_sum),
        "dot_general": Idiom(joins.joined_operand),
        **dict.fromkeys(sums.ADDITIONS, Idiom(sums.summed_products)),
    }


def restate(graph: Graph, stage: Stage | None = None) -> None:
    """Applies the idioms of one `stage` to `graph`, or else all of them."""
    for each in [stage] if stage else [before_chains, after_chains]:
        _apply(graph, each(graph))


def _apply(graph: Graph, idioms: Mapping[str, Idiom]) -> None:
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        idiom = idioms.get(op.name)
        if idiom and not op.dead and is_plain(op) and (found := idiom.rule(op)):
            (fn, args), first_new = found, len(graph.ops)
            (result,) = graph.trace(op, fn, *args)
            if not idiom.helps_xla:
                new = graph.ops[first_new:]
                graph.tentative.append(Restatement(args, spelling(op, args), new, result))
            graph.replace(op.output, result)
    graph.prune()
