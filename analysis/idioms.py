"""Restates operations that no tile can do as equal ones that it can.

Each rule is an identity about one primitive and the values that reach it. A rule returns a function
and its arguments, which are traced into the graph in the primitive's place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes, elementwise, products, support
from analysis.dtypes import F32
from analysis.graph import Graph, Op, Value, evaluate
from analysis.reductions import exp_sum_p, finite_or_zero

type Replacement = tuple[Callable[..., Any], Sequence[Value]] | None

_DEPTH = 24


def _made_by(value: Value, *names: str) -> Op | None:
    return value.op if value.op is not None and value.op.name in names else None


def _cone(value: Value) -> tuple[list[Op], list[Value]]:
    """The cheap operations that make `value`, in order, and the arrays that they start from."""
    ops: dict[Op, None] = {}
    leaves: dict[Value, None] = {}

    def visit(v: Value, depth: int) -> None:
        if v.op is None or v.op.name not in support.RECOMPUTABLE or depth > _DEPTH:
            if v.scalar is None:
                leaves[v] = None
        elif v.op not in ops:
            for operand in v.op.inputs:
                visit(operand, depth + 1)
            ops[v.op] = None

    visit(value, 0)
    return list(ops), list(leaves)


def _tabulate(ops: Sequence[Op], given: dict[Value, Any], value: Value) -> np.ndarray:
    """Evaluates a small integer computation now."""
    with jax.ensure_compile_time_eval():
        run = jax.jit(lambda *xs: evaluate(ops, dict(zip(given, xs, strict=True)), [value])[0])
        return np.asarray(run(*given.values())).ravel()


def _is_zero(value: Value) -> bool:
    while op := _made_by(value, "broadcast_in_dim", "convert_element_type"):
        value = op.inputs[0]
    return value.scalar is not None and value.scalar == 0


def _follows_product(value: Value) -> bool:
    return any(_made_by(leaf, *products.NAMES) for leaf in _cone(value)[1])


def _is_row_value(value: Value, axes: Sequence[int]) -> bool:
    """Whether an operand is broadcast along `axes` and comes from a reduction."""
    return (
        bool(value.shape)
        and all(value.shape[d] == 1 for d in axes)
        and any(_made_by(leaf, "reduce_max", "reduce_sum", "exp_sum") for leaf in _cone(value)[1])
    )


def _unshifted(value: Value, axes: Sequence[int]) -> tuple[Value, list[Value]]:
    """Writes `value` as an array minus row statistics, as a log-softmax is."""
    shifts: list[Value] = []
    while (op := _made_by(value, "sub")) and op.inputs[0].shape == value.shape:
        if not _is_row_value(op.inputs[1], axes):
            break
        value = op.inputs[0]
        shifts.insert(0, op.inputs[1])
    return value, shifts


def _sum(op: Op) -> Replacement:
    axes, term = tuple(op.params["axes"]), op.inputs[0]
    if (cast := _made_by(term, "convert_element_type")) and term.dtype == F32:
        term = cast.inputs[0]
    if term.dtype not in (F32, dtypes.BF16, dtypes.F16):
        return None
    if exp := _made_by(term, "exp"):
        x, shifts = _unshifted(exp.inputs[0], axes)
        if len(shifts) == 1 and _follows_product(x):
            return functools.partial(_rescaled_exp_sum, axes, op.output.dtype), (x, *shifts)
    if (mul := _made_by(term, "mul")) and all(v.shape == term.shape for v in mul.inputs):
        for weight, other in (mul.inputs, mul.inputs[::-1]):
            x, shifts = _unshifted(other, axes)
            # With weights of 0 and 1 the two sums cancel no more than the subtraction did.
            is_mask = (c := _made_by(weight, "convert_element_type")) and c.inputs[0].dtype == bool
            if shifts and is_mask and term.dtype == F32 and _follows_product(x):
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
    joined = _made_by(indices, "concatenate")  # x[arange(rows), labels]
    if joined and tuple(indexed) == (0, 1) and indices.shape == (x.shape[0], 2) and rank == 2:
        ops, leaves = _cone(joined.inputs[0])
        if not leaves and np.array_equal(_tabulate(ops, {}, joined.inputs[0]), range(x.shape[0])):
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


def _gather(op: Op) -> Replacement:
    """Picking one element of each row is a sum under a comparison with an iota."""
    (whole, indices), dims = op.inputs, op.params["dimension_numbers"]
    if set(op.params["slice_sizes"]) != {1} or not dtypes.is_float(whole.dtype):
        return None
    if list(dims.start_indices_batching_dims) != sorted(dims.start_indices_batching_dims):
        return None
    axis = _label_axis(whole, indices, dims.start_index_map, dims.operand_batching_dims)
    if axis is None or not _follows_product(whole):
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


def _permutation_sort(value: Value) -> Op | None:
    """The sort of which `value` is the order, as `argsort` gives it."""
    op = _made_by(value, "sort")
    if op and len(value.shape) == 1 and len(op.inputs) == 2 and value is op.outputs[1]:
        return op if _made_by(op.inputs[1], "iota") else None
    return None


def _invert(order: jax.Array) -> jax.Array:
    places = jnp.arange(order.size, dtype=order.dtype)
    return (
        jnp.zeros_like(order).at[order].set(places, unique_indices=True, mode="promise_in_bounds")
    )


class _Permutations:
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
        rows = tuple(range(1, len(target.shape)))
        if (tuple(dims.update_window_dims), tuple(dims.scatter_dims_to_operand_dims)) != (
            rows,
            (0,),
        ):
            return None
        ops, leaves = _cone(indices)
        if len(leaves) != 1 or not self._holds(order := leaves[0]):
            return None
        pointwise = all(
            o.name in elementwise.NAMES or o.name in ("broadcast_in_dim", "reshape") for o in ops
        )
        count, uneven = divmod(order.size, target.shape[0])
        if not pointwise or uneven or updates.shape != (order.size, *target.shape[1:]):
            return None
        places = np.arange(order.size, dtype=order.dtype)
        if not np.array_equal(_tabulate(ops, {order: places}, indices), places // count):
            return None

        def gather(updates: jax.Array, inverse: jax.Array) -> jax.Array:
            taken = updates.at[inverse].get(mode="promise_in_bounds", wrap_negative_indices=False)
            if count == 1:
                return taken
            return jnp.sum(taken.reshape(-1, count, *target.shape[1:]), 1, dtype=updates.dtype)

        return gather, (updates, self.inverse(op, order))


def _scatter(op: Op) -> Replacement:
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


def _feeds_product(value: Value) -> bool:
    reached = {value}
    for _ in range(_DEPTH):
        users = [user for v in reached for user in v.users]
        if any(user.name in products.NAMES for user in users):
            return True
        reached = {user.output for user in users if user.name in support.RECOMPUTABLE}
    return False


def _scaling(op: Op) -> Replacement:
    """Beside a real product, one that sums nothing is a multiplication: a scale in `einsum`."""
    (contracted, _), out = op.params["dimension_numbers"][0], op.output
    exact = out.dtype in (F32, dtypes.BF16, dtypes.F16) and all(
        v.dtype in dtypes.NAMES and dtypes.holds(out.dtype, v.dtype) for v in op.inputs
    )
    if contracted or not exact or not isinstance(op.params["precision"], tuple | None):
        return None
    if out.size > max(v.size for v in op.inputs) or out.shape != out.aval.shape:
        return None
    if not (_feeds_product(out) or any(map(_follows_product, op.inputs))):
        return None
    axes = products.axes(op)

    def spread(x: jax.Array, roles: Sequence[products.Role]) -> jax.Array:
        places = [axes.result.index(role) for role in roles]
        ordered = lax.transpose(x.astype(out.dtype), np.argsort(places).tolist())
        return lax.broadcast_in_dim(ordered, out.shape, sorted(places))

    return lambda x, y: spread(x, axes.lhs) * spread(y, axes.rhs), op.inputs


def _slice(op: Op) -> Replacement:
    """An empty piece needs nothing of its operand, which would otherwise have to be stored."""
    out = op.output
    if out.size != 0 or out.dtype not in dtypes.NAMES:
        return None
    return functools.partial(jnp.zeros, out.shape, out.dtype), ()


_RULES = {"reduce_sum": _sum, "gather": _gather, "dot_general": _scaling, "slice": _slice}


def _is_plain(op: Op) -> bool:
    """Rules leave alone what is empty, symbolic or spread over devices."""
    return all(
        all(isinstance(size, int) and size for size in v.shape)
        and v.shape == v.aval.shape
        and not v.aval.mat.varying
        for v in op.inputs
    )


def restate(graph: Graph) -> None:
    """Applies every rule to `graph`."""
    ops, graph.ops = graph.ops, []
    permutations = _Permutations(graph)
    for op in ops:
        graph.ops.append(op)
        if op.name not in (*_RULES, "sort", "scatter-add") or op.dead:
            continue
        if not _is_plain(op):
            continue
        found: Replacement = None
        if op.name == "sort":
            if inverse := permutations.sort(op):
                graph.replace(op.outputs[1], inverse)
        elif op.name in _RULES:
            found = _RULES[op.name](op)
        elif _is_zero(op.inputs[0]) and dtypes.is_float(op.output.dtype):
            found = _scatter(op) or permutations.scatter(op)
        if found:
            graph.replace(op.output, *graph.trace(op, found[0], *found[1]))
    graph.prune()
