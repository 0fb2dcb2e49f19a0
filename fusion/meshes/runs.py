"""Runs a device's program: each run of operations between two partitioned ones in a `shard_map`.

This comes after planning, so the planner sees the whole program, from a forward pass to its
gradient, however many collectives lie between.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
from jax.extend import core

from analysis.program.graph import PARTITIONED, REGION, Graph, Op, Value, evaluate, transparent_body
from fusion.meshes import crossing, pacing, tree
from fusion.meshes.specs import Grid


def _grid(name: str, params: Mapping[str, object]) -> Grid | None:
    if isinstance(grid := params.get("grid"), Grid) and name == PARTITIONED:
        return grid
    inner = core.jaxprs_in_params(params) if name in tree.NESTING else ()
    return next(filter(None, map(grid_of, inner)), None)


def grid_of(jaxpr: core.Jaxpr) -> Grid | None:
    """The devices, if this is a device's program that needs other devices somewhere."""
    return next(filter(None, (_grid(e.primitive.name, e.params) for e in jaxpr.eqns)), None)


def _run_together(
    ops: Sequence[Op], known: dict[Value, jax.Array], later: set[Value], grid: Grid
) -> None:
    inputs = list(dict.fromkeys(value for op in ops for value in op.inputs if value in known))
    outputs = [value for op in ops for value in op.outputs if value in later]

    def run(*shards: jax.Array) -> Sequence[jax.Array]:
        return evaluate(ops, dict(zip(inputs, shards, strict=True)), outputs)

    results = crossing.on_each_device(run, [known[value] for value in inputs], grid)
    known.update(zip(outputs, results, strict=True))


def _gather_after(
    op: Op, earlier: Sequence[Value], known: dict[Value, jax.Array], grid: Grid
) -> None:
    """Runs a gather behind a barrier, whose other results take the place of `earlier`."""
    shards = evaluate((), known, [*op.inputs, *earlier])
    shard, *passed = crossing.on_each_device(
        lambda *xs: jax.lax.optimization_barrier(xs), shards, grid
    )
    known.update(zip(earlier, passed, strict=True))
    (known[op.output],) = evaluate([op], {op.inputs[0]: shard}, op.outputs)


def evaluate_in_runs(
    ops: Sequence[Op], known: dict[Value, jax.Array], wanted: Sequence[Value], grid: Grid | None
) -> list[jax.Array]:
    """As `evaluate`. With a `grid`, `ops` are a device's program, outside any `shard_map`."""
    if grid is None:
        return evaluate(ops, known, wanted)
    ops, waits = pacing.paced(ops, wanted)
    grouped = itertools.groupby(ops, lambda op: _grid(op.name, op.params) is None)
    runs = [(is_local, list(run)) for is_local, run in grouped]
    made_in = {v: i for i, (_, run) in enumerate(runs) for op in run for v in op.outputs}
    later = {
        v for i, (_, run) in enumerate(runs) for op in run for v in op.inputs if made_in.get(v) != i
    }
    later.update(wanted)
    for is_local, run in runs:
        if is_local:
            _run_together(run, known, later, grid)
            continue
        for op in run:
            if earlier := waits.get(op):
                _gather_after(op, earlier, known, grid)
            else:
                evaluate([_with_runs(op, grid)], known, ())
    return evaluate((), known, wanted)


def _with_runs(op: Op, grid: Grid) -> Op:
    if op.name in (PARTITIONED, REGION):  # A region comes back here once it is planned.
        return op
    bodies = core.jaxprs_in_params(op.params)
    return tree.rebuilt(op, {body: functools.partial(_run_plainly, body, grid) for body in bodies})


def _run_plainly(jaxpr: core.Jaxpr, grid: Grid, *args: jax.Array) -> list[jax.Array]:
    """Runs a device's program as it is, with no kernels but those of the regions in it."""
    graph = Graph(jaxpr, lambda e: None if e.primitive.name == REGION else transparent_body(e))
    known = dict(zip(graph.inputs, args, strict=True))
    return evaluate_in_runs(graph.ops, known, graph.outputs, grid)


def as_function(jaxpr: core.Jaxpr) -> tree.Function:
    """`jaxpr_as_fun`, for what may be a device's program."""
    grid = grid_of(jaxpr)
    return functools.partial(_run_plainly, jaxpr, grid) if grid else core.jaxpr_as_fun(jaxpr)
