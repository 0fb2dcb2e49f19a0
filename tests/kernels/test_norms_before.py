"""Norms before a product, whose sums of squares come from the tiles that the kernel loads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fusion
from benchmarks.workloads import everyday
from tests.support import h100, harness
from tests.support.harness import Case, each, on_each_backend

F32 = jnp.float32
PLAIN = "bf16[150,200] bf16[200,72]"


def rms(x, axis=-1, eps=1e-6):
    h = x.astype(F32)
    return (h * lax.rsqrt(jnp.mean(h * h, axis, keepdims=True) + eps)).astype(x.dtype)


def flax_norm(x, w, scale):
    norm = nnx.RMSNorm(x.shape[-1], dtype=x.dtype, rngs=nnx.Rngs(0))
    norm.scale[...] = scale
    return norm(x) @ w


def gated(x, w, v):
    h = rms(x)
    return jax.nn.silu(h @ w) * (h @ v)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


NORMS = {
    "gain before the cast": Case(everyday.norm_linear, "bf16[150,200] f32[200] bf16[200,72]"),
    "gain after it": Case(lambda x, w, g: (rms(x) * g) @ w, PLAIN, "bf16[200]"),
    "no gain": Case(lambda x, w: rms(x) @ w, PLAIN),
    "Flax's": Case(flax_norm, PLAIN, "f32[200]"),
    "in bf16": Case(lambda x, w: (x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3)) @ w, PLAIN),
    "f32": Case(lambda x, w: rms(x) @ w, "f32[150,72] f32[72,40]"),
    "f32 by bf16": Case(lambda x, w: rms(x) @ w, "f32[150,72] bf16[72,40]"),
    "unit vectors": Case(lambda x, w: unit(x) @ w.T, "f32[150,72] f32[40,72]"),
    "gated": Case(gated, PLAIN, "bf16[200,72]"),
    "batched": Case(lambda x, w: rms(x) @ w, "bf16[3,70,128] bf16[3,128,40]"),
    "summed after": Case(lambda x, w: (rms(x) @ w).sum(0), "bf16[3,70,128] bf16[3,128,40]"),
    "transposed": Case(lambda x, w: rms(x, 0).T @ w, "bf16[200,152] bf16[200,72]"),
    "gathered": Case(lambda x, w, i: rms(x[i]) @ w, PLAIN, "s32[90]<150"),
    "concatenated": Case(
        lambda x, y, w: rms(jnp.concatenate([x, y], 1)) @ w, "bf16[70,64] bf16[70,72] bf16[136,40]"
    ),
    "and a norm after": Case(lambda x, w: rms(rms(x) @ w), PLAIN),
}


@on_each_backend
@each(NORMS)
def test_the_k_loop_sums_the_squares(case, backend):
    assert case.check(backend, outside=None, reads=()).kernel.gemm.sums_rows


@pytest.mark.parametrize("name", ["no gain", "gain after it", "gated"])
@pytest.mark.parametrize(("block_m", "pingpong"), [(128, True), (256, False), (128, False)])
def test_in_each_block_of_rows(name, block_m, pingpong):
    config = {"block_m": block_m, "block_n": 32, "pingpong": pingpong}
    assert NORMS[name].check("mosaic", config=config).kernel.gemm.sums_rows


NEAR_MISSES = {
    "f16 could overflow": Case(lambda x, w: rms(x) @ w, "f16[150,200] f16[200,72]"),
    "centred": Case(lambda x, w: jax.nn.standardize(x) @ w, "f32[150,72] f32[72,40]"),
    "a plain sum": Case(lambda x, w: (x / x.sum(1, keepdims=True)) @ w, "f32[9,72]<8 f32[72,40]"),
    "of columns": Case(lambda x, w: rms(x, 0) @ w, "bf16[72,72] bf16[72,40]"),
    "of heads": Case(lambda x, w: rms(x.reshape(150, 5, 40)).reshape(x.shape) @ w, PLAIN),
    "with a shift": Case(lambda x, w, b: (rms(x) + b) @ w, PLAIN, "bf16[200]"),
    "under an activation": Case(lambda x, w: jnp.tanh(rms(x)) @ w, PLAIN),
    "on the right": Case(lambda x, w: x @ rms(w, 0), PLAIN),
    "compared": Case(lambda x, w: (rms(x) @ w).max(1), PLAIN),
    "returned too": Case(lambda x, w: ((h := rms(x)) @ w, h), PLAIN),
    "in the epilogue too": Case(lambda x, w: (h := rms(x)) @ w + h, "bf16[70,72] bf16[72,72]"),
    "grouped": Case(
        lambda x, w, n: lax.ragged_dot(rms(x), w, n), "bf16[70,40] bf16[2,40,72]", np.int32([9, 30])
    ),
}


@each(NEAR_MISSES)
def test_any_other_statistic_comes_first(case):
    assert not case.check("triton", outside=None, reads=()).kernel.gemm.sums_rows


@on_each_backend
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_extreme_rows_are_as_written(backend, eps):
    x, w = harness.arrays(PLAIN)
    x[0], x[1, 3], x[2, 5] = 0, np.inf, np.nan
    x[3] *= 1e25  # Its squares overflow, so the whole row becomes zero.
    x[4] *= 1e-15
    result = harness.check(lambda x, w: rms(x, eps=eps) @ w, x, w, backend=backend).result
    assert np.isnan(result[1:3].astype(F32)).all() and not result[3].any()


@on_each_backend
@pytest.mark.parametrize("again", [lambda x: x, lax.optimization_barrier], ids=["twin", "barrier"])
def test_a_product_that_is_spelt_twice_still_has_its_maximum(backend, again):
    def fn(x, w):
        top = jnp.dot(rms(x), w, preferred_element_type=F32).max(1, keepdims=True)
        h = rms(again(x))
        is_top = (jnp.dot(h, w, preferred_element_type=F32) == top).astype(x.dtype)
        return is_top.sum(1), h.T @ is_top

    counts, _ = harness.fused(fn, backend)(*harness.arrays("bf16[70,136] bf16[136,40]"))
    assert np.all(counts == 1)


@harness.cross_compiles
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_narrow_layer_is_one_launch(backend):
    args = jax.eval_shape(everyday.WORKLOADS["norm_linear"].args)
    fused = fusion.fuse(everyday.norm_linear, backend=backend, measure=False)
    compiled = h100.compile_for_h100(fused, *args)
    assert len(h100.kernel_calls(compiled)) == 1 and " reduce(" not in compiled.as_text()
