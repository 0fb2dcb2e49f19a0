"""One product with several consumers, whose kernels must agree on every score that they compare."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from tests.support import harness
from tests.support.harness import ON_GPU, arrays

BF16, F32 = jnp.bfloat16, jnp.float32
ATTENTION = "bf16[128,16] bf16[192,16] bf16[192,16]"

fuse = functools.partial(fusion.fuse, backend="triton", interpret=not ON_GPU)


def run(fn, *args):
    lowered = jax.jit(fn).lower(*args)
    assert harness.kernels(lowered), "no kernel was launched"
    return jax.device_get(lowered.compile()(*args))


def scores(q, k):
    return jnp.dot(q, k.T, preferred_element_type=F32)


def capped(s):
    return 5 * jnp.tanh(s / 5)


def attend(z, v):
    return jax.nn.softmax(z).astype(v.dtype) @ v


def top(z):
    return z.max(1, keepdims=True)


# Each is 1 at some score of every row.
TIES = {
    "not above the maximum": lambda z: (z >= top(z)) & ~(z > top(z)),
    "sign": lambda z: 1 + jnp.sign(z - top(z)),
    "floor": lambda z: jnp.maximum(1 + jnp.floor(z - top(z)), 0),
    "weight of one": lambda z: jnp.exp(z - top(z)) == 1,
}


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_a_score_meets_its_own_statistic_beside_a_softmax(tie):
    def fn(q, k, v):
        z = capped(scores(q, k))
        return tie(z).astype(BF16) @ jnp.ones_like(v), attend(z, v)

    assert run(fuse(fn), *arrays(ATTENTION))[0].min() >= 1


ZEROS = {"sign": lambda x: 1 - jnp.abs(jnp.sign(x)), "scaled": lambda x: 3 * x == 0}


@pytest.mark.parametrize("is_zero", ZEROS.values(), ids=ZEROS)
def test_a_score_less_itself_is_zero(is_zero):
    def fn(q, k, v):
        z = q @ k.T * 0.3
        first = jnp.where(jnp.arange(z.shape[1]) == 0, z, 0).sum(1, keepdims=True)
        return is_zero(z - first).astype(BF16) @ jnp.ones_like(v)

    assert run(fuse(fn), *arrays(ATTENTION)).min() >= 1


def test_the_maximum_of_a_column_is_no_shift_of_a_row():
    def fn(q, k, v):
        z = capped(scores(q, k))
        return (z == z.max(0)).astype(BF16) @ jnp.ones_like(v), attend(z, v)

    assert run(fuse(fn), *arrays(ATTENTION))[0][:, 0].astype(F32).sum() >= 192


def test_scores_are_not_compared_where_one_kernel_would_fuse_a_multiply_add():
    def fn(q, k, v, bias):
        z = (scaled := scores(q, k) * 0.3) + bias
        return (z == top(z)).astype(BF16) @ jnp.ones_like(v), attend(z, v), scaled.sum(1)

    assert run(fuse(fn), *arrays(f"{ATTENTION} f32[192]"))[0].min() >= 1


def best_labels(q, k):
    return (q.astype(F32) @ k.astype(F32).T).argmax(1)[:, None]


DETOURS = {
    "cast": lambda picked, best: picked.astype(F32) == best,
    "select": lambda picked, best: jnp.where(jnp.arange(128)[:, None] >= 0, picked, 0) == best,
    "clip": lambda picked, best: jnp.maximum(picked, -1e4) == best,
    "difference": lambda picked, best: picked - best >= 0,
}


@pytest.mark.parametrize("is_best", DETOURS.values(), ids=DETOURS)
def test_the_best_label_equals_the_maximum_after_a_detour(is_best):
    def loss(q, k, labels):
        z = jax.nn.log_softmax(q @ k.T / 7)
        picked = jnp.take_along_axis(z, labels, 1)
        return picked.astype(F32).sum(), is_best(picked, top(z))

    q, k = arrays("bf16[128,32] bf16[128,32]")
    assert run(fuse(jax.grad(loss, (0, 1), has_aux=True)), q, k, best_labels(q, k))[1].all()


def test_statistics_of_two_sweeps_are_not_compared():
    def fn(q, k, v, labels):
        z = jax.nn.log_softmax(30 * jnp.tanh((s := scores(q, k)) / 30))
        return jnp.take_along_axis(z, labels, 1) == top(z), attend(0.3 * s, v)

    q, k, v = arrays(ATTENTION)
    assert run(fuse(fn), q, k, v, best_labels(q, k))[0].all()


def test_a_chain_repeats_no_observed_work_on_a_product_that_it_loads():
    """The values have no batch axis, so the chains of their cotangent cannot hold the scores."""

    def layer(q, k, v):
        z = q @ k.T / 7
        return z.max(0), attend(jnp.where(jnp.tri(128, dtype=bool), z, -1e30), v)

    def gradient(q, k, v, *cotangents):
        result, pull = jax.vjp(jax.vmap(layer, (0, 0, None)), q, k, v)
        return result, pull(cotangents)

    args = arrays("f32[2,128,16] f32[2,128,16] f32[128,16] f32[2,128] f32[2,128,16]")
    harness.assert_right(gradient, args, run(fuse(gradient), *args))


def clipped_policy(z, labels):
    ratio = jnp.exp(jnp.take_along_axis(jax.nn.log_softmax(z), labels, 1) + 5)
    return jnp.minimum(ratio, jnp.clip(ratio, 0.8, 1.2))


NO_TIES = {
    "clipped policy": clipped_policy,
    "floor of log-probabilities": lambda z, _: jnp.maximum(jax.nn.log_softmax(z), -20),
    "softmax by hand": lambda z, _: jnp.square((e := jnp.exp(z - top(z))) / e.sum(1)[:, None]),
}


@pytest.mark.parametrize("loss", NO_TIES.values(), ids=NO_TIES)
def test_comparisons_that_no_score_ties_with_still_make_chains(loss):
    gradient = jax.grad(lambda q, k, labels: loss(scores(q, k), labels).sum(), (0, 1))
    args = arrays("bf16[256,16] bf16[256,16] s32[256,1]<256")
    report = fusion.explain(gradient, *args, backend="triton")
    assert any(len(kernel.products) > 1 for kernel in report.fusions)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_both_passes_round_quantised_keys_alike(dtype):
    """Each row's weights sum to 1 in the backward pass too, so the values' gradient sums to 64.

    With so few rows the forward chain would multiply by the codes, and scale the finished scores.
    """

    def layer(codes, scale, q, v):
        k = codes.astype(q.dtype) * scale
        s = jnp.einsum("td,sd->ts", q, k, preferred_element_type=F32)
        return jnp.exp(s - jax.nn.logsumexp(s, 1, keepdims=True)).astype(v.dtype) @ v

    def gradient(*args):
        result, pull = jax.vjp(fuse(functools.partial(layer, *args[:2])), *args[2:])
        return result, *pull(jnp.ones_like(result))

    args = arrays(f"s8[192,16] {dtype}[192,1] {dtype}[64,16] {dtype}[192,16]")
    np.testing.assert_allclose(run(gradient, *args)[2].astype(F32).sum(0), 64, rtol=4e-3)
