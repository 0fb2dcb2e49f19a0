"""A gather that takes whole slices, as `x[i]` and `take_along_axis` do."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from analysis.program.graph import Op
from analysis.rules import movement


@dataclasses.dataclass(frozen=True)
class Picks:
    """Takes one place along each `picked` axis of the operand for each point, and all of the rest.

    Attributes:
        points: a label for each axis along which the points lie.
        layout: a label for each axis of the result: one of `points`, or the operand's axis.
    """

    op: Op
    picked: tuple[int, ...]
    points: tuple[Hashable, ...]
    layout: tuple[Hashable, ...]

    @staticmethod
    def of(op: Op | None) -> Picks | None:
        if op is None or op.name != "gather":
            return None
        dims, shape = op.params["dimension_numbers"], op.inputs[0].shape
        picked = tuple(d for d, size in enumerate(op.params["slice_sizes"]) if size != shape[d])
        indexed = (*dims.start_index_map, *dims.operand_batching_dims)
        if any(op.params["slice_sizes"][d] != 1 or d not in indexed for d in picked):
            return None
        dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        windows = iter(d for d in range(len(shape)) if d not in dropped)
        points = tuple(("point", d) for d in range(len(op.inputs[1].shape) - 1))
        remaining = iter(points)
        layout = (
            next(windows if d in dims.offset_dims else remaining)
            for d in range(len(op.output.shape))
        )
        return Picks(op, picked, points, tuple(layout))

    @property
    def count(self) -> int:
        indices = self.op.inputs[1]
        return indices.size // indices.shape[-1]

    @property
    def fill(self) -> float | None:
        """What a point out of range gives, or None if it is clamped."""
        fills = self.op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        return movement.fill_value(self.op).value if fills else None

    def places(self, indices: jax.Array) -> tuple[dict[int, jax.Array], jax.Array]:
        """Each point's clamped place along each picked axis, and whether it was in range."""
        dims, shape = self.op.params["dimension_numbers"], self.op.inputs[0].shape
        places, valid = {}, jnp.ones(indices.shape[:-1], bool)
        for axis, along in zip(
            dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True
        ):
            places[axis] = lax.broadcasted_iota(jnp.int32, valid.shape, along)
        wide = indices.astype(jnp.int32) if indices.itemsize < 4 else indices
        for i, axis in enumerate(dims.start_index_map):
            clamped = jnp.clip(wide[..., i], 0, shape[axis] - self.op.params["slice_sizes"][axis])
            places[axis], valid = clamped.astype(jnp.int32), valid & (clamped == wide[..., i])
        return {axis: places[axis] for axis in self.picked}, valid


def take(x: jax.Array, *places: jax.Array | slice) -> jax.Array:
    """`x[places]`, for places that are in range."""
    return x.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
