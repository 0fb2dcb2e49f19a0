"""Lets a kernel in a `scan` read its layer's weights where they are, in the stack of all layers.

A `scan` hands its body a slice, which XLA copies out of the stack before any kernel can read it.
Here the body takes the whole stack and the layer's number instead. The slice is then one more
movement, which the kernel absorbs as an offset.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax import lax
from jax.extend import core

from analysis import products, support
from analysis.graph import Graph, Inliner, Op, Value, release
from fusion import compat


def _reaches_product(value: Value) -> bool:
    pending, seen = [value], set[Op]()
    while pending:
        for op in pending.pop().users:
            if op.name in products.NAMES:
                return True
            if op.name in support.RECOMPUTABLE and op not in seen:
                seen.add(op)
                pending += op.outputs
    return False


def _indexed_scan(op: Op, in_place: list[bool], *args: Any) -> list[Any]:
    consts, initial, stacks = compat.scan_operands(op.params, args)

    def body(carry: list[Any], step: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        layer, slices = step
        slices = [
            lax.dynamic_index_in_dim(stack, layer, keepdims=False, allow_negative_indices=False)
            if x is None
            else x
            for stack, x in zip(stacks, slices, strict=True)
        ]
        results = core.jaxpr_as_fun(op.params["jaxpr"])(*consts, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    layers = lax.iota("int32", op.params["length"])
    sliced = [None if whole else stack for stack, whole in zip(stacks, in_place, strict=True)]
    settings = {name: op.params[name] for name in ("reverse", "unroll")}
    final, stacked = lax.scan(body, initial, (layers, sliced), **settings)
    return [*final, *stacked]


def read_in_place(graph: Graph, inline: Inliner) -> None:
    """Rewrites each `scan` of `graph` whose slices feed a product."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if op.name != "scan" or not isinstance(op.params["length"], int) or not op.params["length"]:
            continue
        if not all(isinstance(value.aval, jax.core.ShapedArray) for value in op.inputs):
            continue
        *_, slices = compat.scan_operands(op.params, Graph(op.params["jaxpr"], inline).inputs)
        if any(in_place := list(map(_reaches_product, slices))):
            results = graph.trace(op, functools.partial(_indexed_scan, op, in_place), *op.inputs)
            op.effects = False  # The new loop has them.
            for old, new in zip(op.outputs, results, strict=True):
                graph.replace(old, new)
            release([op])
    graph.prune()
