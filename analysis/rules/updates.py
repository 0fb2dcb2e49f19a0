"""The operations that put a small array into a large one, and where each element lands."""

from __future__ import annotations

import math

from jax import lax

from analysis import compat
from analysis.dtypes import BF16, F16, F32, I32
from analysis.ir.guard import ALWAYS, Guard, within
from analysis.ir.index import ZERO, Index
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules.movement import Coordinates, ElementAt, clamped

ADDING = "scatter-add"
NAMES = frozenset({"dynamic_update_slice", "scatter", ADDING})
ADDED_TYPES = (F32, BF16, F16, I32)


def update(op: Op) -> Value:
    """The values that `op` puts into its first operand."""
    return op.inputs[1 if op.name == "dynamic_update_slice" else 2]


def entries(op: Op) -> int:
    """How many of a scatter's windows could land on one element."""
    batched = op.params["dimension_numbers"].scatter_indices_batching_dims
    return math.prod(n for d, n in enumerate(op.inputs[1].shape[:-1]) if d not in batched)


def obstacle(op: Op) -> Refusal | None:
    """Why no kernel can make this update, if none can."""
    if op.name == ADDING:
        if op.output.dtype not in ADDED_TYPES:
            return Refusal(f"kernels have no atomic addition of {op.output.dtype} values")
        if compat.wants_determinism() and not op.params["unique_indices"]:
            return Refusal("it would need atomics, and XLA_FLAGS asks for repeatable results")
    elif op.name == "scatter":
        if op.params["update_jaxpr"] is not None:
            return Refusal("it applies a function to the elements that it updates")
        if not op.params["unique_indices"] and entries(op) > 1:
            return Refusal("two of its windows could overlap", "pass unique_indices=True")
    return None


def push(op: Op, at: Coordinates, read: ElementAt) -> tuple[Coordinates, Guard]:
    """Where the element `at` of the update lands, and the guard under which it is not dropped."""
    if op.name != "dynamic_update_slice":
        return _push_scatter(op, at, read)
    base, values, *starts = op.inputs
    slack = (whole - part for whole, part in zip(base.shape, values.shape, strict=True))
    offsets = (clamped(read(start, ()), 0, last) for start, last in zip(starts, slack, strict=True))
    return tuple(c + offset for c, offset in zip(at, offsets, strict=True)), ALWAYS


def _push_scatter(op: Op, at: Coordinates, read: ElementAt) -> tuple[Coordinates, Guard]:
    (base, indices, values), dims = op.inputs, op.params["dimension_numbers"]
    entry = tuple(c for d, c in enumerate(at) if d not in dims.update_window_dims)
    collapsed = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    spanned = (d for d in range(len(base.shape)) if d not in collapsed)
    place, window = [ZERO] * len(base.shape), [1] * len(base.shape)
    for d, own in zip(spanned, dims.update_window_dims, strict=True):
        place[d], window[d] = at[own], values.shape[own]
    for d, e in zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True):
        place[d] = entry[e]
    guard = ALWAYS
    for i, d in enumerate(dims.scatter_dims_to_operand_dims):
        start, last = read(indices, (*entry, Index.of(i))), base.shape[d] - window[d]
        place[d] += clamped(start, 0, last)
        # XLA drops a window that is out of range, even where the program promised none.
        if op.params["mode"] != lax.GatherScatterMode.CLIP:
            guard &= within(clamped(start, -1, last + 1), 0, last + 1)
    return tuple(place), guard
