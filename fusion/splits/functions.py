"""Static pieces of an array, with the calling conventions of NumPy and PyTorch."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusion.arguments import canonical_axis, is_traced, static_integers
from fusion.primitives.splits import Ranges, split_copy_p, split_view_p
from fusion.ragged.array import Ragged

type Integers = ArrayLike | Sequence[ArrayLike]


def split(x: ArrayLike, n_or_indices: Integers, axis: int = 0) -> list[jax.Array]:
    """Cuts `axis` into `n` equal pieces, or at each of a sequence of indices.

    Indices `[i, j]` give the slices `:i`, `i:j` and `j:`, read as Python reads them. So they may
    be negative or out of range, and indices out of order give pieces that overlap.
    """
    return _cut("split", x, n_or_indices, axis)


def tensor_split(x: ArrayLike, n_or_indices: Integers, axis: int = 0) -> list[jax.Array]:
    """Like `split`, but `n` need not divide the axis: the first pieces are then longer by one."""
    return _cut("tensor_split", x, n_or_indices, axis, equal=False)


def hsplit(x: ArrayLike, n_or_indices: Integers) -> list[jax.Array]:
    """`split` on axis 1, or on axis 0 of a vector."""
    x = _with_rank("hsplit", x, 1)
    return _cut("hsplit", x, n_or_indices, min(1, x.ndim - 1))


def vsplit(x: ArrayLike, n_or_indices: Integers) -> list[jax.Array]:
    """`split` on axis 0 of an array of rank 2 or more."""
    return _cut("vsplit", _with_rank("vsplit", x, 2), n_or_indices, 0)


def dsplit(x: ArrayLike, n_or_indices: Integers) -> list[jax.Array]:
    """`split` on axis 2 of an array of rank 3 or more."""
    return _cut("dsplit", _with_rank("dsplit", x, 3), n_or_indices, 2)


def split_with_sizes(x: ArrayLike, sizes: Integers, axis: int = 0) -> list[jax.Array]:
    """Cuts `axis` into consecutive pieces of the given sizes, which must sum to its length."""
    x, axis, ranges = _sized_ranges("split_with_sizes", x, sizes, axis)
    return list(split_view_p.bind(x, axis=axis, ranges=ranges))


def split_with_sizes_copy(x: ArrayLike, sizes: Integers, axis: int = 0) -> list[jax.Array]:
    """Like `split_with_sizes`, but every piece is a fresh, contiguous array.

    On a GPU, one kernel launch writes them all.
    """
    x, axis, ranges = _sized_ranges("split_with_sizes_copy", x, sizes, axis)
    return list(split_copy_p.bind(x, axis=axis, ranges=ranges))


def _cut(
    name: str, x: ArrayLike, n_or_indices: Integers, axis: int, *, equal: bool = True
) -> list[jax.Array]:
    x = _with_rank(name, x, 1)
    axis = canonical_axis(name, axis, x.shape)
    length = x.shape[axis]
    cuts = _static(name, "a count or indices", n_or_indices)
    if cuts.ndim == 1:
        edges = pairwise([0, *cuts.tolist(), length])
        slices = (range(length)[start:stop] for start, stop in edges)
        ranges = tuple((piece.start, piece.start + len(piece)) for piece in slices)
    else:
        count = cuts.item()
        if count <= 0:
            raise ValueError(f"{name} needs a positive number of pieces, but got {count}.")
        size, longer = divmod(length, count)
        if longer and equal:
            raise ValueError(
                f"{name} cannot cut axis {axis} of shape {x.shape} into {count} equal pieces: "
                f"{count} does not divide {length}. tensor_split allows uneven pieces."
            )
        ranges = _consecutive([size + 1] * longer + [size] * (count - longer))
    return list(split_view_p.bind(x, axis=axis, ranges=ranges))


def _sized_ranges(
    name: str, x: ArrayLike, sizes: Integers, axis: int
) -> tuple[jax.Array, int, Ranges]:
    x = _with_rank(name, x, 1)
    axis = canonical_axis(name, axis, x.shape)
    array = _static(name, "sizes", sizes)
    values = array.tolist()
    if array.ndim == 0:
        raise TypeError(f"{name} needs a sequence of sizes, but got the scalar {values}.")
    if any(size < 0 for size in values):
        raise ValueError(f"{name} needs sizes that are not negative, but got {values}.")
    if sum(values) != x.shape[axis]:
        raise ValueError(
            f"{name} needs sizes that sum to {x.shape[axis]}, the length of axis {axis} of shape "
            f"{x.shape}, but {values} sum to {sum(values)}."
        )
    return x, axis, _consecutive(values)


def _consecutive(sizes: Sequence[int]) -> Ranges:
    return tuple(pairwise(accumulate(sizes, initial=0)))


def _with_rank(name: str, x: ArrayLike, rank: int) -> jax.Array:
    if isinstance(x, Ragged):
        raise TypeError(
            f"{name} needs an array, but got {x}. To split the data of a Ragged r, write "
            f"r.map(lambda x: {name}(x, ...))."
        )
    x = jnp.asarray(x)
    if x.ndim < rank:
        raise ValueError(
            f"{name} needs an array of rank {rank} or more, but got rank {x.ndim}, shape {x.shape}."
        )
    return x


def _static(name: str, what: str, value: Integers) -> Any:
    if is_traced(value):
        raise TypeError(
            f"{name} needs {what} known while tracing, because they decide the shapes of the "
            f"pieces, but got the traced value {value}. For pieces whose extents are data, use "
            "fusion.partition(x, extents)."
        )
    array = static_integers(name, what, value)
    if array.ndim > 1:
        raise ValueError(f"{name} needs {what} with at most one axis, but got {array.tolist()}.")
    return array
