"""Lets a kernel in a `scan` read its layer's weights where they are, in the stack of all layers.

A `scan` hands its body a slice, which XLA copies out of the stack before any kernel can read it.
Here the body takes the whole stack and the layer's number instead. The slice is then one more
movement, which the kernel absorbs as an offset.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax import lax
from jax.extend import core

from analysis.program.graph import Graph, Inliner, Op, Value, release
from analysis.program.walk import Params
from analysis.rules import products, support
from fusion import compat

type _State = tuple[jax.Array, list[jax.Array]]  # The layer's number, and the carry.


def carried_positions(name: str, params: Params, body: core.Jaxpr) -> tuple[int, ...]:
    """The arguments of a loop's body that are its carry, whose buffers its first results take."""
    positions = range(len(body.invars))
    if name == "while" and body is params["body_jaxpr"]:
        return tuple(positions[cast(int, params["body_nconsts"]) :])
    return tuple(compat.scan_operands(params, positions)[1]) if name == "scan" else ()


def is_plain_scan(op: Op) -> bool:
    """Whether this is a live `scan` of a known length over nothing but arrays."""
    if op.name != "scan" or op.dead or not isinstance(op.params["length"], int):
        return False
    is_plain = all(isinstance(value.aval, jax.core.ShapedArray) for value in op.inputs)
    return is_plain and op.params["length"] > 0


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


def _indexed_scan(op: Op, in_place: list[bool], *args: jax.Array) -> list[jax.Array]:
    consts, initial, stacks = compat.scan_operands(op.params, args)
    length, reverse = op.params["length"], op.params["reverse"]

    def body(state: _State, slices: Sequence[jax.Array | None]) -> tuple[_State, list[jax.Array]]:
        layer, carry = state
        slices = [
            lax.dynamic_index_in_dim(stack, layer, keepdims=False, allow_negative_indices=False)
            if x is None
            else x
            for stack, x in zip(stacks, slices, strict=True)
        ]
        results = core.jaxpr_as_fun(op.params["jaxpr"])(*consts, *carry, *slices)
        return (layer - 1 if reverse else layer + 1, results[: len(carry)]), results[len(carry) :]

    # As a counter and not a scanned array, XLA knows the number for an induction variable.
    first = cast(jax.Array, np.int32(length - 1 if reverse else 0))
    sliced = [None if whole else stack for stack, whole in zip(stacks, in_place, strict=True)]
    (_, final), stacked = lax.scan(
        body, (first, initial), sliced, length, reverse, op.params["unroll"]
    )
    return [*final, *stacked]


def read_in_place(graph: Graph, inline: Inliner) -> None:
    """Rewrites each `scan` of `graph` whose slices feed a product."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if not is_plain_scan(op):
            continue
        *_, slices = compat.scan_operands(op.params, Graph(op.params["jaxpr"], inline).inputs)
        if any(in_place := list(map(_reaches_product, slices))):
            results = graph.trace(op, functools.partial(_indexed_scan, op, in_place), *op.inputs)
            op.effects = False  # The new loop has them.
            for old, new in zip(op.outputs, results, strict=True):
                graph.replace(old, new)
            release([op])
    graph.prune()
