"""Rules for routing rows to components: counts, sorts and their inverses."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.idioms.matching import (
    Replacement,
    cone,
    made_by,
    plus_zero,
    shows_signed_zeros,
    tabulate,
)
from analysis.program.graph import Graph, Op, Value
from analysis.rules import elementwise

_MOST_BINS = 128  # With more, atomic additions collide rarely enough to be quicker.


def histogram(op: Op) -> Replacement:
    """Adding integers into a few bins is a sum under a comparison with an iota."""
    (target, indices, updates), dims = op.inputs, op.params["dimension_numbers"]
    if not jnp.issubdtype(target.dtype, jnp.integer) or dtypes.bits(target.dtype) < 32:
        return None
    if len(target.shape) != 1 or target.size > _MOST_BINS or indices.size != updates.size:
        return None
    if dims.update_window_dims or dims.operand_batching_dims:
        return None

    def count(target: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        bins = indices.reshape(1, -1).astype(jnp.int32 if indices.itemsize < 4 else indices.dtype)
        if op.params["mode"] == lax.GatherScatterMode.CLIP:
            bins = jnp.clip(bins, 0, target.size - 1)
        hits = bins == jnp.arange(target.size, dtype=bins.dtype)[:, None]
        return target + jnp.sum(jnp.where(hits, updates.reshape(1, -1), 0), 1, dtype=target.dtype)

    return count, op.inputs


def _permutation_sort(value: Value) -> Op | None:
    """The sort of which `value` is the order, as `argsort` gives it."""
    op = made_by(value, "sort")
    if not op or len(value.shape) != 1 or len(op.inputs) != 2 or value is not op.outputs[1]:
        return None
    counts = jnp.issubdtype(value.dtype, jnp.integer) and value.size <= jnp.iinfo(value.dtype).max
    return op if counts and made_by(op.inputs[1], "iota") else None


def _invert(order: jax.Array) -> jax.Array:
    places = jnp.arange(order.size, dtype=order.dtype)
    slots = jnp.zeros_like(order).at[order]
    return slots.set(
        places, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


class Permutations:
    """Scatters by a permutation, as gradients of routing have, are gathers by its inverse."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inverse: dict[Value, Value] = {}

    def _holds(self, value: Value) -> bool:
        return value in self._inverse or _permutation_sort(value) is not None

    def inverse(self, like: Op, order: Value) -> Value:
        known = self._inverse.get(order)
        if known is None or known.op is None or known.op.dead:
            (known,) = self._graph.trace(like, _invert, order)
            self._inverse[order], self._inverse[known] = known, order
        return known

    def sort(self, op: Op) -> Value | None:
        """The order of a permutation, which is its inverse."""
        if not _permutation_sort(op.outputs[-1]) or not self._holds(op.inputs[0]):
            return None
        if op.inputs[0].dtype == op.outputs[1].dtype:
            return self.inverse(op, op.inputs[0])
        return None

    def scatter(self, op: Op) -> Replacement:
        (target, indices, updates), dims = op.inputs, op.params["dimension_numbers"]
        if dims != lax.ScatterDimensionNumbers(tuple(range(1, len(target.shape))), (0,), (0,)):
            return None
        ops, leaves = cone(indices)
        if len(leaves) != 1 or not self._holds(order := leaves[0]):
            return None
        pointwise = all(
            o.name in elementwise.NAMES or o.name in ("broadcast_in_dim", "reshape") for o in ops
        )
        count, uneven = divmod(order.size, target.shape[0])
        if not pointwise or uneven or updates.shape != (order.size, *target.shape[1:]):
            return None
        places = np.arange(order.size, dtype=order.dtype)
        if not np.array_equal(tabulate(ops, {order: places}, indices), places // count):
            return None

        is_signed = shows_signed_zeros(op.output)

        def gather(updates: jax.Array, inverse: jax.Array) -> jax.Array:
            taken = updates.at[inverse].get(mode="promise_in_bounds", wrap_negative_indices=False)
            if count == 1:
                return plus_zero(taken) if is_signed else taken
            return jnp.sum(taken.reshape(-1, count, *target.shape[1:]), 1, dtype=updates.dtype)

        return gather, (updates, self.inverse(op, order))
