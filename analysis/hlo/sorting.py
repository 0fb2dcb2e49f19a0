"""Rules for `sort` and `topk`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.hlo.elementwise import is_float, total_order_key
from analysis.hlo.module import Instruction, Value


def _sort(instruction: Instruction, is_less: Callable[..., Value], *operands: Value) -> Value:
    """A stable bitonic sort, because HLO takes any comparator and `lax.sort` takes none."""
    (axis,) = instruction.attributes.dimensions
    length = operands[0].shape[axis]
    # At each step element i meets element i ^ mask. The first step of a merge mirrors its block,
    # so that every exchange is ascending and a partner past the end can simply be skipped.
    masks = [
        2 * 2**bit - 1 if bit == stage else 2**bit
        for stage in range(max(length - 1, 0).bit_length())
        for bit in range(stage, -1, -1)
    ]
    position = lax.broadcasted_iota(np.int32, operands[0].shape, axis)

    def before(these: Value, those: Value) -> Value:
        interleaved = [x for pair in zip(these, those, strict=True) for x in pair]
        return jnp.vectorize(is_less)(*interleaved)

    def exchange(arrays: list[Value], mask: Value) -> tuple[list[Value], None]:
        partner = position ^ mask
        others = [jnp.take_along_axis(x, partner, axis, mode="clip") for x in arrays]
        (*mine, my_origin), (*theirs, their_origin) = arrays, others
        i_lead, they_lead = before(mine, theirs), before(theirs, mine)
        i_lead = jnp.where(i_lead == they_lead, my_origin < their_origin, i_lead)
        keep = (i_lead == (position < partner)) | (partner >= length)
        return [lax.select(keep, x, other) for x, other in zip(arrays, others, strict=True)], None

    arrays = [*operands, position]  # Where each element began breaks ties.
    if masks:
        arrays, _ = lax.scan(exchange, arrays, np.array(masks, np.int32))
    return jax.tree.unflatten(jax.tree.structure(instruction.type), arrays[:-1])


def _top_k(instruction: Instruction, x: Value) -> Value:
    if instruction.attributes.largest:
        return tuple(lax.top_k(x, instruction.attributes.k))
    _, indices = lax.top_k(
        ~(total_order_key(x) if is_float(x.dtype) else x), instruction.attributes.k
    )
    return jnp.take_along_axis(x, indices, axis=-1), indices


def top_k_call(instruction: Instruction, x: Value) -> Value:
    """The `TopK` custom call, which gives k only in its result type."""
    values, _ = jax.tree.leaves(instruction.type)
    return tuple(lax.top_k(x, values.shape[-1]))


RULES: dict[str, Callable[..., Value]] = {"sort": _sort, "topk": _top_k}
