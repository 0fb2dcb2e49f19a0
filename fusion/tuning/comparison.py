"""Whether two versions of a function agree: a quick check that runs on the device at any size.

`oracle.check` is the strict one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusion import oracle

# Several bf16 roundings that fall differently stay below this, and a misplaced tile does not.
TOLERANCE = 0.02
# To see how sensitive a result is, its arguments are moved this many times, by this many roundings.
_SHAKES, _ROUNDINGS = 4, 4
_SENSITIVITIES = 3  # A result may differ this many times as much as one rounding moves it.
_JUMP = 0.25  # An element that moves by this share of a typical one has crossed a discontinuity.
BF16_ROUNDING, TF32_ROUNDING = 2.0**-8, 2.0**-11


class Agreement(NamedTuple):
    """The largest `norm(a - b) / norm(b)` among the results, and whether rounding explains all."""

    difference: float
    agrees: bool


@jax.jit
def shaken(x: jax.Array, rounding: float, shake: int) -> jax.Array:
    """A copy of `x` in which each fraction has moved up or down by a few times `rounding`.

    Each odd `shake` is the opposite of the one before. Whole numbers stay, as they may be masks.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.copy()
    wide = x.astype(x.dtype if x.dtype.itemsize >= 4 else jnp.float32)
    # The direction is a hash of the number itself, so a symmetric matrix stays symmetric.
    bits = jax.lax.bitcast_convert_type(wide.astype(jnp.float32), jnp.uint32)
    factor = jnp.uint32(0x9E3779B1) * jnp.uint32(shake | 1)
    is_up = jax.lax.population_count((bits ^ bits >> 16) * factor).astype(int) % 2 == shake % 2
    moved = wide * (1 + _ROUNDINGS * jnp.where(is_up, rounding, -rounding))
    return jnp.where(wide == jnp.round(wide), x, moved.astype(x.dtype))


@jax.jit
def _distance(a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.complex64 if jnp.iscomplexobj(a) else jnp.float32
    return jnp.nan_to_num(jnp.abs(a.astype(wide) - b.astype(wide)), posinf=0)


@jax.jit
def _is_explained(
    result: jax.Array, expected: jax.Array, moves: list[jax.Array], tolerance: float
) -> jax.Array:
    """Whether the elements that do not jump differ no more than rounding would move them."""
    sizes = _distance(expected, jnp.zeros_like(expected))
    typical = jnp.sqrt(jnp.mean(sizes**2))
    errors = _distance(result, expected)
    jumps = functools.reduce(jnp.maximum, moves) > _JUMP * typical
    # A few shakes miss some of the elements that can jump, the more so the more of them there are.
    missed = ~jumps & (errors > _JUMP * typical)
    left_out = jumps | (missed & (_SHAKES * missed.sum() < jumps.sum() + _SHAKES * jumps.any()))

    def rms(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.mean(jnp.where(left_out, 0, x) ** 2))

    noise = _SENSITIVITIES * rms(moves[0]) / _ROUNDINGS
    is_all_noise = jumps.mean() > 0.5
    return is_all_noise | (rms(errors) <= jnp.maximum(tolerance * typical, noise))


def compare(
    results: Sequence[jax.Array],
    expected: Sequence[jax.Array],
    perturbed: Callable[[int], Sequence[jax.Array]] | None = None,
    tolerance: float = TOLERANCE,
) -> Agreement:
    """Compares two lists of arrays.

    Some results magnify rounding without bound: Adam turns the noise of a gradient that should be
    zero into whole steps, and a near tie changes an index. `perturbed(shake)` gives the expected
    results for `shaken` arguments, which shows how far each one moves when nothing is wrong. It is
    called only if a result is outside the `tolerance`.
    """
    differences = list(map(oracle.relative_difference, results, expected))
    difference = max(differences, default=0.0)
    outside = [
        i
        for i, x in enumerate(expected)
        if not differences[i] <= max(tolerance, _spacing(x) if tolerance else 0)
    ]
    if not outside or perturbed is None or not math.isfinite(difference):
        return Agreement(difference, not outside)
    moves: dict[int, list[jax.Array]] = {i: [] for i in outside}
    for others in map(perturbed, range(_SHAKES)):
        for i in outside:
            moves[i].append(_distance(others[i], expected[i]))
    explained = (_is_explained(results[i], expected[i], moves[i], tolerance) for i in outside)
    return Agreement(difference, all(explained))


def _spacing(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0.0
