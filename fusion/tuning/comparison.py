"""Whether two versions of a function agree: a quick check that runs on the device at any size.

`oracle.check` is the strict one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from analysis.api import array_leaves, close_over_static
from fusion import oracle

# Several bf16 roundings that fall differently stay below this, and a misplaced tile does not.
TOLERANCE = 0.02
# A result may differ this many times as much as it does when the arguments move by one rounding.
_SENSITIVITIES = 3

type OnArrays = Callable[..., list[jax.Array]]


class Agreement(NamedTuple):
    """The largest `norm(a - b) / norm(b)` among the results, and whether rounding explains all."""

    difference: float
    agrees: bool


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


@functools.partial(jax.jit, static_argnums=1)
def shaken(x: jax.Array, step: float) -> jax.Array:
    """A copy of `x` in which each fraction has moved up or down by the share `step` of itself.

    Whole numbers stay, as they may be masks or counts.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.copy()
    wide = x.astype(x.dtype if x.dtype.itemsize >= 4 else jnp.float32)
    # The direction is a hash of the number itself, so a symmetric matrix stays symmetric.
    bits = jax.lax.bitcast_convert_type(wide.astype(jnp.float32), jnp.uint32)
    up = jax.lax.population_count(bits * jnp.uint32(0x9E3779B1)) % 2 == 0
    moved = wide * jnp.where(up, 1 + step, 1 - step)
    return jnp.where(wide == jnp.round(wide), x, moved.astype(x.dtype))


def compare(
    results: Sequence[jax.Array],
    expected: Sequence[jax.Array],
    perturbed: Callable[[], Sequence[jax.Array]] | None = None,
    tolerance: float = TOLERANCE,
) -> Agreement:
    """Compares two lists of arrays.

    Some results magnify rounding without bound: Adam turns the noise of a gradient that should be
    zero into whole steps, and a near tie changes an index. `perturbed` gives the expected results
    for `shaken` arguments, which shows how far each one moves when nothing is wrong. It is called
    only if a result is outside the `tolerance`.
    """
    differences = list(map(oracle.relative_difference, results, expected))
    outside = [
        place
        for place, (difference, x) in enumerate(zip(differences, expected, strict=True))
        if not difference <= max(tolerance, _spacing(x) if tolerance else 0)
    ]
    if outside and perturbed:
        others = perturbed()
        moves = {i: oracle.relative_difference(others[i], expected[i]) for i in outside}
        outside = [i for i in outside if not differences[i] <= _SENSITIVITIES * moves[i] < jnp.inf]
    return Agreement(max(differences, default=0.0), not outside)


def _spacing(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0.0
