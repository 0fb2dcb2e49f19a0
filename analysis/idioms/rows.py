"""Rules for statistics and labels of rows, as a softmax and a cross-entropy have."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import F32
from analysis.idioms.matching import (
    Replacement,
    cone,
    follows_product,
    made_by,
    tabulate,
)
from analysis.program.graph import Op, Value
from analysis.rules.reductions import exp_sum_p, finite_or_zero


def _is_row_value(value: Value, axes: Sequence[int]) -> bool:
    """Whether an operand is broadcast along `axes` and comes from a reduction."""
    return (
        bool(value.shape)
        and all(value.shape[d] == 1 for d in axes)
        and any(made_by(leaf, "reduce_max", "reduce_sum", "exp_sum") for leaf in cone(value)[1])
    )


def _unshifted(value: Value, axes: Sequence[int]) -> tuple[Value, list[Value]]:
    """Writes `value` as an array minus row statistics, as a log-softmax is."""
    shifts: list[Value] = []
    while (op := made_by(value, "sub")) and op.inputs[0].shape == value.shape:
        if not _is_row_value(op.inputs[1], axes):
            break
        value = op.inputs[0]
        shifts.insert(0, op.inputs[1])
    return value, shifts


def row_sum(op: Op) -> Replacement:
    axes, term = tuple(op.params["axes"]), op.inputs[0]
    if (cast := made_by(term, "convert_element_type")) and term.dtype == F32:
        term = cast.inputs[0]
    if term.dtype not in (F32, dtypes.BF16, dtypes.F16):
        return None
    if exp := made_by(term, "exp"):
        x, shifts = _unshifted(exp.inputs[0], axes)
        if len(shifts) == 1 and follows_product(x):
            return functools.partial(_rescaled_exp_sum, axes, op.output.dtype), (x, *shifts)
    if (mul := made_by(term, "mul")) and all(v.shape == term.shape for v in mul.inputs):
        for weight, other in (mul.inputs, mul.inputs[::-1]):
            x, shifts = _unshifted(other, axes)
            # With weights of 0 and 1 the two sums cancel no more than the subtraction did.
            is_mask = (c := made_by(weight, "convert_element_type")) and c.inputs[0].dtype == bool
            if shifts and is_mask and term.dtype == F32 and follows_product(x):
                return functools.partial(_masked_sum, axes), (weight, x, *shifts)
    return None


def _rescaled_exp_sum(axes: tuple[int, ...], dtype: Any, x: jax.Array, shift: jax.Array) -> Any:
    """sum(exp(x - shift)) = sum(exp(x - top)) * exp(top - shift), for any shift."""
    top = finite_or_zero(jnp.max(x, axes)).astype(F32)
    scale = jnp.exp(top - jnp.squeeze(shift, axes).astype(F32))
    return (exp_sum_p.bind(x, axes=axes) * scale).astype(dtype)


def _masked_sum(axes: tuple[int, ...], mask: jax.Array, x: jax.Array, *shifts: jax.Array) -> Any:
    total, count = jnp.sum(mask * x, axes), jnp.sum(mask, axes)
    return functools.reduce(lambda t, shift: t - count * jnp.squeeze(shift, axes), shifts, total)


def _label_axis(
    x: Value, indices: Value, indexed: Sequence[int], batched: Sequence[int]
) -> int | None:
    """The axis of `x` along which `indices` name one element of every row, in the rows' order."""
    rank = len(x.shape)
    if rank < 2 or len(indexed) + len(batched) != rank or list(batched) != sorted(batched):
        return None
    if len(indexed) == 1:
        return indexed[0] if indices.size * x.shape[indexed[0]] == x.size else None
    joined = made_by(indices, "concatenate")  # x[arange(rows), labels]
    if joined and tuple(indexed) == (0, 1) and indices.shape == (x.shape[0], 2) and rank == 2:
        ops, leaves = cone(joined.inputs[0])
        if not leaves and np.array_equal(tabulate(ops, {}, joined.inputs[0]), range(x.shape[0])):
            return 1
    return None


def _labelled(shape: Sequence[int], axis: int, indices: jax.Array, clip: bool) -> tuple[Any, Any]:
    """A mask of each row's labelled element, and whether each label is in range."""
    labels = indices[..., -1].reshape(*shape[:axis], 1, *shape[axis + 1 :])
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    if clip:
        labels = jnp.clip(labels, 0, shape[axis] - 1)
    mask = lax.broadcasted_iota(labels.dtype, shape, axis) == labels
    return mask, (labels >= 0) & (labels < shape[axis])


def label_gather(op: Op) -> Replacement:
    """Picking one element of each row is a sum under a comparison with an iota."""
    (whole, indices), dims = op.inputs, op.params["dimension_numbers"]
    if set(op.params["slice_sizes"]) != {1} or not dtypes.is_float(whole.dtype):
        return None
    if list(dims.start_indices_batching_dims) != sorted(dims.start_indices_batching_dims):
        return None
    axis = _label_axis(whole, indices, dims.start_index_map, dims.operand_batching_dims)
    if axis is None or not follows_product(whole):
        return None
    fills = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = np.nan if op.params["fill_value"] is None else op.params["fill_value"]

    def pick(indices: jax.Array, x: jax.Array, *shifts: jax.Array) -> jax.Array:
        mask, valid = _labelled(x.shape, axis, indices, clip=not fills)
        picked = jnp.sum(jnp.where(mask, x, 0), axis, keepdims=True, dtype=F32).astype(x.dtype)
        picked = functools.reduce(jnp.subtract, shifts, picked)
        return jnp.where(valid, picked, jnp.asarray(fill, x.dtype)).reshape(op.output.shape)

    x, shifts = _unshifted(whole, (axis,))
    return pick, (indices, x, *shifts)


def label_scatter(op: Op) -> Replacement:
    """The gradient of picking a label is a select under the same comparison."""
    (target, indices, updates), dims = op.inputs, op.params["dimension_numbers"]
    if list(dims.scatter_indices_batching_dims) != sorted(dims.scatter_indices_batching_dims):
        return None
    axis = _label_axis(
        target, indices, dims.scatter_dims_to_operand_dims, dims.operand_batching_dims
    )
    if axis is None or updates.size * target.shape[axis] != target.size:
        return None

    def place(indices: jax.Array, updates: jax.Array) -> jax.Array:
        shape, clip = target.shape, op.params["mode"] == lax.GatherScatterMode.CLIP
        row = updates.reshape(*shape[:axis], 1, *shape[axis + 1 :])
        return jnp.where(_labelled(shape, axis, indices, clip)[0], row, jnp.zeros_like(row))

    return place, (indices, updates)
