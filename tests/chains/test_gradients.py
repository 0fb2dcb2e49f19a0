"""JAX's own derivative of a chain is chains, and keeps no array of the scores' size."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from tests.support import harness
from tests.support.attention import (
    F32,
    causal,
    check,
    gap,
    gradients,
    mix,
    mostly_triton,
    qkv,
    scores,
    tiling,
)
from tests.support.h100 import compile_for_h100, kernel_calls
from tests.support.harness import on_each_backend


def without_stop_gradient(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return mix(e / e.sum(-1, keepdims=True), v)


def in_bf16(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def where(q, k, v):
    return mix(jax.nn.softmax(scores(q, k), where=gap(q, k) > 3), v)


def no_softmax(q, k, v):
    return mix(jax.nn.sigmoid(scores(q, k)), v)


@on_each_backend
def test_attention_with_shared_heads_is_three_kernels(backend):
    fn = gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    specs = "bf16[130,2,16] bf16[130,1,16] bf16[130,1,16] bf16[130,2,16]"
    run = check(fn, specs, backend=backend, kernels=3)
    assert sorted(kernel.gemm.products for kernel in run.kernels) == [3, 3, 4]


@mostly_triton
@pytest.mark.parametrize("fn, kernels", [(in_bf16, 3), (where, 3), (no_softmax, 2)])
def test_other_spellings(fn, kernels, backend):
    check(gradients(fn), qkv(t=140, d=16), "bf16[140,16]", backend=backend, kernels=kernels)


@mostly_triton
def test_a_learnt_scale_and_a_bias(backend):
    def fn(q, k, v, scale, bias):
        return mix(jax.nn.softmax(scores(q, k) * scale + bias), v)

    args = harness.arrays(qkv("2,", 70, 80, 16), "f32[] f32[70,80] bf16[2,70,16]")
    fused = harness.fused(gradients(fn), backend)
    harness.assert_right(gradients(fn), args, fused(*args))


SLOPES = {
    "for each head": lambda slope, gap: -slope[:, None, None] * gap,
    "of the distance": lambda slope, gap: jnp.abs(gap).astype(F32) * slope.reshape(-1, 1, 1),
    "shared": lambda slope, gap: slope[0] * jnp.minimum(gap, 9),
}


@pytest.mark.parametrize("bias", SLOPES.values(), ids=SLOPES)
def test_the_gradient_of_a_learnt_slope_stores_no_scores(bias):
    def fn(q, k, v, slope):
        return mix(jax.nn.softmax(scores(q, k) + bias(slope / 64, gap(q, k))), v)

    args = harness.arrays(qkv("2,2,", 70, 80, 16), "f32[2] bf16[2,2,70,16]")
    harness.assert_right(gradients(fn), args, harness.fused(gradients(fn), "triton")(*args))
    report = fusion.explain(gradients(fn), *args, backend="triton")
    stored = [result.array.size for kernel in report.fusions for result in kernel.gemm.results]
    assert len(report.fusions) == 3 and max(stored) == args[1].size


def loss_of(fn):
    return lambda q, k, v: jnp.square(fn(q, k, v).astype(F32)).sum()


def fuse(fn, **options):
    return fusion.fuse(fn, **{"backend": "triton", "interpret": not harness.ON_GPU} | options)


def layers(fn):
    return lambda q, k, v: lax.scan(lambda x, kv: (x + fn(x, *kv), None), q, (k, v))[0]


grad = functools.partial(jax.grad, argnums=(0, 1, 2))
WAYS = {
    "fuse_of_grad": lambda f, fuse: fuse(grad(loss_of(f))),
    "grad_of_fuse": lambda f, fuse: grad(loss_of(fuse(f))),
    "grad_of_fused_loss": lambda f, fuse: grad(fuse(loss_of(f))),
    "checkpoint": lambda f, fuse: fuse(grad(loss_of(jax.checkpoint(f)))),
    "checkpoint_of_fuse": lambda f, fuse: grad(loss_of(jax.checkpoint(fuse(f)))),
    "scan_of_checkpoint": lambda f, fuse: grad(loss_of(layers(jax.checkpoint(fuse(f))))),
    "scan_of_fuse": lambda f, fuse: grad(loss_of(layers(fuse(f)))),
    "vmap": lambda f, fuse: jax.vmap(grad(loss_of(fuse(f)))),
    "grad_of_fused_scan": lambda f, fuse: grad(loss_of(fuse(layers(f)))),
    "fused_grad_of_scan": lambda f, fuse: fuse(grad(loss_of(layers(f)))),
}


def shapes(way, t, d):
    q = (t, d) if "scan" in way else (2, t, d)
    return " ".join(f"bf16[{','.join(map(str, shape))}]" for shape in (q, (2, t, d), (2, t, d)))


@pytest.mark.parametrize(
    "way, fn",
    [
        *((way, causal) for way in WAYS),
        *(("grad_of_fuse", f) for f in (without_stop_gradient, in_bf16)),
    ],
)
def test_every_way_to_ask_is_right_and_linear_in_memory(way, fn):
    args = harness.arrays(shapes(way, 130, 16))
    harness.assert_right(WAYS[way](fn, lambda f: f), args, jax.jit(WAYS[way](fn, fuse))(*args))
    long = harness.arrays(shapes(way, 2048, 16))
    interpreted = WAYS[way](fn, functools.partial(fuse, interpret=True))
    with jax.default_device(jax.devices("cpu")[0]), tiling(split=1):
        compiled = jax.jit(interpreted).lower(*long).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048**2


def capped(q, k, v):
    return mix(jax.nn.softmax(8 * jnp.tanh(scores(q, k) / 8)), v)


def with_a_sink(q, k, v):
    s = scores(q, k)
    top = lax.stop_gradient(s.max(-1, keepdims=True))
    e = jnp.exp(s - top)
    return mix(e / (e.sum(-1, keepdims=True) + jnp.exp(-top)), v)


def through_logsumexp(q, k, v):
    s = scores(q, k)
    return mix(jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)), v)


def off_centre(d=16, dtype="bf16"):
    """Queries, keys and values, of which the last two have a mean, as a bias would give them."""
    q, k, v = harness.arrays(qkv(t=130, d=d, dtype=dtype))
    return q, k + 8, v + 8


def weighed(fn):
    """A loss whose cotangent needs the result, so the backward pass must find the row term."""

    def loss(q, k, v):
        out = fn(q, k, v).astype(F32)
        return (out * jnp.cos(jnp.arange(out.size)).reshape(out.shape) + out**2 / 1024).sum()

    return loss


@mostly_triton
@pytest.mark.parametrize("fn", [causal, where, in_bf16, capped, with_a_sink, through_logsumexp])
@pytest.mark.parametrize("is_inside", [False, True], ids=["grad_of_fuse", "fuse_of_grad"])
def test_the_keys_mean_does_not_magnify_the_rounding_of_the_result(fn, is_inside, backend):
    args, fuse_here = off_centre(), functools.partial(fuse, backend=backend, strict=True)
    fused = fuse_here(grad(weighed(fn))) if is_inside else grad(weighed(fuse_here(fn)))
    lowered = jax.jit(fused).lower(*args)
    harness.assert_right(grad(weighed(fn)), args, lowered.compile()(*args))
    assert len(harness.kernels(lowered)) == 3


@pytest.mark.parametrize("d, dtype, kernels", [(16, "f16", 4), (160, "bf16", 5)])
def test_a_row_term_that_cannot_be_corrected_gets_a_sweep_of_its_own(d, dtype, kernels):
    def fn(q, k, v):
        return jax.nn.softmax(q @ k.mT / 32) @ v

    check(grad(weighed(fn)), qkv(t=130, d=d, dtype=dtype), backend="triton", kernels=kernels)
    args = off_centre(d, dtype)
    harness.assert_right(grad(weighed(fn)), args, harness.fused(grad(weighed(fn)), "triton")(*args))


@mostly_triton
def test_a_masked_infinity_that_spoils_the_result_does_not_spoil_the_row_term(backend):
    q, k, v, cotangent = harness.arrays(qkv(t=70, s=90, d=16), "bf16[70,16]")
    args = q, k, jnp.asarray(v).at[9, 1].set(jnp.inf), cotangent
    result = jax.jit(gradients(fuse(where, backend=backend, strict=True)))(*args)
    harness.assert_right(gradients(where), args, result)
    assert jnp.isfinite(result[1][0][:13]).all()  # The rows that do not see that key.


@on_each_backend
def test_the_forward_sweep_finds_the_row_term_of_a_given_cotangent(backend):
    args = *off_centre(), *harness.arrays("bf16[130,16]")
    harness.assert_right(gradients(causal), args, harness.fused(gradients(causal), backend)(*args))


def test_short_rows_are_not_split_into_partial_totals_larger_than_the_operands():
    def fn(q, k, v):
        return mix(jax.nn.softmax(scores(q, k)), v)

    args = [jax.ShapeDtypeStruct((32, 256, 64), jnp.bfloat16)] * 3
    report = fusion.explain(grad(weighed(fn)), *args, backend="mosaic", measure=False)
    assert [kernel.config.split for kernel in report.fusions] == [1, 1, 1]


def test_second_derivatives_and_tangents_stay_right():
    q, k, v = harness.arrays(qkv(t=40, s=70, d=8, dtype="f32"))

    def curvature(f):
        return jax.jvp(jax.grad(lambda q: loss_of(f)(q, k, v)), (q,), (q,))

    with jax.default_matmul_precision("highest"):
        got, want = jax.jit(lambda: curvature(fuse(causal)))(), curvature(causal)
    np.testing.assert_allclose(got, want, atol=1e-4)


@harness.cross_compiles
@pytest.mark.slow
def test_a_gradient_over_65536_tokens_compiles_in_linear_memory():
    args = [jax.ShapeDtypeStruct((2, 65536, 128), jnp.bfloat16)] * 3
    compiled = compile_for_h100(fusion.fuse(grad(loss_of(causal))), *args)
    assert len(kernel_calls(compiled)) == 3
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * args[0].size


@pytest.mark.skipif(not harness.ON_GPU, reason="only a GPU's blocks run in a changing order")
@on_each_backend
def test_gradients_repeat_bit_for_bit(backend):
    args = harness.arrays(qkv("40,", 1000, 1000, 64), "bf16[40,1000,64]")
    fused = harness.fused(gradients(causal), backend)
    first = fused(*args)
    for _ in range(20):
        harness.assert_same(fused(*args), first)


@pytest.mark.parametrize(
    ("dtype", "step"), [("bf16", lambda y: y), ("f16", lambda y: 30 * jnp.tanh(y / 30))]
)
def test_a_maximum_fits_scores_that_another_kernel_computes_again(dtype, step):
    def loss(x, w, bias, v):
        scores = 40 * (step(x @ w) + bias)
        return jnp.sin(v @ jax.nn.softmax(scores, 0)).astype(jnp.float32).sum()

    shapes = "[33,130]", "[130,12]", "[33,12]", "[8,33]"
    args = harness.arrays(*(dtype + shape for shape in shapes))
    fused = fusion.fuse(loss, backend="triton", interpret=not harness.ON_GPU, strict=True)
    result = jax.jit(jax.grad(fused, (0, 1, 2)))(*args)
    harness.assert_right(jax.grad(loss, (0, 1, 2)), args, result)


@pytest.mark.parametrize("floor", [-jnp.inf, 0.5], ids=["plain", "with a sink"])
def test_the_tangent_of_a_shift_finds_the_maximum_of_capped_scores(floor):
    def capped(q, k, v):
        s = 20 * jnp.tanh(jnp.dot(q, k.T, preferred_element_type=F32) / 20)
        top = jnp.maximum(s.max(-1, keepdims=True), floor)
        e = jnp.exp(s - top)
        return mix(e / (e.sum(-1, keepdims=True) + jnp.exp(floor - top)), v)

    def both_modes(q, k, v):
        tangent = jax.jvp(capped, (q, k, v), (k, q, v))[1]
        return tangent, jax.grad(lambda q: capped(q, -k, v).astype(F32).sum())(q)

    args = harness.arrays("bf16[33,72] bf16[33,72] bf16[33,40]")
    harness.assert_right(both_modes, args, harness.fused(both_modes, "triton")(*args))


@harness.cross_compiles
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_xla_gathers_no_stacked_operand_and_transposes_no_sum_of_a_row(dtype):
    def loss(x, stack):
        def layer(x, w):
            return jax.nn.dot_product_attention(*jnp.einsum("bthd,cde->cbthe", x, w)), None

        return jnp.square(lax.scan(layer, x, stack)[0]).sum()

    args = harness.arrays(f"{dtype}[4,512,4,64] {dtype}[2,3,64,64]")
    text = compile_for_h100(fusion.fuse(jax.grad(loss), backend="mosaic"), *args).as_text()
    turning = [part for part in text.split("\n\n") if part.startswith("%fused_transpose")]
    # The parts of a split chain are summed along their first axis, which costs nothing there.
    assert not any(re.search(r" reduce\(.*dimensions=\{[1-9]", part) for part in turning)
    assert not re.search(r" gather\(.*/chain_", text)
