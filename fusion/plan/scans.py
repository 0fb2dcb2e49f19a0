"""Lets a kernel in a `scan` read and write its layer's arrays where they are, in their stacks.

A `scan` hands its body a slice, which XLA copies out of the stack before any kernel can read it.
Here the body takes the whole stack and the layer's number instead. The slice is then one more
movement, which the kernel absorbs as an offset. Likewise the body carries the stacks of its results
and updates them itself. Those start empty, where a `scan` would first fill them with zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from analysis.program.graph import Graph, Inliner, Op, Value, release
from analysis.program.walk import Params, has_products, multiplies, with_bodies
from analysis.rules import products, support
from fusion import compat

type _Some = list[jax.Array | None]
type _State = tuple[jax.Array, list[jax.Array], _Some]  # The layer's number, carry and stacks.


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


def retire(graph: Graph, loop: Op, old: Sequence[Value], new: Sequence[Value]) -> None:
    """Puts `new` in the place of the `old` results of a loop, which is then dropped."""
    loop.effects = False  # The new loop has them.
    for before, after in zip(old, new, strict=True):
        graph.replace(before, after)
    release([loop])


def _may_be_absorbed(piece: Value) -> bool:
    """Whether a kernel could read a slice, for an operand or in its epilogue."""
    return any(op.name in products.NAMES or op.name in support.RECOMPUTABLE for op in piece.users)


def _can_start_empty(stack: Value) -> bool:
    """`lax.empty` makes no array that varies over a mesh, or that is in the host's memory."""
    is_plain = stack.aval == jax.core.ShapedArray(stack.shape, stack.dtype)
    return is_plain and isinstance(stack.size, int) and jnp.issubdtype(stack.dtype, jnp.floating)


def _without_barrier(body: core.Jaxpr, inline: Inliner) -> core.Jaxpr:
    """A loop's body, with no barrier around a `checkpoint` that holds all of its products.

    The barrier keeps XLA from merging the recomputation with the forward pass. That lies outside
    the loop, so here it would only force a copy of each slice.
    """
    match list(filter(multiplies, body.eqns)):
        case [eqn] if eqn.primitive.name == "remat2":
            params = {**eqn.params, "prevent_cse": False}
        case [eqn] if (called := inline(eqn)) is not None:
            params = dict(with_bodies(eqn.params, {called: _without_barrier(called, inline)}))
        case _:
            return body
    return body.replace(eqns=[x.replace(params=params) if x is eqn else x for x in body.eqns])


def _indexed_scan(
    op: Op, jaxpr: core.Jaxpr, read: list[bool], written: list[bool], *args: jax.Array
) -> list[jax.Array]:
    """`read` and `written` say which stacks of arguments and of results the body holds whole."""
    consts, initial, stacks = compat.scan_operands(op.params, args)
    length, reverse = op.params["length"], op.params["reverse"]

    def body(state: _State, slices: _Some) -> tuple[_State, _Some]:
        layer, carry, filled = state
        slices = [
            lax.dynamic_index_in_dim(stack, layer, keepdims=False, allow_negative_indices=False)
            if x is None
            else x
            for stack, x in zip(stacks, slices, strict=True)
        ]
        results = core.jaxpr_as_fun(jaxpr)(*consts, *carry, *slices)
        pairs = list(zip(filled, results[len(carry) :], strict=True))
        filled = [
            None
            if stack is None
            else lax.dynamic_update_index_in_dim(stack, y, layer, 0, allow_negative_indices=False)
            for stack, y in pairs
        ]
        state = layer - 1 if reverse else layer + 1, results[: len(carry)], filled
        return state, [y if stack is None else None for stack, y in pairs]

    # As a counter and not a scanned array, XLA knows the number for an induction variable.
    first = cast(jax.Array, np.int32(length - 1 if reverse else 0))
    sliced: _Some = [None if whole else stack for stack, whole in zip(stacks, read, strict=True)]
    empty: _Some = [
        lax.empty(stack.shape, stack.dtype) if whole else None
        for stack, whole in zip(op.outputs[len(initial) :], written, strict=True)
    ]
    (_, final, filled), stacked = lax.scan(
        body, (first, initial, empty), sliced, length, reverse, op.params["unroll"]
    )
    results = (own if whole else y for own, y, whole in zip(filled, stacked, written, strict=True))
    return [*final, *cast(Iterable[jax.Array], results)]


def use_stacks_in_place(graph: Graph, inline: Inliner) -> None:
    """Rewrites each `scan` of `graph` that multiplies, if it has such stacks."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if not is_plain_scan(op) or not has_products(op.params["jaxpr"]):
            continue
        body = op.params["jaxpr"]
        if op.params["length"] >= 2 * op.params["unroll"] > 0:  # Or XLA is left with no loop.
            body = _without_barrier(body, inline)
        _, carry, slices = compat.scan_operands(op.params, Graph(body, inline).inputs)
        read = list(map(_may_be_absorbed, slices))
        written = list(map(_can_start_empty, op.outputs[len(carry) :]))
        if any(read) or any(written):
            scan = functools.partial(_indexed_scan, op, body, read, written)
            retire(graph, op, op.outputs, graph.trace(op, scan, *op.inputs))
    graph.prune()
