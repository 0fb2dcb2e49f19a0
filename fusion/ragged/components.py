"""Which rows of a ragged axis belong to which component, and moving values between the two.

Components are numbered flat, in row-major order, whatever their `shape`. Every array here has
its rows, or its flat components, on axis 0. Concrete extents are NumPy arrays, already checked,
and give NumPy offsets, which stay concrete under `jit`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.program.extents import MAX_ROWS, offsets_from_extents
from fusion.arguments import is_traced
from fusion.primitives.grouped import Mode, grouped_dot

# Up to this many components, a row finds its own by comparing itself with every offset.
_COMPARE_ALL_LIMIT = 256

type Indices = jax.Array | np.ndarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Components:
    """Component `i` starts at `offsets[i]`, and stops at `stops[i]` or else at `offsets[i + 1]`.

    Only the components of a second partition have `stops`, because they need not fill the `outer`
    components that they divide.
    """

    offsets: Indices
    stops: Indices | None
    outer: Components | None
    shape: tuple[int, ...] = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})

    @staticmethod
    def consecutive(extents: Indices, rows: int) -> Components:
        """Components laid end to end from the first row."""
        return Components(_offsets(extents.ravel(), rows), None, None, extents.shape, rows)

    def divide(self, extents: Indices) -> Components:
        """Components laid end to end from the first row of each of these."""
        if extents.size == 0:
            return Components(self.offsets[:1], None, self, extents.shape, self.rows)
        within = _offsets(extents.reshape(self.count, -1), self.rows, self.extents)
        edges = self.starts[:, None] + within
        append = np.append if isinstance(edges, np.ndarray) else jnp.append
        offsets = append(edges[:, :-1], edges[-1, -1])
        return Components(offsets, edges[:, 1:].ravel(), self, extents.shape, self.rows)

    def narrow(self, first: jax.Array, count: int) -> Components:
        """Components `first` to `first + count`. Those that do not exist are empty."""
        index = first + jnp.arange(count + 1, dtype=jnp.int32)
        offsets = jnp.take(self.offsets, jnp.maximum(index, 0), mode="clip")
        stops = None
        if self.stops is not None and count:
            stops = jnp.take(self.stops, jnp.maximum(index[:-1], 0), mode="clip")
            stops = jnp.clip(stops, offsets[:-1], offsets[1:])
        return Components(offsets, stops, None, (count,), self.rows)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def starts(self) -> Indices:
        return self.offsets[:-1]

    @property
    def extents(self) -> Indices:
        return (self.offsets[1:] if self.stops is None else self.stops) - self.starts

    def spans(self) -> tuple[list[int], list[int]]:
        """The starts and the extents of components that are not traced."""
        on_host = jax.device_get(self)
        return on_host.starts.tolist(), on_host.extents.tolist()

    def ids(self) -> jax.Array:
        """For each row, its component; for a row of no component, a neighbouring one."""
        method = "compare_all" if self.count <= _COMPARE_ALL_LIMIT else "scan_unrolled"
        row = jnp.arange(self.rows, dtype=jnp.int32)
        return jnp.searchsorted(self.offsets[1:-1], row, side="right", method=method)

    def owned(self) -> jax.Array:
        """For each row, whether it belongs to a component."""
        row = jnp.arange(self.rows, dtype=jnp.int32)
        stop = self.offsets[-1] if self.stops is None else jnp.asarray(self.stops)[self.ids()]
        return (self.offsets[0] <= row) & (row < stop)

    def clear_unowned(self, x: jax.Array, axis: int = 0) -> jax.Array:
        """`x` with zeros in the rows of no component."""
        return lax.select(
            lax.broadcast_in_dim(self.owned(), x.shape, (axis,)), x, jnp.zeros_like(x)
        )

    def clear_gaps(self, x: jax.Array) -> jax.Array:
        """Clears what a grouped product would count: unowned rows between two offsets."""
        return x if self.stops is None else self.clear_unowned(x)

    def spread(self, values: jax.Array) -> jax.Array:
        """From `[count, ...]` to `[rows, ...]`, with zeros in the rows of no component."""
        if self.count == 0:
            return jnp.zeros_like(values, shape=(self.rows, *values.shape[1:]))
        return _spread(values, self)

    def sum(self, x: jax.Array) -> jax.Array:
        """From `[rows, ...]` to `[count, ...]`.

        A product with ones adds in a fixed order, which a GPU's scatter-add does not.
        """
        matrix = self.clear_gaps(x).reshape(self.rows, math.prod(x.shape[1:]))
        sums = self._with_ones(matrix, "contraction")
        return sums.reshape(self.count, *x.shape[1:])

    def _with_ones(self, x: jax.Array, mode: Mode) -> jax.Array:
        ones = jnp.ones((self.rows, 1), x.dtype)
        return grouped_dot(ones, x, self.offsets, mode=mode, precision=lax.Precision.HIGHEST)


def _offsets(extents: Indices, rows: int, room: Indices | None = None) -> Indices:
    if isinstance(extents, np.ndarray) and not is_traced(room) and rows <= MAX_ROWS:
        return np.insert(extents, 0, 0, axis=-1).cumsum(axis=-1, dtype=np.int32)
    return offsets_from_extents(extents, rows, None if room is None else jnp.asarray(room))


@jax.custom_jvp
def _spread(values: jax.Array, components: Components) -> jax.Array:
    return components.clear_unowned(jnp.take(values, components.ids(), axis=0, mode="clip"))


@_spread.defjvp
def _spread_jvp(
    primals: tuple[jax.Array, Components], tangents: tuple[jax.Array, Components]
) -> tuple[jax.Array, jax.Array]:
    # The gather's own transpose is a scatter-add. That of this tangent is `Components.sum`.
    (values, components), (tangent, _) = primals, tangents
    result = _spread(values, components)
    if tangent.dtype == jax.dtypes.float0:
        return result, cast(jax.Array, np.zeros(result.shape, jax.dtypes.float0))
    weights = tangent.reshape(components.count, 1, math.prod(values.shape[1:]))
    rows = components.clear_gaps(components._with_ones(weights, "rows"))
    return result, rows.reshape(result.shape)
