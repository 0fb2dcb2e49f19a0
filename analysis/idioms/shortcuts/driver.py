"""Applies the shortcuts to a graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from analysis.idioms.matching import Replacement, follows_product, is_plain
from analysis.idioms.shortcuts import contention, lookups, ranking, selections, thin
from analysis.program.graph import Graph, Op
from analysis.reasons import Reason


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """A rule for the primitives in `names`, and what a report says of it."""

    names: Sequence[str]
    rule: Callable[[Op], Replacement]
    effect: str


def saving_work(grouped_dot: lookups.GroupedDot) -> list[Shortcut]:
    """The shortcuts that compute less. `grouped_dot` is the product that sorted rows go through."""
    return [
        Shortcut(
            ["slice", "dynamic_slice", "gather", "reduce_sum"],
            selections.selected_product,
            "only these elements of its product are computed",
        ),
        Shortcut(
            ["top_k", "approx_top_k"],
            ranking.top_of_product,
            "only the maxima of groups of scores are stored, and the best groups computed again",
        ),
        Shortcut(["dot_general"], lookups.one_hot_product, "a one-hot operand makes it a gather"),
        Shortcut(
            ["dot_general"],
            functools.partial(lookups.picked_matrices, grouped_dot),
            "its rows are sorted by the matrix that they pick, for one grouped product",
        ),
        Shortcut(["dot_general"], thin.outer_product, "it sums nothing, so it is a multiplication"),
        Shortcut(
            ["reduce_sum"],
            thin.summed_outer_products,
            "this sum of outer products is one matrix product, unless a factor is extreme",
        ),
        Shortcut(["dot_general"], thin.short_dots, "it is a multiplication and a short sum"),
        Shortcut(["reduce_sum"], thin.short_sum, "its few terms are added where the sum is used"),
    ]


# These take a product away that could have been part of a larger kernel, so they come last.
SAVING_MEMORY = [
    Shortcut(
        ["dot_general"],
        thin.matrix_vector,
        "it is a multiplication and a sum, so its matrices need not be stored",
    )
]


def saving_waits(spare_bytes: float) -> list[Shortcut]:
    """For what no kernel took. Each may add `spare_bytes` of traffic where it gains nothing."""
    rule = functools.partial(contention.sum_in_f32, spare_bytes)
    return [Shortcut(["scatter-add"], rule, "it sums in f32, so that equal keys need not retry")]


def _default_branch(op: Op) -> Replacement:
    """`jnp.diagonal` hides its gather in a choice between platforms, where ours is the default."""
    platforms = op.params.get("branches_platforms")
    if op.effects or len(op.outputs) != 1 or not platforms or platforms[-1] is not None:
        return None
    if not {"cuda", "gpu", "cpu"}.isdisjoint(name for names in platforms[:-1] for name in names):
        return None
    if not any(map(follows_product, op.inputs[1:])):
        return None
    branch = core.jaxpr_as_fun(op.params["branches"][-1])
    return lambda *args: branch(*args)[0], op.inputs[1:]


def take(graph: Graph, shortcuts: Sequence[Shortcut]) -> list[Reason]:
    """Rewrites `graph`, and says what became of each operation that was replaced."""
    taken: list[Reason] = []
    pending, graph.ops = graph.ops[::-1], []
    while pending:
        graph.ops.append(op := pending.pop())
        found = _default_branch(op) if op.name == "cond" and shortcuts else None
        for shortcut in shortcuts:
            if found or op.dead or op.name not in shortcut.names or not is_plain(op):
                continue
            if found := shortcut.rule(op):
                taken.append(Reason(op.name, str(op), op.line, shortcut.effect))
        if found and not op.dead:
            first_new = len(graph.ops)
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                results = graph.trace(op, found[0], *found[1])
            for old, new in zip(op.outputs, results, strict=True):
                graph.replace(old, new)
            # One shortcut can open another, so what it made is visited next.
            pending += graph.ops[first_new:][::-1]
            del graph.ops[first_new:]
    graph.prune()
    return taken
