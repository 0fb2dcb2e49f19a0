"""Merges the steps of a loop that only cuts its work into pieces too short to fill the GPU."""

from __future__ import annotations

import functools

import jax
from jax.extend import core

from analysis.chains.maps import Map
from analysis.compat import trace
from analysis.pieces.driver import PIECE
from analysis.program.graph import Graph, Inliner, Op
from analysis.program.walk import has_products
from analysis.reasons import Reason, Refusal
from analysis.rules import products
from fusion import compat
from fusion.plan.referee import SMALLEST_SECONDS
from fusion.plan.scans import is_plain_scan, retire
from fusion.targets import has_mesh
from pallas_kernels.device import Device


def _least_seconds(product: Op, device: Device) -> float:
    flops = 2 * product.output.size * products.axes(product).extent("k")
    moved = sum(value.nbytes for value in (*product.inputs, product.output))
    return max(flops / device.flops, moved / device.bandwidth)


def _steps_at_once(loop: Map, device: Device) -> int:
    """One, unless launches set the pace. Then as many as fit in a piece of a huge product.

    Scores count as stored, since their chain may yet be refused.
    """
    dots = [op for op in loop.ops if op.name in products.NAMES]
    if sum(_least_seconds(op, device) for op in dots) >= len(dots) * SMALLEST_SECONDS:
        return 1
    held = max(sum(op.output.size for op in dots), *(op.output.size for op in loop.ops))
    most = min(PIECE // held, loop.length)
    return next((count for count in range(most, 1, -1) if loop.length % count == 0), 1)


def _only_step(loop: core.JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    consts, carry, stacks = compat.scan_operands(loop.params, operands)
    results = core.jaxpr_as_fun(loop.params["jaxpr"])(*consts, *carry, *(x[0] for x in stacks))
    stacked = (jax.lax.expand_dims(y, [0]) for y in results[len(carry) :])
    return [*results[: len(carry)], *stacked]


def _with_single_steps(inline: Inliner, eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """Also inlines a loop of one step, which code for chunks of keys leaves if one holds all."""
    if eqn.primitive.name != "scan" or eqn.params["length"] != 1 or eqn.effects:
        return inline(eqn)
    with eqn.ctx.manager:
        return trace(functools.partial(_only_step, eqn), [x.aval for x in eqn.invars])


def merge_short_steps(graph: Graph, inline: Inliner, device: Device) -> list[Reason]:
    """Runs the short steps of each loop together if they are independent, and says where."""
    ops, graph.ops, merged = graph.ops, [], []
    for op in ops:
        graph.ops.append(op)
        if not is_plain_scan(op) or op.effects or not has_products(op.params["jaxpr"]):
            continue
        if has_mesh(value.aval for value in (*op.inputs, *op.outputs)):
            continue
        consts, initial, _ = compat.scan_operands(op.params, op.inputs)
        body = Graph(op.params["jaxpr"], functools.partial(_with_single_steps, inline))
        try:
            loop = Map(op, body, len(consts), len(initial))
        except Refusal:
            continue
        if (count := _steps_at_once(loop, device)) > 1:
            how = "all at once" if count == loop.length else f"{count} at a time"
            effect = f"its {loop.length} steps are short and independent, so they run {how}"
            merged.append(Reason(op.name, str(op), op.line, effect))
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                results = graph.trace(op, functools.partial(loop.run, count), *op.inputs)
            retire(graph, op, op.outputs, results)
    graph.prune()
    return merged
