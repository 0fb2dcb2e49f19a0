"""From the extents of a ragged axis to offsets that are always safe to index with.

The conversion is a primitive so that it can be checked under `checkify` and cost nothing
otherwise. A `debug_check` written in line has an effect, which takes every call of the enclosing
`jit` off its fast dispatch path.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import ArrayLike

from analysis.compat import register_checked_form, vary_alike

MAX_ROWS = 2**31 - 1
"""Offsets are int32."""

# Up to this many extents, each offset sums its own predecessors. That is quadratic work but one
# GPU kernel, where a scan is several, and at this size a launch costs more than the arithmetic.
_QUADRATIC_LIMIT = 1024


def offsets_from_extents(extents: ArrayLike, rows: int, room: jax.Array | None = None) -> jax.Array:
    """Returns int32 `[..., g + 1]` offsets for `[..., g]` extents of any integer type.

    Component `i` owns rows `offsets[i]:offsets[i + 1]`. The offsets start at zero, never decrease
    and never pass `rows`: a negative extent counts as zero, and the running sum is cut at `rows`.
    `checkify` reports either repair. `room`, an int32 `[...]` array with values from zero to
    `rows`, gives each list of extents a limit of its own.
    """
    if rows > MAX_ROWS:
        raise ValueError(f"A ragged axis may have at most {MAX_ROWS} rows, but has {rows}.")
    operands = [jnp.asarray(extents)] if room is None else vary_alike(jnp.asarray(extents), room)
    return extent_offsets_p.bind(*operands, rows=rows)


def clipped_extents(extents: jax.Array, rows: int) -> jax.Array:
    """Extents of any integer type as int32 values from zero to `rows`."""
    return jnp.clip(_widen(extents), 0, rows).astype(jnp.int32)


def _offsets(extents: jax.Array, room: jax.Array | None = None, *, rows: int) -> jax.Array:
    def saturating_add(a: jax.Array, b: jax.Array) -> jax.Array:
        return a + lax.min(b, np.int32(rows) - a)

    terms = clipped_extents(extents, rows)
    count, last = terms.shape[-1], terms.ndim - 1
    if count > _QUADRATIC_LIMIT:
        terms = jnp.pad(terms, [(0, 0)] * last + [(1, 0)])
        sums = lax.associative_scan(saturating_add, terms, axis=last)
    else:
        precedes = jnp.tri(count + 1, count, k=-1, dtype=bool)
        table = jnp.where(precedes, terms[..., None, :], 0)
        sums = lax.reduce(table, np.int32(0), saturating_add, (last + 1,))
    return sums if room is None else jnp.minimum(sums, room[..., None])


def _widen(extents: jax.Array) -> jax.Array:
    """The same values in a type that can also hold any number of rows."""
    return extents.astype(jnp.int32) if extents.dtype.itemsize < 4 else extents


def _checked_offsets(extents: jax.Array, room: jax.Array | None = None, *, rows: int) -> jax.Array:
    offsets = _offsets(extents, room, rows=rows)
    wide = _widen(extents)
    checkify.debug_check(
        jnp.all(jnp.diff(offsets).astype(wide.dtype) == wide),
        "Extents must not be negative or sum past the {} rows that they partition, but are {}.",
        jnp.int32(rows) if room is None else room,
        extents,
    )
    return offsets


def _abstract_eval(extents: ShapedArray, *room: ShapedArray, rows: int) -> ShapedArray:
    *leading, count = extents.shape
    sharding = extents.sharding.update(spec=jax.P(*extents.sharding.spec[:-1], None))
    return extents.update((*leading, count + 1), np.dtype(np.int32), False, sharding=sharding)


def _batch(
    args: Sequence[jax.Array], dims: Sequence[int | None], *, rows: int
) -> tuple[jax.Array, int]:
    size = next(arg.shape[dim] for arg, dim in zip(args, dims, strict=True) if dim is not None)
    stacked = (batching.bdim_at_front(arg, dim, size) for arg, dim in zip(args, dims, strict=True))
    return extent_offsets_p.bind(*stacked, rows=rows), 0


def _jvp(primals: Sequence[jax.Array], tangents: object, *, rows: int) -> tuple[jax.Array, ad.Zero]:
    offsets = extent_offsets_p.bind(*primals, rows=rows)
    return offsets, ad.Zero(jax.typeof(offsets).to_tangent_aval())


extent_offsets_p = Primitive("extent_offsets")
extent_offsets_p.def_impl(partial(xla.apply_primitive, extent_offsets_p))
extent_offsets_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[extent_offsets_p] = _jvp
batching.primitive_batchers[extent_offsets_p] = _batch
mlir.register_lowering(extent_offsets_p, mlir.lower_fun(_offsets, multiple_results=False))
register_checked_form(extent_offsets_p, _checked_offsets)
