"""Gathers and scatters on shards.

Besides their batch and window axes, an axis that they index may be sharded, as a vocabulary is.
Then each index belongs to one device, and counts from where that device's part starts. And the
entries of a scatter-add may be sharded, so that each device has a partial sum.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.program.graph import Op
from fusion.meshes import specs
from fusion.meshes.crossing import Partial
from fusion.meshes.rules import (
    Apply,
    Held,
    Local,
    Names,
    Rule,
    Start,
    binding,
    by_names,
    in_place,
    spec_of,
)
from fusion.meshes.specs import Digits, Spec

_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP


def _indexed(op: Op) -> Sequence[int]:
    """The axis of the array that each component of an index is for."""
    numbers = op.params["dimension_numbers"]
    return numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims


def _names(
    op: Op,
    window: Sequence[int],
    windowed: tuple[int, ...],
    dropped: Sequence[int],
    batches: tuple[Sequence[int], Sequence[int]],
) -> tuple[Names, Names, Names]:
    """The axes of the array, of the indices and of the windows.

    Args:
        window: the axes of the windows' array, whose shape is `windowed`, that lie within a window.
        dropped: the array's axes that a window lacks.
        batches: the batch axes of the array, and those of the indices.
    """
    shape = op.inputs[0].aval.shape
    indices: list[Hashable] = [("index", axis) for axis in range(len(op.inputs[1].shape) - 1)]
    array: list[Hashable | None] = [None] * len(shape)
    for axis, other in zip(*batches, strict=True):
        array[axis] = indices[other]
    kept = (axis for axis in range(len(shape)) if axis not in (*dropped, *batches[0]))
    within = dict(zip(window, kept, strict=True))
    for place, axis in within.items():
        # Even if it is indexed, such a window can only start at zero, on a shard as on the whole.
        if windowed[place] == shape[axis]:
            array[axis] = axis
    batch = iter(indices)
    windows = [array[within[i]] if i in within else next(batch) for i in range(len(windowed))]
    return array, [*indices, None], windows


def _owned(op: Op, spec: Spec, dropped: Sequence[int]) -> Spec:
    """The part of the array's `spec` on the axis that an index of one component is for."""
    is_plain = op.inputs[1].dtype == np.int32 and len(_indexed(op)) == 1
    own = set(_indexed(op)) & set(dropped) if is_plain else ()
    return tuple(digits if axis in own else () for axis, digits in enumerate(spec))


def _joined(a: Spec, b: Spec) -> Spec:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _gather(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    numbers, shape = op.params["dimension_numbers"], op.inputs[0].aval.shape
    batches = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    dropped = numbers.collapsed_slice_dims
    array, indices, result = _names(op, numbers.offset_dims, op.output.aval.shape, dropped, batches)
    if (local := by_names(op, wanted, [array, indices], result)) is None:
        return None
    sizes = tuple(map(min, op.params["slice_sizes"], specs.shard_shape(shape, local.operands[0])))
    owned = _owned(op, held[0] or specs.replicated(len(shape)), dropped)
    over = sum(owned, ())
    if not over or set(over) & set(sum(wanted[0], ())):
        return in_place(dataclasses.replace(local, apply=binding(op, slice_sizes=sizes)), held)
    (axis,) = _indexed(op)
    gather = binding(op, slice_sizes=sizes, mode=_DROP if op.params["mode"] == _DROP else _CLIP)

    def apply(start: Start, x: jax.Array, index: jax.Array) -> list[jax.Array]:
        # An index that is out of bounds is so for the nearest device too, which clips or fills.
        first = start(shape[axis], over)
        nearest = jnp.clip(index[..., 0], 0, shape[axis] - 1) - first
        (found,) = gather(start, x, index - first)
        batch = [i for i in range(found.ndim) if i not in numbers.offset_dims]
        is_own = lax.broadcast_in_dim(
            (nearest >= 0) & (nearest < x.shape[axis]), found.shape, batch
        )
        return [lax.select(is_own, found, jnp.zeros_like(found))]

    operands = _joined(local.operands[0], owned), local.operands[1]
    return in_place(Local(operands, wanted, apply, Partial("sum", over)), held)


def _scatter(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    numbers = op.params["dimension_numbers"]
    batches = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    dropped = numbers.inserted_window_dims
    names = _names(op, numbers.update_window_dims, op.inputs[2].aval.shape, dropped, batches)
    owned = _owned(op, wanted[0], dropped)
    rest = tuple(() if own else digits for own, digits in zip(owned, wanted[0], strict=True))
    if (local := by_names(op, [rest], names, names[0])) is None:
        return None
    apply = _into_own_part(op, sum(owned, ())) if any(owned) else local.apply
    local = Local([wanted[0], *local.operands[1:]], wanted, apply)
    return in_place(local, held) or in_place(_partial_sums(op, held, names, local), held)


def _into_own_part(op: Op, digits: Digits) -> Apply:
    """A scatter that drops the entries for other devices' parts of the indexed axis."""
    (axis,) = _indexed(op)
    length = op.inputs[0].aval.shape[axis]

    def apply(start: Start, x: jax.Array, index: jax.Array, new: jax.Array) -> Sequence[jax.Array]:
        index = jnp.clip(index, 0, length - 1) if op.params["mode"] == _CLIP else index
        return binding(op, mode=_DROP)(start, x, index - start(length, digits), new)

    return apply


def _partial_sums(op: Op, held: Held, names: Sequence[Names], local: Local) -> Local | None:
    """`local`, but each device adds only the entries whose indices it holds, as under XLA."""
    if op.name != "scatter-add" or held[1] is None or op.output.dtype == np.bool_:
        return None
    entries = {
        name: digits
        for name, digits in zip(names[1], held[1], strict=True)
        if name is not None and name not in names[0]
    }
    over = sum(entries.values(), ())
    if not over or set(over) & set(sum(local.results[0], ())):
        return None

    def apply(start: Start, x: jax.Array, index: jax.Array, new: jax.Array) -> Sequence[jax.Array]:
        is_first = start(specs.parts(over), over) == 0  # The array itself counts once.
        return local.apply(start, lax.select(is_first, x, jnp.zeros_like(x)), index, new)

    operands = [
        _joined(spec, spec_of(axes, entries))
        for spec, axes in zip(local.operands, names, strict=True)
    ]
    return Local(operands, local.results, apply, Partial("sum", over))


RULES: dict[str, Rule] = {
    "gather": _gather,
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min"), _scatter),
}
