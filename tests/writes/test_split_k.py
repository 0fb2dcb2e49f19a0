"""Blocks may share k under any epilogue, and for any operands."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusion
from benchmarks.workloads import swiglu, writes
from tests.support import h100, harness
from tests.support.harness import Case, each, on_each_backend

F32 = jnp.float32
PLAIN = "bf16[5,520] bf16[520,72]"
SIZES = np.int32([30, 0, 35])
SPLIT = {"block_m": 64, "block_n": 32, "block_k": 64, "stages": 3, "split_k": 3}
BY_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


CASES = {
    "activation": Case(writes.thin_gelu, PLAIN, "bf16[72]"),
    "gated": Case(swiglu, "bf16[5,520] bf16[520,128]"),
    "reductions": Case(
        lambda x, w: ((y := wide(x, w)).argmax(1), y.sum(0)), "bf16[5,520]~2 bf16[520,72]~2"
    ),
    "norm": Case(lambda x, w: jax.nn.standardize(wide(x, w)), PLAIN),
    "by key": Case(lambda x, w, k: jax.ops.segment_sum(wide(x, w), k, 3), PLAIN, "s32[5]~3"),
    "in place": Case(lambda x, w, c: c.at[2:7].set(x @ w), PLAIN, "bf16[9,72]"),
    "integers": Case(
        lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.int32) >> 4, "s8[5,520] s8[520,72]"
    ),
    "concatenated": Case(
        lambda a, b, w: jnp.concatenate([a, b], 1) @ w, "bf16[5,456] bf16[5,64] bf16[520,72]"
    ),
    "ragged rows": Case(lax.ragged_dot, "bf16[70,320] bf16[3,320,40]", SIZES),
    "ragged rows, activated": Case(
        lambda *xs: jnp.cos(lax.ragged_dot(*xs)), "bf16[70,320] bf16[3,320,40]", SIZES
    ),
    "ragged k": Case(
        lambda *xs: lax.ragged_dot_general(*xs, BY_ROWS), "bf16[700,24] bf16[700,40]", SIZES * 10
    ),
    "ragged k, activated": Case(
        lambda *xs: jnp.cos(lax.ragged_dot_general(*xs, BY_ROWS)),
        "bf16[700,24] bf16[700,40]",
        SIZES * 10,
    ),
}


@on_each_backend
@each(CASES)
def test_blocks_share_k(case, backend):
    config = SPLIT | ({"pingpong": True} if backend == "mosaic" else {})
    assert case.check(backend, config=config, outside=None, reads=()).kernel.config.split_k == 3


@harness.cross_compiles
@on_each_backend
def test_few_tiles_and_a_long_k_are_split(backend):
    workload = writes.WORKLOADS["thin_gelu"]
    fused = fusion.fuse(workload.fn, backend=backend, strict=True)
    compiled = h100.compile_for_h100(fused, *jax.eval_shape(workload.args))
    assert h100.backends(compiled) == [backend] * 2


@on_each_backend
def test_an_infinite_scale_meets_the_whole_sum(backend):
    def scaled(x, w, scale):
        return jnp.dot(x, w, preferred_element_type=jnp.float32) * scale

    x = jnp.ones((8, 512), jnp.bfloat16).at[:, 384:].set(-2)
    args = x, jnp.ones((512, 64), jnp.bfloat16), jnp.float32(jnp.inf)
    config = {"block_k": 64, "split_k": 2}
    assert (harness.run(scaled, *args, backend=backend, config=config).result == jnp.inf).all()
