"""Reductions in the middle of an epilogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fusion
from benchmarks.workloads import writes
from tests.support import h100, harness
from tests.support.harness import Case, check, each, on_each_backend

F32 = jnp.float32


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def rms(y, axis=-1):
    return y * lax.rsqrt(jnp.mean(y * y, axis, keepdims=True) + 1e-6)


def heads(x, w, size=32):
    return rms(wide(x, w).reshape(len(x), -1, size))


def rotated(x, w, cos, sin):
    lo, hi = jnp.split(heads(x, w), 2, axis=-1)
    c, s = cos[:, None], sin[:, None]
    return jnp.concatenate([lo * c - hi * s, hi * c + lo * s], axis=-1)


def only_queries(x, w):
    q, v = jnp.split(wide(x, w).reshape(len(x), -1, 32), [2], axis=1)
    return rms(q), v


def with_statistics(x, w):
    y = wide(x, w)
    mean = y.mean(1, keepdims=True)
    scale = lax.rsqrt(jnp.square(y - mean).mean(1, keepdims=True))
    return (y - mean) * scale, mean, scale


def flax_norm(x, w, scale):
    norm = nnx.LayerNorm(w.shape[1], rngs=nnx.Rngs(0))
    norm.scale[...] = scale
    return norm(x @ w)


def quantised(x, w):
    y = wide(x, w).reshape(len(x), -1, 16)
    scale = jnp.abs(y).max(-1, keepdims=True) / 127
    return y / scale, scale


PLAIN = "bf16[70,40] bf16[40,200]"
NORMS = {
    "layer norm": Case(writes.post_norm, *writes.WORKLOADS["post_norm"].args("small")),
    "Flax's": Case(flax_norm, PLAIN, "f32[200]"),
    "rms": Case(lambda x, w: rms(wide(x, w)), PLAIN),
    "unit vector": Case(lambda x, w: (y := x @ w) / jnp.linalg.norm(y, axis=1)[:, None], PLAIN),
    "softmax": Case(lambda x, w: jax.nn.softmax(x @ w), "bf16[70,40] bf16[40,10]"),
    "log-softmax": Case(lambda x, w: jax.nn.log_softmax(wide(x, w)), PLAIN),
    "spelt broadcast": Case(
        lambda x, w: (y := wide(x, w)) - jnp.broadcast_to(y.min(1)[:, None], y.shape), PLAIN
    ),
    "heads": Case(heads, "bf16[70,40] bf16[40,160]"),
    "uneven heads": Case(lambda x, w: heads(x, w, 40), PLAIN),
    "pairs": Case(lambda x, w: heads(x, w, 2), PLAIN),
    "rotated heads": Case(rotated, "bf16[70,40] bf16[40,160] f32[70,16] f32[70,16]"),
    "some heads": Case(only_queries, "bf16[70,40] bf16[40,160]"),
    "with its statistics": Case(with_statistics, PLAIN),
    "block scales": Case(quantised, "bf16[70,40] bf16[40,96]"),
    "columns": Case(lambda x, w: rms(wide(x, w), 0), PLAIN),
    "batched": Case(lambda x, w: rms(jax.vmap(wide, (None, 0))(x, w)), "bf16[9,40] bf16[3,40,24]"),
    "summed after": Case(
        lambda x, w: rms(jax.vmap(wide)(x, w)).sum(0), "bf16[3,70,40] bf16[3,40,128]"
    ),
    "grouped": Case(
        lambda x, w, sizes: rms(lax.ragged_dot(x, w, sizes, preferred_element_type=F32)),
        "bf16[70,40] bf16[3,40,72]",
        np.int32([30, 0, 35]),
    ),
    "into a cache": Case(
        lambda x, w, cache, at: lax.dynamic_update_slice(cache, heads(x, w), (at, 0, 0)),
        "bf16[7,40] bf16[40,64] f32[20,2,32]",
        np.int32(5),
    ),
}


@on_each_backend
@each(NORMS)
def test_an_epilogue_goes_on_past_a_statistic(case, backend):
    assert case.check(backend, outside=None, reads=()).kernel.gemm.runs


WIDE = "bf16[600,40] bf16[40,328]"
ACROSS_A_CLUSTER = {
    "layer norm": Case(
        writes.post_norm, "bf16[600,72] bf16[72,512] bf16[600,512] bf16[512] bf16[512]"
    ),
    "rms": Case(lambda x, w: rms(wide(x, w)), WIDE),
    "log-softmax": Case(lambda x, w: jax.nn.log_softmax(wide(x, w)), WIDE),
    "with its statistics": Case(with_statistics, WIDE),
    "columns": Case(lambda x, w: rms(wide(x, w), 0), "bf16[264,40] bf16[40,200]"),
    "gated": Case(
        lambda x, w, v: rms(wide(x, w) * wide(x, v)), "bf16[150,40]", *["bf16[40,256]"] * 2
    ),
}


@pytest.mark.parametrize("pingpong", [False, True])
@each(ACROSS_A_CLUSTER)
def test_two_blocks_share_a_row_that_one_cannot_hold(case, pingpong):
    config = {"block_m": 64 if pingpong else 128, "pingpong": pingpong, "cluster": "n"}
    config["swap"] = case is ACROSS_A_CLUSTER["columns"]
    kernel = case.check("mosaic", config=config, outside=None, reads=()).kernel
    assert max(run for _, run in kernel.gemm.runs) > kernel.config.block_n


def other_half(x, w):
    a, b = jnp.split(wide(x, w), 2, axis=1)
    return a - b.max(1, keepdims=True)


NEAR_MISSES = {
    "another half's": Case(other_half, "bf16[70,40] bf16[40,128]"),
    "another axis's": Case(lambda x, w: (y := wide(x, w)) - y.sum(1), "bf16[64,40] bf16[40,64]"),
    "another row's": Case(lambda x, w: (y := wide(x, w)) - y.sum(1)[::-1, None], PLAIN),
    "strided": Case(lambda x, w: rms(wide(x, w).reshape(70, 8, 25), 1), PLAIN),
    "both axes": Case(lambda x, w: rms(rms(wide(x, w)), 0), PLAIN),
    "too long": Case(lambda x, w: rms(wide(x, w)), "bf16[9,40] bf16[40,600]"),
    "runs that no tile holds": Case(lambda x, w: heads(x, w, 5), PLAIN),
    "only broadcast": Case(lambda x, w: jnp.tile(wide(x, w).max(1)[:, None], (1, 3)), PLAIN),
}


@on_each_backend
@each(NEAR_MISSES)
def test_other_statistics_end_the_epilogue(case, backend):
    case.check(backend, outside=None)


@on_each_backend
def test_some_element_of_each_row_equals_its_maximum(backend):
    def is_top(x, w):
        y = jnp.tanh(x @ w) * 3
        return y == y.max(1, keepdims=True)

    outcome = harness.run(is_top, PLAIN, backend=backend)
    assert outcome.kernel.gemm.runs and outcome.result.any(1).all()


@on_each_backend
def test_a_masked_row_is_as_written(backend):
    def weights(x, w, mask):
        return jax.nn.softmax(jnp.where(mask, wide(x, w), -jnp.inf))

    mask = np.tri(70, 200, -1, dtype=bool)
    result = check(weights, PLAIN, mask, backend=backend).result
    assert np.isnan(result[0]).all() and not result[1:][~mask[1:]].any()


@harness.cross_compiles
@pytest.mark.parametrize(("backend", "width"), [("mosaic", 256), ("mosaic", 512), ("triton", 512)])
def test_the_longest_rows_compile(backend, width):
    args = harness.arrays(f"bf16[4096,512] bf16[512,{width}] bf16[4096,{width}]")
    fused = fusion.fuse(writes.post_norm, backend=backend, strict=True)
    compiled = h100.compile_for_h100(fused, *args, args[2][0], args[2][0])
    assert h100.backends(compiled) == [backend]
    assert compiled.memory_analysis().temp_size_in_bytes == 0
