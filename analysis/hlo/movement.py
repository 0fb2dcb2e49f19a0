"""Rules for the opcodes that make, move or regroup elements without computing on them."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from analysis.hlo.elementwise import unify_floats
from analysis.hlo.module import Instruction, Value, describe, read_literal
from analysis.hlo.opaque import opaque


def _bitcast(instruction: Instruction, x: Value) -> Value:
    """The same bytes under another type: into memory order, regrouped, and out of memory order."""
    source, target = instruction.operands[0].array, instruction.array
    if source.is_tiled or target.is_tiled:
        return opaque(instruction, [x])
    old_width, new_width = (jax.dtypes.itemsize_bits(t.dtype) for t in (source, target))
    if math.prod(source.shape) * old_width != math.prod(target.shape) * new_width:
        raise ValueError(f"{describe(source)} and {describe(target)} differ in size")
    x = lax.transpose(x, source.major_to_minor)
    if source.dtype != target.dtype:
        if any(t.dtype.kind in "bc" for t in (source, target)):  # lax cannot reinterpret these.
            return opaque(instruction, [x])
        if new_width > old_width:
            x = lax.reshape(x, (math.prod(target.shape), new_width // old_width))
        x = lax.bitcast_convert_type(x, target.dtype)
    x = lax.reshape(x, [target.shape[axis] for axis in target.major_to_minor])
    return lax.transpose(x, _argsort(target.major_to_minor))


def _argsort(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _broadcast(instruction: Instruction, x: Value) -> Value:
    axes = instruction.attributes.dimensions
    if list(axes) != sorted(axes):
        x = lax.transpose(x, _argsort(axes))
    return lax.broadcast_in_dim(x, instruction.array.shape, sorted(axes))


def _slice(instruction: Instruction, x: Value) -> Value:
    axes = instruction.attributes.slice_dimensions
    steps = [axis.stride for axis in axes]
    return lax.slice(
        x,
        [axis.start for axis in axes],
        [axis.limit for axis in axes],
        None if set(steps) <= {1} else steps,
    )


def _start_indices(starts: Sequence[Value]) -> Sequence[Value]:
    """Older modules pass one vector in place of a scalar for each axis."""
    return lax.unstack(starts[0]) if len(starts) == 1 and starts[0].ndim == 1 else starts


def _dynamic_slice(instruction: Instruction, x: Value, *starts: Value) -> Value:
    sizes = instruction.attributes.dynamic_slice_sizes
    # XLA clamps a negative start to 0, where lax would count it from the end.
    return lax.dynamic_slice(x, _start_indices(starts), sizes, allow_negative_indices=False)


def _dynamic_update_slice(
    instruction: Instruction, x: Value, update: Value, *starts: Value
) -> Value:
    x, update = unify_floats(instruction, (x, update))
    return lax.dynamic_update_slice(x, update, _start_indices(starts), allow_negative_indices=False)


def _pad(instruction: Instruction, *operands: Value) -> Value:
    x, fill = unify_floats(instruction, operands)
    axes = instruction.attributes.padding_config.dimensions
    return lax.pad(
        x, fill, [(a.edge_padding_low, a.edge_padding_high, a.interior_padding) for a in axes]
    )


def _concatenate(instruction: Instruction, *operands: Value) -> Value:
    (axis,) = instruction.attributes.dimensions
    return lax.concatenate(unify_floats(instruction, operands), axis)


def _iota(instruction: Instruction) -> Value:
    (axis,) = instruction.attributes.dimensions
    return lax.broadcasted_iota(instruction.array.dtype, instruction.array.shape, axis)


def index_vector_last(
    indices: Value, vector_axis: int, batch_axes: Sequence[int]
) -> tuple[Value, tuple[int, ...]]:
    """Puts the index vector last, where lax wants it, and renumbers the batching axes."""
    if vector_axis == indices.ndim:  # The vector is implicit, and has one element.
        return lax.reshape(indices, (*indices.shape, 1)), tuple(batch_axes)
    others = [axis for axis in range(indices.ndim) if axis != vector_axis]
    return lax.transpose(indices, [*others, vector_axis]), tuple(map(others.index, batch_axes))


def _gather(instruction: Instruction, x: Value, indices: Value) -> Value:
    attributes = instruction.attributes
    numbers = attributes.gather_dimension_numbers
    indices, batch_axes = index_vector_last(
        indices, numbers.index_vector_dim, numbers.start_indices_batching_dims
    )
    return lax.gather(
        x,
        indices,
        lax.GatherDimensionNumbers(
            numbers.offset_dims,
            numbers.collapsed_slice_dims,
            numbers.start_index_map,
            numbers.operand_batching_dims,
            batch_axes,
        ),
        attributes.gather_slice_sizes,
        indices_are_sorted=bool(attributes.indices_are_sorted),
        mode=lax.GatherScatterMode.CLIP,
    )


def _get_tuple_element(instruction: Instruction, elements: Value) -> Value:
    index = instruction.attributes.tuple_index
    if not isinstance(elements, tuple) or not 0 <= index < len(elements):
        raise ValueError(f"{describe(elements)} has no element {index}")
    return elements[index]


RULES: dict[str, Callable[..., Value]] = {
    "add-dependency": lambda _, x, token: x,
    "after-all": lambda _, *tokens: (),
    "bitcast": _bitcast,
    "broadcast": _broadcast,
    "concatenate": _concatenate,
    "constant": lambda instruction: read_literal(instruction.attributes.literal),
    "copy": lambda _, x: x,  # It changes only the layout, and values here are logical.
    "copy-done": lambda _, started: started[0],
    "copy-start": lambda _, x: (x, x, np.zeros((), np.uint32)),
    "domain": lambda _, x: x,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "get-tuple-element": _get_tuple_element,
    "iota": _iota,
    "opt-barrier": lambda _, x: lax.optimization_barrier(x),
    "pad": _pad,
    "reshape": lambda instruction, x: lax.reshape(x, instruction.array.shape),
    "reverse": lambda instruction, x: lax.rev(x, instruction.attributes.dimensions),
    "slice": _slice,
    "transpose": lambda instruction, x: lax.transpose(x, instruction.attributes.dimensions),
    "tuple": lambda _, *elements: elements,
}
