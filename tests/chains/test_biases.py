"""Biases of attention that layers share, and those that are stored with their heads last."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis.chains.shared_biases import sum_each_layer
from analysis.ir.chain import Chain
from analysis.program.graph import Graph, evaluate
from pallas_kernels import chain_backends
from pallas_kernels.device import H100
from tests.support import harness
from tests.support.attention import (
    F32,
    check,
    gap,
    gradients,
    mix,
    mostly_triton,
    qkv,
    scores,
)

SHARED_BIASES = {
    "plus a mask": lambda table, keep: table + jnp.where(keep, 0.0, -1e4),
    "selected": lambda table, keep: jnp.where(keep, table, -1e4),
    "rounded": lambda table, keep: (table + jnp.where(keep, 0.0, -1e4)).astype(jnp.bfloat16),
    "transposed": lambda table, keep: (table.T + jnp.where(keep, 0.0, -1e4).mT).mT,
}


@pytest.mark.parametrize("bias", SHARED_BIASES.values(), ids=SHARED_BIASES)
def test_layers_that_share_a_learnt_bias_have_chains_of_their_own(bias):
    def fn(q, k, v, table, lengths):
        shared = bias(table, jnp.arange(80) < 70 + lengths[:, None, None])
        for _ in range(3):
            q = mix(jax.nn.softmax(scores(q, k).astype(shared.dtype) + shared), v)
        return q

    def step(q, k, v, table, lengths, cotangent):
        return gradients(functools.partial(fn, lengths=lengths))(q, k, v, table, cotangent)

    args = harness.arrays(qkv("3,", 70, 80, 16), "f32[70,80] s32[3]<9 bf16[3,70,16]")
    report = fusion.explain(step, *args, backend="triton")
    assert all(isinstance(kernel.gemm, Chain) for kernel in report.fusions) and not report.declined
    assert max(kernel.gemm.products for kernel in report.fusions) <= 4  # Those of one layer.
    harness.assert_right(step, args, harness.fused(step, "triton")(*args))


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_shares_of_a_narrow_bias_that_cancel_are_added_before_they_are_rounded(dtype):
    def loss(table, q, k, v, noise, lengths):
        keep = jnp.arange(80) < 70 + lengths[:, None, None]
        bias = jnp.where(keep, table, -1e4).astype(F32)
        first, second = (mix(jax.nn.softmax(scores(x, k) + bias), v) for x in (q, q + noise / 1000))
        return ((first - second) * noise).sum()

    args = harness.arrays(f"{dtype}[70,80]", qkv("3,", 70, 80, 16, "f32"), "f32[3,70,16] s32[3]<9")
    graph = Graph(jax.make_jaxpr(jax.grad(loss))(*args))
    written = len(graph.ops)
    sum_each_layer(graph)
    assert len(graph.ops) > written

    def restated(*arrays):
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)[0]

    ours, theirs = (np.float32(harness.on_cpu(fn, *args)) for fn in (restated, jax.grad(loss)))
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


HEADS_LAST = {
    "transposed": ("bf16[72,80,3]", lambda bias: bias.transpose(2, 0, 1)),
    "keys first": ("f32[80,72,3]", lambda bias: bias.T),
    "by distance": (
        "bf16[151,3]",
        lambda table: table[79 + gap(jnp.ones((72, 1)), jnp.ones((80, 1)))].transpose(2, 0, 1),
    ),
    "some heads": ("bf16[72,80,5]", lambda bias: jnp.moveaxis(bias[..., 1:4], -1, 0)),
    "a mask": ("bf16[72,80,3]", lambda bias: jnp.where(bias > -1, 0, -1e4).transpose(2, 0, 1)),
}


@mostly_triton
@pytest.mark.parametrize(("spec", "bias"), HEADS_LAST.values(), ids=HEADS_LAST)
def test_a_bias_with_its_heads_last_is_turned_before_the_batch_reads_it(spec, bias, backend):
    def fn(q, k, v, table):
        return mix(jax.nn.softmax(scores(q, k) + bias(table)), v)

    args = harness.arrays(qkv("2,3,", 72, 80, 16), spec, "bf16[2,3,72,16]")
    harness.assert_right(gradients(fn), args, harness.fused(gradients(fn), backend)(*args))
    report = fusion.explain(gradients(fn), *args, backend=backend)
    chains = [kernel for kernel in report.fusions if isinstance(kernel.gemm, Chain)]
    assert len(chains) >= 3
    for kernel in chains:
        copies = chain_backends.build(kernel.gemm, kernel.config, H100).built.prepass.arrays
        assert max(copies, key=lambda x: x.size).shape in [(3, 72, 80), (3, 80, 72)]


def test_a_bias_for_each_example_is_not_copied_and_its_strides_are_paid_for():
    def kernel(shape, order):
        def fn(q, k, v, bias):
            return mix(jax.nn.softmax(scores(q, k) + bias.transpose(order)), v)

        shapes = [(4, 16, 512, 64)] * 3 + [shape]
        specs = (jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in shapes)
        (found,) = fusion.explain(fn, *specs, backend="mosaic").fusions
        return found

    apart, together = kernel((4, 512, 512, 16), (0, 3, 1, 2)), kernel((4, 16, 512, 512), range(4))
    assert not chain_backends.build(apart.gemm, apart.config, H100).built.prepass.arrays
    assert apart.seconds > 2 * together.seconds


@mostly_triton
@pytest.mark.parametrize("dtype", ["pred", "s8", "s4", "f8e4m3fn"])
def test_a_narrow_bias_may_have_its_heads_last(dtype, backend):
    def fn(q, k, v, bias):
        return mix(jax.nn.softmax(scores(q, k) + bias.transpose(2, 0, 1).astype(F32) / 8), v)

    check(fn, qkv("2,3,", 72, 80, 16), f"{dtype}[72,80,3]", backend=backend)
