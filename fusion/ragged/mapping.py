"""Applies a function to rows, so that the rows of no component add nothing to any gradient.

Those rows hold zeros and have a zero cotangent. That is not enough for a value that all rows share:
the gradient of `gain` in `gain / x` gets `0 / 0` from each of them. So while a shared value is
differentiated they hold a copy of an owned row instead, where the function is known to be defined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from analysis.program.tracing import PyTree

type Arrays = list[jax.Array]
type Tangents = list[jax.Array | SymbolicZero]


def _where(mask: jax.Array, axis: int, x: jax.Array, other: jax.typing.ArrayLike) -> jax.Array:
    return jnp.where(lax.broadcast_in_dim(mask, x.shape, (axis,)), x, other)


def _filled(x: jax.Array, owned: jax.Array, axis: int) -> jax.Array:
    """`x` with its first owned row, or else with ones, in the rows that are not owned."""
    row = lax.dynamic_index_in_dim(lax.stop_gradient(x), jnp.argmax(owned), axis)
    return _where(owned, axis, x, jnp.where(owned.any(), row, jnp.ones_like(row)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(axis: int, owned: jax.Array, rows: Arrays, shared: Arrays) -> tuple[Arrays, Arrays]:
    return rows, shared


def _guarded_jvp(
    axis: int,
    primals: tuple[jax.Array, Arrays, Arrays],
    tangents: tuple[SymbolicZero, Tangents, Tangents],
) -> tuple[tuple[Arrays, Arrays], tuple[Tangents, Tangents]]:
    (owned, rows, shared), (_, row_tangents, shared_tangents) = primals, tangents
    if all(isinstance(tangent, SymbolicZero) for tangent in shared_tangents):
        return _guarded(axis, *primals), (row_tangents, shared_tangents)

    def if_any_row(tangent: jax.Array | SymbolicZero) -> jax.Array | SymbolicZero:
        if isinstance(tangent, SymbolicZero):
            return tangent
        # In a `shard_map`, a value that is the same on all devices has to stay so.
        is_alike = jax.typeof(owned).mat.varying <= jax.typeof(tangent).mat.varying
        return jnp.where(owned.any(), tangent, 0) if is_alike else tangent

    filled = [_filled(x, owned, axis) for x in rows]
    return (filled, shared), (row_tangents, list(map(if_any_row, shared_tangents)))


_guarded.defjvp(_guarded_jvp, symbolic_zeros=True)  # type: ignore[arg-type]


def _may_be_differentiated(value: object) -> bool:
    is_traced_array = isinstance(value, jax.core.Tracer) and isinstance(value, jax.Array)
    return is_traced_array and jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def map_rows(
    fn: Callable[..., PyTree], rows: Sequence[jax.Array], owned: jax.Array, axis: int
) -> PyTree:
    """`fn(*rows)`, for arrays with zeros in the rows along `axis` that are not `owned`."""
    if not len(owned):
        return fn(*rows)
    try:
        jaxpr, types = jax.make_jaxpr(fn, return_shape=True)(*rows)
    except Exception:
        # It needs values, or it keeps state as a Flax module does, so what it shares is unknown.
        # An error of its own is raised again below.
        jaxpr = None
    if jaxpr is None:
        return fn(*(_filled(x, owned, axis) for x in rows))
    consts = list(jaxpr.consts)
    if places := [i for i, const in enumerate(consts) if _may_be_differentiated(const)]:
        rows, shared = _guarded(axis, owned, list(rows), [consts[i] for i in places])
        for place, value in zip(places, shared, strict=True):
            consts[place] = value
    results = jaxpr_as_fun(jaxpr.with_consts([]))(*consts, *rows)
    return jax.tree.unflatten(jax.tree.structure(types), results)
