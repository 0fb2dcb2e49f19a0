"""Making a `Ragged` from arrays, and going back."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from analysis.program.tracing import PyTree
from fusion.arguments import canonical_axis, is_traced, static_integers
from fusion.ragged.array import Ragged
from fusion.ragged.components import Components

type Extents = ArrayLike | Sequence[Extents]


def partition(x: ArrayLike | Ragged, extents: Extents, axis: int = 0) -> Ragged:
    """Divides `axis` into components of `extents` rows each, with no copy and no padding.

    The last axis of `extents` counts components, and leading axes count outer components. `x` may
    be a `Ragged` whose components those leading axes match; each of them is then divided again.

    Concrete extents must not be negative or sum past the axis. Among traced extents, a negative
    one counts as zero, the running sum is cut at the end of the axis, and `checkify` reports both.
    """
    data = x.data if isinstance(x, Ragged) else jnp.asarray(x)
    axis = canonical_axis("partition", axis, data.shape)
    outer = x.layout if isinstance(x, Ragged) else None
    given = _read_extents(extents)
    if isinstance(x, Ragged):
        _require_divisible(x, given, axis)
    if isinstance(given, np.ndarray):
        _require_fit(given, data.shape[axis], outer)
        given = given.astype(np.int32)
    if outer is None:
        return Ragged(data, Components.consecutive(given, data.shape[axis]), axis)
    return Ragged(data, outer.divide(given), axis)


def combine(r: Ragged) -> PyTree:
    """The inverse of `partition`: an array, or a `Ragged` if that is what was partitioned."""
    if not isinstance(r, Ragged):
        raise TypeError(f"combine needs a Ragged, but got {r!r}.")
    return r.data if r.layout.outer is None else replace(r, layout=r.layout.outer)


def as_nested(arrays: Sequence[ArrayLike], axis: int = 0) -> Ragged:
    """A `Ragged` whose components are `arrays`, which may differ in size along `axis` only."""
    pieces = [jnp.asarray(array) for array in arrays]
    if not pieces:
        raise ValueError(f"as_nested needs at least one array, but got {arrays!r}.")
    shapes = [piece.shape for piece in pieces]
    axis = canonical_axis("as_nested", axis, shapes[0])
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(
            f"as_nested needs shapes that differ on axis {axis} only, but got {shapes}."
        )
    return partition(jnp.concatenate(pieces, axis), [shape[axis] for shape in shapes], axis)


def _read_extents(extents: Extents) -> np.ndarray | jax.Array:
    """A traced array, or a NumPy array of Python integers."""
    array: np.ndarray | jax.Array
    if is_traced(extents):
        array = jnp.asarray(extents)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"partition needs extents of an integer type, but got {_quote(array)}.")
    else:
        array = static_integers("partition", "extents", extents)
    if array.ndim == 0:
        raise ValueError(
            f"partition needs an extent for each component, but got the scalar {_quote(array)}. "
            "For equal pieces, use split."
        )
    return array


def _require_divisible(r: Ragged, extents: np.ndarray | jax.Array, axis: int) -> None:
    if axis != r.axis:
        raise ValueError(
            f"partition cannot divide axis {axis} of {r}: axis {r.axis} is already ragged, and an "
            "array can have only one ragged axis."
        )
    shape = r.component_shape
    if extents.ndim <= len(shape) or extents.shape[: len(shape)] != shape:
        raise ValueError(
            f"Axis {axis} of {r} is already ragged. To divide each of its components again, give "
            f"extents of shape ({', '.join(map(str, shape))}, count), not {_quote(extents)} of "
            f"shape {extents.shape}."
        )


def _require_fit(extents: np.ndarray, rows: int, outer: Components | None) -> None:
    values = extents.tolist()
    if any(extent < 0 for extent in extents.flat):
        raise ValueError(f"partition needs extents that are not negative, but got {values}.")
    total = sum(extents.flat)
    if total > rows:
        raise ValueError(f"The extents {values} sum to {total}, past the {rows} rows of the axis.")
    if outer is not None and extents.size and not is_traced(outer):
        sums, room = extents.reshape(outer.count, -1).sum(axis=1).tolist(), outer.spans()[1]
        if any(needed > present for needed, present in zip(sums, room, strict=True)):
            raise ValueError(
                f"The extents {values} sum to {sums}, past the {room} rows of the outer components."
            )


def _quote(extents: np.ndarray | jax.Array) -> object:
    return extents.tolist() if isinstance(extents, np.ndarray) else jax.typeof(extents)
