"""Restates scatters as those that blocks may make in any order: unique writes, and additions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.idioms.matching import Replacement, cone, follows_product, made_by, tabulate
from analysis.program.graph import Op, Value
from analysis.rules import updates

_MOST_PAIRED = 2048  # Entries that one small kernel can compare with each other.


def _has_distinct_column(indices: Value) -> bool:
    """Whether some constant part of the indices tells all entries apart, as an `arange` does."""
    joined = made_by(indices, "concatenate")
    is_by_column = joined and joined.params["dimension"] == len(indices.shape) - 1
    for part in joined.inputs if joined and is_by_column else [indices]:
        ops, leaves = cone(part)
        if not leaves and part.op is not None:
            rows = tabulate(ops, {}, part).reshape(-1, part.shape[-1])
            if len(np.unique(rows, axis=0)) == len(rows):
                return True
    return False


def _is_replaced(places: jax.Array, count: int) -> jax.Array:
    """Whether a later entry has the same one of `count` places."""
    order = jnp.arange(places.size, dtype=np.int32)
    if places.size <= _MOST_PAIRED:
        return jnp.any((places[:, None] == places[None]) & (order[:, None] < order[None]), 1)
    return jnp.zeros(count, np.int32).at[places].max(order)[places] != order


def last_wins(op: Op) -> Replacement:
    """A scatter with repeated indices is one without, in which all but the last are dropped."""
    (base, indices, values), dims = op.inputs, op.params["dimension_numbers"]
    indexed = dims.scatter_dims_to_operand_dims
    is_settled = op.params["unique_indices"] or updates.entries(op) == 1
    is_by_rows = set(indexed) <= set(dims.inserted_window_dims) and not dims.operand_batching_dims
    if is_settled or op.params["update_jaxpr"] is not None or not is_by_rows or not indexed:
        return None
    extents = [base.shape[d] for d in indexed]
    if indices.dtype != np.int32 or math.prod(extents) >= 2**31 - 1 or not follows_product(values):
        return None
    clips = op.params["mode"] == lax.GatherScatterMode.CLIP
    is_distinct = not clips and _has_distinct_column(indices)

    def scatter(base: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        if not is_distinct:
            rows, count = indices.reshape(-1, len(extents)), math.prod(extents)
            inside = jnp.clip(rows, 0, np.array([extents], np.int32) - 1)
            places = jnp.ravel_multi_index(tuple(inside.T), extents, mode="clip")
            places = places if clips else jnp.where(jnp.all(rows == inside, 1), places, count)
            is_dropped = _is_replaced(places, count + 1) | (places == count)
            indices = jnp.where(is_dropped[:, None], -1, inside).reshape(indices.shape)
        return lax.scatter(base, indices, values, dims, unique_indices=True, mode="drop")

    return scatter, op.inputs


def subtraction(op: Op) -> Replacement:
    """`x - y` is `x + -y`, signed zeros and wrapped integers included."""
    if op.output.dtype not in updates.ADDED_TYPES or not follows_product(updates.update(op)):
        return None
    options = {name: op.params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def scatter(base: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        return lax.scatter_add(base, indices, -values, op.params["dimension_numbers"], **options)

    return scatter, op.inputs
