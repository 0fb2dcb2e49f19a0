"""Mosaic's own sine and cosine, against float64."""

import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from tests.support import h100, harness

SHAPE = (256, 128)


def angles(kind):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], SHAPE)
    if kind == "moderate":
        return signs * 2 ** rng.uniform(-30, 16, SHAPE)
    if kind == "near the zeros":
        return signs * np.pi / 2 * rng.integers(0, 41721, SHAPE)
    values = signs * np.where(rng.random(SHAPE) < 0.02, 2 ** rng.uniform(15, 127, SHAPE), 1.5)
    values[0, :6] = [0.0, -0.0, np.inf, -np.inf, np.nan, 2.0**16]
    return values


@pytest.mark.parametrize("kind", ["moderate", "near the zeros", "some huge"])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_each_result_is_within_two_units_of_the_last_place(name, kind):
    def fn(x, w, angle):
        return jnp.where(x @ w == 0, getattr(jnp, name)(angle), 0)

    angle = angles(kind).astype(np.float32)
    zeros = np.zeros((SHAPE[0], 16), jnp.bfloat16), np.zeros((16, SHAPE[1]), jnp.bfloat16)
    got = harness.run(fn, *zeros, angle, backend="mosaic", absorbs=name).result
    with np.errstate(invalid="ignore"):
        want = getattr(np, name)(angle.astype(np.float64))
    is_number = ~np.isnan(want)
    assert np.array_equal(np.isnan(got), ~is_number)
    got, want = got[is_number], want[is_number]
    assert np.all(np.abs(got - want) <= 2 * np.spacing(np.abs(want).astype(np.float32)))
    assert np.array_equal(np.signbit(got), np.signbit(want)) and np.abs(got).max() <= 1


def test_in_a_prologue_and_in_a_chain():
    def features(x, w, v):
        return jnp.cos(jnp.sin(x * 3) @ w) @ v

    specs = "bf16[200,32] bf16[32,520] bf16[520,16]"
    harness.check(features, specs, backend="mosaic")
    if not harness.ON_GPU:
        fused = fusion.fuse(features, backend="mosaic", strict=True)
        assert h100.backends(h100.compile_for_h100(fused, *harness.arrays(specs))) == ["mosaic"]
