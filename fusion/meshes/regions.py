"""Puts a device's program in each region of a sharded program, and leaves the rest as it is.

XLA then partitions both the new program and the plain one. The new one stands only if its results
are sharded alike, and its collectives move no more.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping

import jax
from jax.extend import core

from analysis.program.graph import REGION, Op, Value, evaluate
from analysis.program.walk import has_products
from analysis.reasons import Refusal
from analysis.rules import products
from fusion.meshes import crossing, propagation, rehearsal, runs, shards, specs, tree
from fusion.meshes.compat import Tiles
from fusion.meshes.propagation import Shardings
from fusion.meshes.rehearsal import Jit, Outcome
from fusion.meshes.shards import Policy
from fusion.meshes.tree import Body

# XLA's later passes merge and drop a few collectives, differently for the two programs.
_MOST_TRAFFIC, _NEGLIGIBLE = 1.04, 0.001


@dataclasses.dataclass(frozen=True)
class OnShards:
    """A program equal to the plain one, and the device's program that each of its regions has."""

    jaxpr: core.Jaxpr
    regions: Mapping[Op, core.Jaxpr]


def _multiplies(top: Body) -> bool:
    """Whether a region has a product that is not already in a `shard_map`."""
    inside = (body for body in top.descendants() if body.options)
    return any(op.name in products.NAMES for body in inside for op in body.graph.ops)


def _donated(body: Body, marks: Iterable[bool]) -> set[Value]:
    """The inputs that have `marks`, under the names that each `jit` inside gives them too."""
    found = set(itertools.compress(body.graph.inputs, marks))
    for op, inner in body.inner.items():
        if op.name == "jit":
            found |= _donated(inner[op.params["jaxpr"]], [v in found for v in op.inputs])
    return found


def _run_region(
    op: Op, body: Body, known: dict[Value, jax.Array], policy: Policy, donated: Collection[Value]
) -> core.Jaxpr:
    """Adds the results of a region to `known`, and returns its device's program."""
    grid, form = policy.shardings.grid, policy.shardings.of
    signature = shards.Signature(list(map(form, body.graph.inputs)), list(map(form, op.outputs)))
    program = shards.device_program(body, signature, policy)
    params = {**op.params, "call_jaxpr": program}
    # By itself a region tells donated arguments by their types, which their shards do not have.
    if carried := tuple(i for i, value in enumerate(op.inputs) if value in donated):
        params["carried"] = carried
    given = zip(body.graph.inputs, evaluate((), known, op.inputs), signature.inputs, strict=True)
    with jax.sharding.use_abstract_mesh(crossing.NO_MESH):
        args = [
            x if spec is None else crossing.split(x, spec, v.aval, grid) for v, x, spec in given
        ]

        def run(*args: jax.Array) -> list[jax.Array]:
            with shards.in_place_of(op):
                return op.primitive.bind(*args, **params)

        results = run(*args) if runs.grid_of(program) else crossing.on_each_device(run, args, grid)
    for value, x, spec in zip(op.outputs, results, signature.outputs, strict=True):
        known[value] = x if spec is None else crossing.join(x, spec, value.aval, grid, None)
    return program


def _as_returned(
    x: jax.Array, value: Value, tiles: Tiles | None, shardings: Shardings
) -> jax.Array:
    """XLA may return an array sharded otherwise than it made it, to spare JAX a part of an axis."""
    if not tree.is_plain_array(value):
        return x
    grid = shardings.grid
    spec = rehearsal.spec_of(tiles, len(value.shape), grid)
    if spec is None or spec == shardings.of(value) or not specs.divides(x.shape, spec):
        return x
    return crossing.join(crossing.split(x, spec, value.aval, grid), spec, value.aval, grid, None)


def _rewritten(
    top: Body, donated: Collection[Value], policy: Policy, plain: Outcome | None
) -> OnShards:
    regions = {}

    def run(body: Body, *args: jax.Array) -> list[jax.Array]:
        known = dict(zip(body.graph.inputs, args, strict=True))
        for op in body.graph.ops:
            inner = body.inner.get(op, {})
            if not any(map(has_products, inner)):
                evaluate([op], known, ())
            elif op.name == REGION:
                regions[op] = _run_region(
                    op, inner[op.params["call_jaxpr"]], known, policy, donated
                )
            else:
                functions = {held: functools.partial(run, inner[held]) for held in inner}
                evaluate([tree.rebuilt(op, functions)], known, ())
        return evaluate((), known, body.graph.outputs)

    def program(*args: jax.Array) -> list[jax.Array]:
        results = run(top, *args)
        if plain is None:
            return results
        tiles = plain.results[len(plain.results) - len(results) :]  # Tokens come first.
        each = zip(results, top.graph.outputs, tiles, strict=True)
        return [_as_returned(*returned, policy.shardings) for returned in each]

    return OnShards(tree.traced(program, [v.aval for v in top.graph.inputs]), regions)


def _objection(ours: Outcome, plain: Outcome) -> Refusal | None:
    if ours.results != plain.results:
        why = "the function's results would not be sharded as they are under plain jit"
        return Refusal(f"with a kernel for it, {why}", "give jit its out_shardings")
    # A loop may run once or without end, so its body is held to the limit by itself too.
    slack = _NEGLIGIBLE * plain.moved
    for where, new, old in (
        ("", ours.moved, plain.moved),
        ("'s loops", ours.repeated, plain.repeated),
    ):
        if new > _MOST_TRAFFIC * old + slack:
            return Refusal(
                f"with kernels, the function{where} would move {new:,} bytes between devices, "
                f"and not {old:,}",
                "say how the activations are sharded, with jax.lax.with_sharding_constraint",
            )
    return None


def on_shards(jaxpr: core.Jaxpr, jit: Jit) -> OnShards | None:
    """`jaxpr` with regions that work on shards, or None if that would change no product."""
    top = Body.of(jaxpr)
    if not _multiplies(top) or not (shardings := propagation.propagate(top, jaxpr.in_avals, jit)):
        return None
    rewritten = functools.partial(_rewritten, top, _donated(top, jit.donated))
    if jit.compiler is None:
        return rewritten(Policy(shardings), None)
    plain, refusal = rehearsal.outcome(jit, jaxpr), None
    for _ in range(2):  # With all products, and then without those that need a reshard.
        program = rewritten(Policy(shardings, if_resharded=refusal), plain)
        if not (refusal := _objection(rehearsal.outcome(jit, program.jaxpr), plain)):
            return program
    whole = dataclasses.replace(shardings, found={})
    return rewritten(Policy(whole, always=refusal), plain)
