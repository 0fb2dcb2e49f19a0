"""What it takes to run two versions of a user's function side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from analysis.api import array_leaves, close_over_static
from fusion import oracle

# Several bf16 roundings that fall differently stay below this, and a misplaced tile does not.
_TOLERANCE = 0.02

type OnArrays = Callable[..., list[jax.Array]]


def on_arrays(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[OnArrays, list[jax.Array]]:
    """`fn` from its array arguments to its array results, and those arguments on the device."""
    if not callable(fn):
        raise TypeError(f"Expected a function and then its arguments, but got {fn!r}.")
    closed, leaves = close_over_static(fn, args)
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref | jax.core.Tracer):
            raise TypeError(
                f"The function is run many times, so it needs real arrays, not {leaf!r}."
            )

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(_numeric, array_leaves(closed(*arrays))))

    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", "function")
    return flat, list(map(jnp.asarray, leaves))


def _numeric(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def compare(results: list[jax.Array], expected: list[jax.Array]) -> tuple[float, bool]:
    """The largest relative difference of two lists of arrays, and whether rounding explains it.

    It is a quick check that runs on the device at any size. `oracle.check` is the strict one.
    """
    floats = (x.dtype for x in expected if jnp.issubdtype(x.dtype, jnp.floating))
    tolerance = max([_TOLERANCE, *(float(jnp.finfo(dtype).eps) for dtype in floats)])
    difference = oracle.relative_difference(results, expected)
    return difference, difference <= tolerance
