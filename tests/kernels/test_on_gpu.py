"""What only a GPU can show: arrays past 32 bits, repeatable results, and safe memory accesses.

    compute-sanitizer --tool memcheck python -m pytest tests/kernels/test_on_gpu.py -k hostile

Without a GPU the hostile tests are interpreted, and the others run small or are skipped.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from benchmarks.workloads import int4_group
from tests.kernels.test_grouped import (
    loop_over_contraction,
    loop_over_rows,
    over_contraction,
    over_rows,
)
from tests.support import harness
from tests.support.harness import ON_GPU, arrays, on_each_backend

BF16, F32 = jnp.bfloat16, jnp.float32
LOW, HIGH = np.iinfo(np.int32).min, np.iinfo(np.int32).max

# An array of ROWS by WIDTH has more than 2**31 elements, and its last tile is partial.
ROWS, WIDTH = (2**21 + 77, 1024) if ON_GPU else (77, 64)


def pattern(rows, width, xp):
    """Small whole numbers. Rows that a wrapped address could confuse are different."""
    row, column = xp.asarray(rows)[:, None], xp.arange(width)
    return (((row % 251) * (column % 13 + 1) + row // 251 + column) % 7 - 3).astype(BF16)


def on_device(count, width):
    return jax.jit(lambda: pattern(jnp.arange(count), width, jnp))()


def far_rows(count):
    """Some rows at the start, on both sides of the 2**31st element, and at the very end."""
    return np.r_[0:3, count - 80 : count].clip(0)


def run_large(fn, *args, backend):
    """Mosaic indexes with 32 bits, so such a product goes to Triton whichever is asked for."""
    report = fusion.explain(fn, *args, backend=backend)
    harness.assert_plan(report, "triton" if ON_GPU else backend)
    return harness.fused(fn, backend)(*args)


def dot(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def exact(x, w):
    return x.astype(F32) @ w.astype(F32)


def test_an_operand_past_32_bits():
    (w,), rows = arrays(f"bf16[{WIDTH},16]~3"), far_rows(ROWS)
    y = run_large(dot, on_device(ROWS, WIDTH), w, backend="mosaic")
    harness.assert_same(y[rows], exact(pattern(rows, WIDTH, np), w))


def test_a_contraction_whose_pointer_travels_past_32_bits():
    rows = far_rows(ROWS)[3:]
    (tail,) = arrays(f"bf16[16,{len(rows)}]~3")
    x = np.zeros((16, ROWS), BF16)
    x[:, rows] = tail
    y = run_large(dot, x, on_device(ROWS, WIDTH), backend="triton")
    harness.assert_same(y, exact(x[:, np.unique(rows)], pattern(np.unique(rows), WIDTH, np)))


def test_a_gathered_table_past_32_bits():
    (w,), rows = arrays(f"bf16[{WIDTH},16]~3"), np.int32([*far_rows(ROWS), HIGH, -1])
    y = run_large(lambda x, i, w: dot(x[i], w), on_device(ROWS, WIDTH), rows, w, backend="triton")
    rows[-2:] = ROWS - 1
    harness.assert_same(y, exact(pattern(rows, WIDTH, np), w))


def test_a_result_past_32_bits():
    (w,), rows = arrays(f"bf16[16,{WIDTH}]~3"), far_rows(ROWS)
    y = run_large(jnp.matmul, on_device(ROWS, 16), w, backend="triton")
    harness.assert_same(y[rows], exact(pattern(rows, 16, np), w).astype(BF16))


@on_each_backend
def test_a_search_whose_product_would_not_fit_in_memory(backend):
    def search(x, centres, norms):
        distances = norms - 2 * dot(x, centres.T)
        return distances.min(1), distances.argmin(1)

    m, n = (2**20 + 5, 2**15 + 3) if ON_GPU else (90, 131)  # 137 GB of f32.
    centres, owners = arrays(f"bf16[{n},64]~3 s32[{m}]<{n}")
    owners[-1] = n - 1
    norms = np.square(centres.astype(F32)).sum(1)
    options = {"backend": backend, "absorbs": "reduce_min argmin"}
    result = harness.run(search, centres[owners], centres, norms, **options).result
    harness.assert_same(result, (-norms[owners], owners))  # Each point is one of the centres.


def statistics(x, w):
    y = dot(x, w)
    return y.sum(0), y.sum(), jax.nn.logsumexp(y, 1)


EXTENTS = np.int32([700, 0, 3, 1200, 129, 2000])
REPEATED = {
    "split_k": (dot, ["bf16[16,16384] bf16[16384,512]"], {"split_k": 16}),
    "quantised_split_k": (int4_group, ["bf16[8,8192] s4[8192,1024] bf16[64,1024]"], {"split_k": 8}),
    "grouped": (over_rows, ["bf16[4096,512] bf16[6,512,1024]", EXTENTS], None),
    "grouped_contraction": (over_contraction, ["bf16[4096,512] bf16[4096,1024]", EXTENTS], None),
    "reducing": (statistics, ["bf16[2000,256] bf16[256,5003]"], None),
}


@pytest.mark.skipif(not ON_GPU, reason="an interpreter runs blocks in one order")
@on_each_backend
@pytest.mark.parametrize("fn, specs, config", REPEATED.values(), ids=REPEATED)
def test_a_hundred_runs_agree_bit_for_bit(backend, fn, specs, config):
    def raw(result):
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(result)]

    args, run = jax.device_put(arrays(*specs)), harness.fused(fn, backend)
    with harness.forcing(config):
        harness.assert_plan(fusion.explain(fn, *args, backend=backend), backend, outside=None)
        first = run(*args)
    assert all(
        np.isfinite(np.asarray(x, F32)).all() and np.asarray(x, F32).any()
        for x in jax.tree.leaves(first)
    )
    expected = raw(first)
    assert sum(raw(run(*args)) != expected for _ in range(99)) == 0


INDICES = np.int32([LOW, HIGH, -1, -38, -37, 36, 37, 2**24, -(2**24), 2**30, 0, 5, HIGH - 1])


def gathered(x, rows, w):
    return dot(x[rows], w)


def picked(x, w, labels):
    return jnp.take_along_axis(dot(x, w), labels[:, None], 1)


def sliced(x, w, starts):
    return dot(
        lax.dynamic_slice(x, starts[:2], (9, 40)), lax.dynamic_slice(w, starts[2:], (40, 16))
    )


def looked_up(x, codes, table, bias, rows):
    return dot(x, table[codes]) + bias[rows]


HOSTILE = {
    "gather": (gathered, ["bf16[37,72]~3", INDICES, "bf16[72,24]~3"], {}),
    "unaligned_split_k": (
        gathered,
        ["bf16[37,203]~3", INDICES, "bf16[203,19]~3"],
        {"config": {"split_k": 3}},
    ),
    "dynamic_slice": (sliced, ["bf16[37,67]~3 bf16[50,21]~3", np.int32([HIGH, LOW, 11, HIGH])], {}),
    "table_and_epilogue": (
        looked_up,
        ["bf16[13,35]~3 s8[35,21] bf16[16]~3 f32[37,21]~3", INDICES],
        {},
    ),
    "labels": (
        picked,
        ["bf16[13,24]~3 bf16[24,37]~3", INDICES],
        {"outside": None, "reads": range(3)},
    ),
}


@on_each_backend
@pytest.mark.parametrize("fn, specs, options", HOSTILE.values(), ids=HOSTILE)
def test_hostile_indices(backend, fn, specs, options):
    args = arrays(*specs)
    result = harness.run(fn, *args, backend=backend, **options).result
    harness.assert_same(result, harness.on_cpu(fn, *args))


@on_each_backend
@pytest.mark.parametrize("mode", ["rows", "contraction"])
def test_hostile_extents(backend, mode):
    product, loop, spec = {
        "rows": (over_rows, loop_over_rows, "bf16[4,72,24]~3"),
        "contraction": (over_contraction, loop_over_contraction, "bf16[13,24]~3"),
    }[mode]

    def fn(x, rows, other, extents):
        return product(x[rows], other, extents)

    x, other = arrays("bf16[37,72]~3", spec)
    report = fusion.explain(fn, x, INDICES, other, INDICES[:4], backend=backend)
    harness.assert_plan(report, backend, absorbs="gather")
    run, rows = harness.fused(fn, backend), harness.on_cpu(lambda x, i: x[i], x, INDICES)
    for extents in np.int32([[HIGH] * 4, [LOW] * 4, [-1, 5, HIGH, 1], [0, 12, LOW, 2**30]]):
        harness.assert_same(run(x, INDICES, other, extents), loop(rows, other, extents))


PROFILERS = """
import sys, jax, fusion
from jax.experimental.mosaic.gpu import profiler
if sys.argv[1] == "without":
    fusion.compat.forget_dropped_records = lambda: None
x = jax.numpy.ones((256, 256))
for _ in range(2):
    assert fusion.benchmark(jax.numpy.copy, x).plain.seconds > 0  # It is a copy, and no kernel.
    assert profiler.measure(jax.numpy.sin)(x)[1] > 0
"""


@pytest.mark.skipif(not ON_GPU, reason="only a GPU has these profilers")
@pytest.mark.parametrize("workaround", ["with", "without"])
def test_mosaics_profiler_survives_the_stopwatch_only_with_the_workaround(workaround):
    done = subprocess.run([sys.executable, "-c", PROFILERS, workaround], capture_output=True)
    assert (done.returncode == 0) == (workaround == "with"), done.stderr
    assert (b"records were dropped" in done.stderr) == (workaround == "without")
