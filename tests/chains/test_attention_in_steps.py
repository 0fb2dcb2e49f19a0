"""Attention that a program cuts into short steps becomes one chain."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusion
from analysis.ir.chain import Chain
from tests.support import harness
from tests.support.attention import causal, masked


def by_heads(q, k, v):
    return lax.map(lambda qkv: causal(*qkv), (q, k, v))


def by_pairs_of_heads(q, k, v):
    def step(out, start):
        pair = (lax.dynamic_slice_in_dim(x, start, 2) for x in (q, k, v))
        return lax.dynamic_update_slice_in_dim(out, causal(*pair), start, 0), None

    return lax.scan(step, jnp.zeros_like(q), jnp.arange(0, len(q), 2))[0]


def by_queries(q, k, v):
    def step(i, out):
        keep = (32 * i + jnp.arange(32))[:, None] >= jnp.arange(k.shape[1])
        some = masked(keep, lax.dynamic_slice_in_dim(q, 32 * i, 32, 1), k, v)
        return lax.dynamic_update_slice_in_dim(out, some, 32 * i, 1)

    return lax.fori_loop(0, q.shape[1] // 32, step, jnp.zeros_like(q))


def gradient(fn):
    return jax.grad(lambda *qkv: (fn(*qkv).astype(jnp.float32) ** 2).sum(), (0, 1, 2))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


CASES = {
    "by_heads": (by_heads, 1),
    "by_pairs_of_heads": (by_pairs_of_heads, 1),
    "by_queries": (by_queries, 1),
    "gradient": (gradient(by_heads), 3),
    "gradient_under_checkpoint": slow(gradient(jax.checkpoint(by_heads)), 4),
    "gradient_that_sums_over_steps": slow(gradient(by_queries), None),
}


@pytest.mark.parametrize(("fn", "chains"), CASES.values(), ids=CASES)
@mock.patch("fusion.plan.overall.objection", lambda *_: None)
def test_attention_in_steps(fn, chains):
    args, options = harness.arrays("bf16[16,256,32] " * 3), {"measure": False}
    report = fusion.explain(fn, *args, **options)
    assert any("short and independent" in reason.why for reason in report.shortcuts)
    lowered = jax.jit(fusion.fuse(fn, interpret=not harness.ON_GPU, **options)).lower(*args)
    if chains:
        assert sum(isinstance(x.gemm, Chain) for x in report.fusions) == chains, str(report)
        assert "stablehlo.while" not in lowered.as_text()
    assert harness.kernels(lowered)
    harness.assert_right(fn, args, lowered.compile()(*args))


def test_a_back_end_that_is_named_runs_the_loop_as_written():
    args = harness.arrays("bf16[4,128,32] " * 3)
    assert not fusion.explain(by_heads, *args, backend="triton").shortcuts
