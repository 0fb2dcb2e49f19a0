"""Each shortcut fires where it pays and nowhere else, and saves what it should."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis.idioms.shortcuts import driver, ranking, sharing
from analysis.program.graph import Graph, evaluate
from fusion.primitives.grouped import grouped_dot
from tests.support import h100, harness
from tests.support.shortcuts import (
    BF16,
    F32,
    FEW_TERMS,
    FUSED,
    GROUPED,
    JOINED,
    LOOKUP,
    ONE_PRODUCT,
    RANKED,
    SELECTED,
    assert_taken,
    bags,
    look_up,
    outer,
    picked,
    squares_by_dot,
    top,
)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, F32)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, BF16)


def s32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


# The effect, the function, its arguments, and the most MiB of temporary memory on an H100.
LARGE = {
    "diagonal": (SELECTED, lambda a, b: jnp.diag(a @ b), [f32(6000, 24), f32(24, 6000)], 1),
    "last_token": (
        SELECTED,
        lambda x, w: (x @ w)[:, -1],
        [bf16(8, 2048, 512), bf16(512, 8192)],
        34,
    ),
    "retrieval": (
        RANKED,
        top(lambda x, y: jnp.dot(x, y.T, preferred_element_type=F32), 10),
        [bf16(1024, 384), bf16(1000003, 384)],
        80,
    ),
    "one_hot": (LOOKUP, look_up, [bf16(20000, 256), s32(16384)], 1),
    "picked": (GROUPED, picked, [bf16(2048, 512), bf16(8, 512, 768), s32(2048)], 16),
    "fisher": (ONE_PRODUCT, lambda x, y: (outer(x, y) ** 2).sum(0), [f32(1024, 1024)] * 2, 48),
    "bags": (FUSED, bags, [f32(100000, 256), s32(65536, 16), f32(65536, 16)], 16),
    "kernel_matrix": (
        FEW_TERMS,
        lambda x, y, v: jnp.exp(-jnp.abs(x[:, None] - y).sum(-1)) @ v,
        [f32(30000, 4), f32(20000, 4), f32(20000)],
        16,
    ),
    "adapters": (
        JOINED,
        lambda x, *downs: [jnp.tanh(x @ a) for a in downs],
        [bf16(16384, 2048), *[bf16(2048, 16)] * 3],
        4,
    ),
    "long_bags": (FUSED, bags, [bf16(100000, 256), s32(8192, 200), bf16(8192, 200)], 16),
}


@harness.cross_compiles
@pytest.mark.parametrize(
    "name", ["one_hot", *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE if n != "one_hot")]
)
def test_a_shortcut_is_reported_and_takes_effect(name):
    effect, fn, args, mebibytes = LARGE[name]
    report = fusion.explain(fn, *args)
    assert_taken(report.shortcuts, effect)
    assert effect in str(report) and effect in str(report.to_dict())
    compiled = h100.compile_for_h100(fusion.fuse(fn), *args)
    assert compiled.memory_analysis().temp_size_in_bytes <= mebibytes << 20


def gaussians(x, y):
    return jnp.exp(-((x[:, None] - y) ** 2).sum(-1))


GENERATED = {
    "from_the_left": lambda x, y, v: v @ gaussians(x, y),
    "transposed": lambda x, y, v: gaussians(x, y).T @ v,
    "spelt_twice": lambda x, y, v: gaussians(x, y) @ jnp.tanh(gaussians(x, y) @ v),
    "a_middle_axis": lambda x, y, v: jnp.einsum("ijd,j->id", jnp.tanh(x[:, None] + y), v),
    "by_dot": lambda x, y, v: jnp.exp(-squares_by_dot(x, y)) @ v,
    "dots_alone": lambda x, y, v: jnp.exp(-squares_by_dot(x, y)).sum(1),
}


@harness.cross_compiles
@pytest.mark.slow
@pytest.mark.parametrize("fn", GENERATED.values(), ids=GENERATED)
def test_a_generated_matrix_is_not_stored_however_it_is_summed(fn):
    compiled = h100.compile_for_h100(fusion.fuse(fn), f32(16384, 3), f32(16384, 3), f32(16384))
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 << 20


def pooled(w, head, x):
    return jnp.square(jnp.tanh(x @ w).mean(1) @ head).astype(F32).sum()


NO_GAIN = {
    "top_of_few": (top(jnp.matmul, 8), [bf16(8192, 2048), bf16(2048, 256)]),
    "wide_products": (lambda x, a, b: (x @ a, x @ b), [bf16(4096, 2048), *[bf16(2048, 256)] * 2]),
    "large_results": (
        lambda table, *queries: [(q @ table.T).max(1) for q in queries],
        [bf16(1000000, 512), *[bf16(48, 512)] * 2],
    ),
    "microbatches": (
        lambda w, head, *xs: [jax.grad(pooled)(w, head, x) for x in xs],
        [bf16(2048, 2048), bf16(2048, 2048), *[bf16(8, 2048, 2048)] * 3],
    ),
    "a_small_array": (lambda x, a, b: (x @ a, x @ b), [bf16(256, 2048), *[bf16(2048, 8)] * 2]),
    "most_columns": (lambda x, w: (x @ w)[:, :3000], [bf16(4096, 512), bf16(512, 4096)]),
    "a_copy_of_half_a_weight": (lambda x, w: (x @ w)[:, ::2], [bf16(8, 4096), bf16(4096, 4096)]),
    "many_pairs": (lambda x, i: (x @ x.T)[i, i[::-1]], [bf16(1024, 512), s32(500000)]),
    "full_tiles": (lambda x, w, i: x @ w[i], [bf16(64, 256, 1024), bf16(4, 1024, 1024), s32(64)]),
}


@pytest.mark.parametrize("fn, args", NO_GAIN.values(), ids=NO_GAIN)
def test_no_shortcut_is_taken_for_no_gain(fn, args):
    graph = Graph(jax.make_jaxpr(fn)(*args))
    assert not driver.take(graph, [*driver.saving_work(grouped_dot), *driver.SAVING_MEMORY])
    assert not sharing.join_thin_products(graph)


@harness.cross_compiles
@pytest.mark.slow
def test_xla_still_needs_help_to_sum_a_gather_in_place():
    args = f32(100000, 512), s32(131072, 32), f32(131072, 32)
    compiled = h100.compile_for_h100(
        lambda table, rows, w: (jnp.take(table, rows, 0) * w[..., None]).sum(1), *args
    )
    assert compiled.memory_analysis().temp_size_in_bytes >= 131072 * 32 * 512 * 4


def test_a_back_end_asked_for_by_name_runs_the_product():
    report = fusion.explain(look_up, bf16(200, 64), s32(32), backend="triton")
    assert len(report.fusions) == 1 and not report.shortcuts


def test_picked_matrices_go_through_a_grouped_kernel():
    args = harness.arrays("bf16[256,256]~2 bf16[8,256,512]~2 s32[256]<8")
    lowered = jax.jit(fusion.fuse(picked, interpret=not harness.ON_GPU)).lower(*args)
    assert len(harness.kernels(lowered)) == 1
    x, w, which = (np.asarray(a, np.float32) for a in args)
    want = np.stack([row @ w[int(i)] for row, i in zip(x, which, strict=True)])
    harness.assert_same(lowered.compile()(*args), want.astype(BF16))


@pytest.mark.parametrize("backend", ["triton", pytest.param("mosaic", marks=pytest.mark.slow)])
def test_the_maxima_of_a_top_k_come_from_a_kernel(backend):
    args = harness.arrays("bf16[70,32]~2 bf16[515,32]~2")
    fn = top(lambda x, y: -(jnp.dot(x, y.T, preferred_element_type=F32) + 0.5), 10)
    graph = Graph(jax.make_jaxpr(fn)(*args))
    with mock.patch.object(ranking, "LEAST_GAIN", 0):
        assert_taken(driver.take(graph, driver.saving_work(grouped_dot)), RANKED)
    driver.take(graph, driver.SAVING_MEMORY)

    def shortened(*arrays):
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)

    (kernel,) = fusion.explain(shortened, *args, backend=backend).fusions
    assert "reduce_max" in str(kernel.absorbed)
    fused = fusion.fuse(shortened, backend=backend, interpret=not harness.ON_GPU, strict=True)
    for got, want in zip(fused(*args), fn(*args), strict=True):
        np.testing.assert_array_equal(got, want)
