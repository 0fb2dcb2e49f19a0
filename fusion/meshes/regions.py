"""Puts a device's program in each region of a sharded program, and leaves the rest as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.extend.mlir import ir

from analysis.program.graph import REGION, Op, Value, evaluate
from analysis.program.walk import has_products
from analysis.rules import products
from fusion.meshes import crossing, propagation, runs, shards, tree
from fusion.meshes.propagation import Shardings
from fusion.meshes.tree import Body


def _multiplies(top: Body) -> bool:
    """Whether a region has a product that is not already in a `shard_map`."""
    inside = (body for body in top.descendants() if body.options)
    return any(op.name in products.NAMES for body in inside for op in body.graph.ops)


def _signature(op: Op, body: Body, shardings: Shardings) -> shards.Signature:
    inputs, outputs = ([shardings.of(v) for v in some] for some in (body.graph.inputs, op.outputs))
    return shards.Signature(inputs, outputs)


def _run_region(op: Op, body: Body, known: dict[Value, jax.Array], shardings: Shardings) -> None:
    grid, signature = shardings.grid, _signature(op, body, shardings)
    program = shards.device_program(body, signature, shardings)
    given = zip(body.graph.inputs, evaluate((), known, op.inputs), signature.inputs, strict=True)
    with jax.sharding.use_abstract_mesh(crossing.NO_MESH):
        args = [
            x if spec is None else crossing.split(x, spec, v.aval, grid) for v, x, spec in given
        ]

        def run(*args: jax.Array) -> list[jax.Array]:
            with shards.in_place_of(op):
                return op.primitive.bind(*args, **{**op.params, "call_jaxpr": program})

        results = run(*args) if runs.grid_of(program) else crossing.on_each_device(run, args, grid)
    for value, x, spec in zip(op.outputs, results, signature.outputs, strict=True):
        known[value] = x if spec is None else crossing.join(x, spec, value.aval, grid, None)


def _run(body: Body, shardings: Shardings, *args: jax.Array) -> list[jax.Array]:
    known = dict(zip(body.graph.inputs, args, strict=True))
    for op in body.graph.ops:
        inner = body.inner.get(op, {})
        if not any(map(has_products, inner)):
            evaluate([op], known, ())
        elif op.name == REGION:
            _run_region(op, inner[op.params["call_jaxpr"]], known, shardings)
        else:
            functions = {held: functools.partial(_run, b, shardings) for held, b in inner.items()}
            evaluate([tree.rebuilt(op, functions)], known, ())
    return evaluate((), known, body.graph.outputs)


def on_shards(jaxpr: core.Jaxpr, lower: Callable[[core.Jaxpr], ir.Module]) -> core.Jaxpr | None:
    """An equal program whose regions work on shards, or None if that would change no product.

    `lower` makes a module of a jaxpr of the same type, as the program's own `jit` would.
    """
    top = Body.of(jaxpr)
    shardings = propagation.propagate(top, jaxpr.in_avals, lower) if _multiplies(top) else None
    return shardings and tree.traced(functools.partial(_run, top, shardings), jaxpr.in_avals)


def as_one_device_runs(jaxpr: core.Jaxpr, args: Sequence[jax.Array]) -> core.Jaxpr | None:
    """What `on_shards` puts in the one region of `jaxpr`, when `jit` is called on `args`."""

    def lower(draft: core.Jaxpr) -> ir.Module:
        traced = jax.jit(core.jaxpr_as_fun(draft), keep_unused=True).trace(*args)
        return traced.lower(lowering_platforms=(jax.default_backend(),)).compiler_ir()

    top = Body.of(jaxpr)
    if not _multiplies(top) or not (shardings := propagation.propagate(top, jaxpr.in_avals, lower)):
        return None
    ((op, inner),) = top.inner.items()
    body = inner[op.params["call_jaxpr"]]
    return shards.device_program(body, _signature(op, body, shardings), shardings)
