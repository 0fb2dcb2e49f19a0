"""Rules for statistics and labels of rows, as a softmax and a cross-entropy have."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import F32, DType
from analysis.grow.observed import meet_in_a_tie
from analysis.idioms.matching import (
    CAST,
    Replacement,
    cone,
    follows_product,
    history,
    made_by,
    plus_zero,
    tabulate,
)
from analysis.idioms.one_hot import OneHot, one_hot
from analysis.program.graph import Op, Value, descendants
from analysis.rules.reductions import TYPES, exp_sum_p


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


def _is_compared(picked: Op, x: Value) -> bool:
    """Whether a comparison can set the result of `picked` against something else from `x`.

    Its shifts must then be subtracted only once.
    """
    others = descendants(cone(x)[1], lambda op: op is not picked)
    return meet_in_a_tie([picked.outputs, others])


def _bounds_rows(shift: Value, x: Value, axes: Sequence[int], depth: int = 0) -> bool:
    """Whether `shift` is known to be minus infinity only in rows of `x` that hold nothing else."""
    source, steps = history(shift, "broadcast_in_dim", "reshape", "stop_gradient", "name")
    if source.scalar is not None:
        return bool(np.isfinite(source.scalar))
    op = source.op
    if op is None or depth > 3 or any(step.output.size != source.size for step in steps):
        return False
    if op.name == "reduce_max":
        in_place = shift.size == source.size and tuple(op.params["axes"]) == tuple(axes)
        return in_place and op.inputs[0] is x
    if op.name == "max":
        return any(_bounds_rows(operand, x, axes, depth + 1) for operand in op.inputs)
    if op.name == "select_n" and (test := made_by(op.inputs[0], "is_finite")):
        return test.inputs[0] is op.inputs[2] and _bounds_rows(op.inputs[1], x, axes, depth + 1)
    return False


def row_sum(op: Op) -> Replacement:
    """Takes row statistics out of a sum along the row, so that it need not wait for them."""
    axes, term = tuple(op.params["axes"]), op.inputs[0]
    if (cast := made_by(term, CAST)) and term.dtype == F32:
        term = cast.inputs[0]
    if term.dtype not in (F32, dtypes.BF16, dtypes.F16):
        return None
    if (exp := made_by(term, "exp")) and exp.params.get("accuracy") is None:
        x, shifts = _unshifted(exp.inputs[0], axes)
        if len(shifts) == 1 and follows_product(x):
            is_bound = _bounds_rows(shifts[0], x, axes)
            rescaled = functools.partial(_rescaled_exp_sum, axes, op.output.dtype, is_bound)
            return rescaled, (x, *shifts)
    if (mul := made_by(term, "mul")) and term.dtype == F32 and len(axes) == 1:
        for weight, other in (mul.inputs, mul.inputs[::-1]):
            x, shifts = _unshifted(other, axes)
            # With more than one term, the two sums could overflow or cancel.
            fits = shifts and weight.shape == other.shape == term.shape
            fits = fits and follows_product(x) and not _is_compared(op, x)
            if fits and (hot := one_hot(weight, axes[0])):
                run = functools.partial(_one_hot_sum, hot, len(shifts))
                return run, (weight, x, *shifts, *hot.sources)
    return None


def _rescaled_exp_sum(
    axes: tuple[int, ...], dtype: DType, is_bound: bool, x: jax.Array, shift: jax.Array
) -> jax.Array:
    """sum(exp(x - shift)) = sum(exp(x - top)) * exp(top - shift).

    The factor is the largest term, in the terms' type, so it is zero or not finite when that is.
    """
    top, shift = jnp.max(x, axes), jnp.squeeze(shift, axes)
    total = exp_sum_p.bind(x, axes=axes) * jnp.exp(top - shift).astype(F32)
    if not is_bound:  # The least term is NaN if both it and the shift are minus infinity.
        total = jnp.where(jnp.isnan(jnp.min(x, axes) - shift), jnp.full_like(total, np.nan), total)
    return total.astype(dtype)


def _one_hot_sum(
    hot: OneHot, count: int, weight: jax.Array, x: jax.Array, *rest: jax.Array
) -> jax.Array:
    """`rest` is `count` shifts, and then the sources of `hot`."""
    picked = jnp.sum(jnp.where(weight != 0, x, 0), hot.axis, keepdims=True)
    shifted = jnp.squeeze(functools.reduce(jnp.subtract, rest[:count], picked), hot.axis)
    return jnp.where(hot.places(*rest[count:])[1], shifted, 0)


def _label_axis(
    x: Value, indices: Value, indexed: Sequence[int], batched: Sequence[int]
) -> int | None:
    """The axis of `x` along which `indices` name one element of every row, in the rows' order."""
    rank = len(x.shape)
    others = (size for axis, size in enumerate(x.shape) if axis not in (*indexed, *batched))
    if rank < 2 or any(size > 1 for size in others) or list(batched) != sorted(batched):
        return None
    if len(indexed) == 1:
        return indexed[0] if indices.size * x.shape[indexed[0]] == x.size else None
    joined = made_by(indices, "concatenate")  # x[arange(batch)[:, None], arange(rows), labels]
    if not joined or tuple(indexed) != tuple(range(rank)):
        return None
    rows = x.shape[:-1]
    if [piece.shape for piece in joined.inputs] != [(*rows, 1)] * rank:
        return None
    for piece, places in zip(joined.inputs, np.indices(rows), strict=False):
        ops, leaves = cone(piece)
        if leaves or not np.array_equal(tabulate(ops, {}, piece), places.ravel()):
            return None
    return rank - 1 if indices.shape == (*rows, rank) else None


def _labelled(
    shape: Sequence[int], axis: int, indices: jax.Array, clip: bool
) -> tuple[jax.Array, jax.Array]:
    """A mask of each row's labelled element, and whether each label is in range."""
    labels = indices[..., -1].reshape(*shape[:axis], 1, *shape[axis + 1 :])
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    if clip:
        labels = jnp.clip(labels, 0, shape[axis] - 1)
    mask = lax.broadcasted_iota(labels.dtype, shape, axis) == labels
    return mask, (labels >= 0) & (labels < shape[axis])


def label_gather(op: Op) -> Replacement:
    """Picking one element of each row is a maximum under a comparison with an iota."""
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
        wide = x if x.dtype in TYPES else x.astype(F32)
        # Unlike a sum with zeros, this keeps the sign of a zero.
        picked = jnp.max(jnp.where(mask, wide, -jnp.inf), axis, keepdims=True).astype(x.dtype)
        picked = functools.reduce(jnp.subtract, shifts, picked)
        return jnp.where(valid, picked, jnp.asarray(fill, x.dtype)).reshape(op.output.shape)

    x, shifts = _unshifted(whole, (axis,))
    if shifts and _is_compared(op, x):
        return pick, (indices, whole)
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
        row = plus_zero(updates).reshape(*shape[:axis], 1, *shape[axis + 1 :])
        return jnp.where(_labelled(shape, axis, indices, clip)[0], row, jnp.zeros_like(row))

    return place, (indices, updates)
