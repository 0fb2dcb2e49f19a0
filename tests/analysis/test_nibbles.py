"""Shifts and masks become 4-bit codes only where they give just those codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from analysis import idioms
from analysis.program.graph import Graph, evaluate
from tests.support import h100, harness
from tests.support.harness import on_each_backend

BF16, F32 = jnp.bfloat16, jnp.float32


def by_shifts(words, order=range(8), mask=15):
    return (words[..., None] >> (4 * np.array(order, words.dtype))) & mask


def stacked(*parts):
    return jnp.stack(parts, -1)


IN_ORDER = {
    "bytes": ("u8", lambda p: stacked(p & 15, p >> 4)),
    "signed nibbles": ("s8", lambda p: stacked((p << 4) >> 4, p >> 4)),
    "masked signed bytes": ("s8", lambda p: stacked(15 & p, (p >> 4) & 15)),
    "masked first": ("u8", lambda p: stacked(p & 15, (p & 240) >> 4)),
    "widened first": ("u8", lambda p: stacked(p & 15, p.astype(jnp.int32) >> 4)),
    "floats joined": ("u8", lambda p: stacked((p & 15).astype(BF16), (p >> 4).astype(BF16))),
    "concatenated": ("u8", lambda p: jnp.concatenate([p[..., None] & 15, p[..., None] >> 4], -1)),
    "words": ("s32", by_shifts),
    "words by an iota": ("u32", lambda p: (p[..., None] >> 4 * jnp.arange(8, dtype=p.dtype)) & 15),
    "signed words": ("s32", lambda p: (p[..., None] << jnp.arange(28, -1, -4)) >> 28),
    "half words": ("s16", lambda p: by_shifts(p, range(4))),
    "one layer": ("u8", lambda p: stacked((layer := p[1]) & 15, layer >> 4)),
    "a layer by data": ("s32", lambda p: by_shifts(lax.dynamic_index_in_dim(p, p[0, 0, 0], 0))),
    "along another axis": ("u8", lambda p: jnp.stack([p & 15, p >> 4], -2)),
    "words along another": ("s32", lambda p: (p[:, :, None] >> 4 * jnp.arange(8)[:, None]) & 15),
    "signed along another": ("s8", lambda p: jnp.stack([(p << 4) >> 4, p >> 4])),
    "computed words": ("u8", lambda p: stacked((q := p + 1) & 15, q >> 4)),
}
NEAR_MISSES = {
    "high first": ("u8", lambda p: stacked(p >> 4, p & 15)),
    "one signed": ("s8", lambda p: stacked(p & 15, p >> 4)),
    "three bits": ("s32", lambda p: by_shifts(p, mask=7)),
    "another order": ("s32", lambda p: by_shifts(p, (0, 4, 1, 5, 2, 6, 3, 7))),
    "some of them": ("s32", lambda p: by_shifts(p, range(4))),
    "of two arrays": ("u8", lambda p: stacked(p[0] & 15, p[1] >> 4)),
    "a shift for each word": ("s32", lambda p: (p >> 4 * jnp.arange(8)) & 15),
    "shifts across words": ("s32", lambda p: (p[:, :, None] >> 4 * jnp.arange(8)) & 15),
}


@pytest.mark.parametrize("name", IN_ORDER | NEAR_MISSES)
def test_restating_changes_no_code(name):
    kind, unpack = (IN_ORDER | NEAR_MISSES)[name]

    def fn(packed):
        codes = unpack(packed).astype(F32).reshape(-1, 2)
        return codes @ jnp.eye(2)

    (packed,) = harness.arrays(f"{kind}[2,128,8]")
    graph = Graph(jax.make_jaxpr(fn)(packed))
    idioms.restate(graph)
    assert any(op.output.dtype in (jnp.uint4, jnp.int4) for op in graph.ops) == (name in IN_ORDER)
    restated = jax.jit(lambda p: evaluate(graph.ops, {graph.inputs[0]: p}, graph.outputs)[0])
    harness.assert_same(restated(packed), jax.jit(fn)(packed))


def layers(x, words, scales):
    def layer(x, weight):
        codes = ((weight[0][..., None] >> jnp.arange(0, 32, 4)) & 15).reshape(len(weight[0]), -1)
        return x @ ((codes.astype(x.dtype) - 8) * weight[1]), None

    return lax.scan(layer, x, (words, scales))[0]


@on_each_backend
def test_a_kernel_reads_the_codes_of_stacked_words(backend):
    args = harness.arrays("bf16[5,128]~2 s32[2,128,16] bf16[2,128]~1")
    (kernel,) = fusion.explain(layers, *args, backend=backend).fusions
    assert "u4[2,128,16,8]" in map(str, kernel.gemm.inputs)
    harness.assert_right(layers, args, harness.fused(layers, backend)(*args))


@harness.cross_compiles
def test_the_view_costs_nothing():
    types = ((16, 8192), BF16), ((2, 8192, 1024), jnp.int32), ((2, 8192), BF16)
    args = [jax.ShapeDtypeStruct(*each) for each in types]
    compiled = h100.compile_for_h100(fusion.fuse(layers, measure=False), *args)
    assert h100.kernel_calls(compiled) and compiled.memory_analysis().temp_size_in_bytes < 8 << 20
    assert fusion.explain(layers, *args, device="h100", measure=False).totals.peak_bytes < 8 << 20
