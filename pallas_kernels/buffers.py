"""Keeps XLA from handing a kernel a misaligned view of a larger buffer.

XLA passes a contiguous slice to a custom call as a pointer into its operand, and may have it write
straight into the array that its result updates. Such a pointer is aligned to one element only,
where kernels load 16 bytes at a time and Mosaic's launcher asks for 256. XLA makes no view across
an optimisation barrier. A barrier runs no code, but it changes the order that XLA schedules, so it
stands only where a view is possible.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import lax

_ALIGNMENT = 256


def unviewed(array: jax.Array) -> jax.Array:
    """An input in a buffer that starts with it. A slice that a kernel absorbed is no view."""
    return lax.optimization_barrier(array)


def aligned_outputs(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Lets XLA place a result inside a larger array only where every row would be aligned."""

    def has_aligned_rows(array: jax.Array) -> bool:
        return array.ndim > 1 and array.nbytes // len(array) % _ALIGNMENT == 0

    return [x if has_aligned_rows(x) else lax.optimization_barrier(x) for x in arrays]
