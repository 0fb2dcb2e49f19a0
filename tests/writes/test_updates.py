"""A product that is set in, or added to, part of another array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from benchmarks.workloads import writes
from tests.support import h100, harness
from tests.support.harness import Case, check, each, on_each_backend

F32 = jnp.float32
HOSTILE = np.int32([3, -1, 40, 2**31 - 1, -41, 0, -(2**31), 39, 3, 3, 7, -40] * 6)


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def placed(x, w, cache, row, column):
    return lax.dynamic_update_slice(cache, jax.nn.relu(x @ w), (row, column))


def each_at_its_own(x, w, cache, starts):
    return jax.vmap(lambda c, y, s: lax.dynamic_update_slice(c, y, (s, 0)))(cache, x @ w, starts)


def setting(**options):
    return lambda x, w, table, rows: table.at[rows].set(x @ w, **options)


def both_halves(x, w, keys, values, at):
    k, v = jnp.split((x @ w).reshape(len(x), 4, 32), 2, axis=1)
    where = jnp.arange(len(x)), at
    return keys.at[where].set(k), values.at[where].set(v), k.sum(1)


SETS = {
    **{
        f"slice at {row}, {column}": Case(
            placed, "bf16[70,40] bf16[40,64] bf16[100,128]", np.int32(row), np.int32(column)
        )
        for row, column in [(7, 3), (1000, -1000), (-5, 64)]
    },
    "fixed slice": Case(
        lambda x, w, c: c.at[8:78, 64:].set(x @ w), "bf16[70,40] bf16[40,64] bf16[100,128]"
    ),
    "vmap": Case(each_at_its_own, "bf16[3,5,40] bf16[40,64] bf16[3,20,64]", np.int32([2, 99, -3])),
    "repeated rows": Case(setting(), "bf16[72,40] bf16[40,64] bf16[40,64]", HOSTILE),
    "clipped rows": Case(setting(mode="clip"), "f32[72,40] f32[40,24] f32[40,24]", HOSTILE),
    "many repeated rows": Case(setting(), "bf16[2100,16] bf16[16,8] bf16[90,8] s32[2100]~100"),
    "unique rows": Case(
        setting(unique_indices=True), "bf16[3,40] bf16[40,72] bf16[9,72]", np.uint8([8, 200, 1])
    ),
    "columns": Case(
        lambda x, w, table, at: table.at[:, at].set(x @ w),
        "bf16[24,40] bf16[40,72] bf16[24,40]",
        HOSTILE,
    ),
    "two caches": Case(
        both_halves,
        "bf16[5,40] bf16[40,128] bf16[5,9,2,32] bf16[5,9,2,32]",
        np.int32([8, 0, 9, -1, 4]),
    ),
    "into its own operand": Case(
        lambda x, w, start: lax.dynamic_update_slice(x, x[:70] @ w, (start, 0)),
        "bf16[200,64] bf16[64,64]",
        np.int32(33),
    ),
    "an array that is still needed": Case(
        lambda x, w, c: (lax.dynamic_update_slice(c, x @ w, (2, 0)), c * 2),
        "bf16[8,40] bf16[40,64] bf16[20,64]",
    ),
    "grouped": Case(
        lambda x, w, sizes, table, rows: table.at[rows].set(lax.ragged_dot(x, w, sizes)),
        "bf16[72,40] bf16[3,40,64]",
        np.int32([30, 0, 35]),
        "bf16[40,64]",
        HOSTILE,
    ),
}


def summing(count, **options):
    return lambda x, w, keys: jax.ops.segment_sum(wide(x, w), keys, count, **options)


def combined(x, w, sizes, gates, tokens):
    y = lax.ragged_dot(x, w, sizes, preferred_element_type=F32) * gates[:, None]
    return jnp.zeros((40, y.shape[1])).at[tokens].add(y)


SUMS = {
    "hostile keys": Case(summing(40), "bf16[72,40] bf16[40,64]", HOSTILE),
    "sorted keys": Case(
        summing(9, indices_are_sorted=True),
        "bf16[300,40] bf16[40,128]",
        np.sort(np.random.default_rng(0).integers(-1, 11, 300)).astype(np.int32),
    ),
    "narrow rows": Case(summing(40), "f16[72,40] f16[40,5]", HOSTILE),
    "clipped keys": Case(
        lambda x, w, t, keys: t.at[keys].add(wide(x, w), mode="clip"),
        "bf16[72,40] bf16[40,96] f32[40,96]",
        HOSTILE,
    ),
    "subtracted": Case(
        lambda x, w, t, keys: t.at[keys].subtract(wide(x, w)),
        "bf16[72,40] bf16[40,96] f32[40,96]",
        HOSTILE,
    ),
    "16 bits": Case(
        lambda x, w, t, keys: t.at[keys].add(x @ w), "bf16[72,40] bf16[40,64] bf16[40,64]", HOSTILE
    ),
    "integers": Case(
        lambda x, w, keys: jax.ops.segment_sum(
            jnp.dot(x, w, preferred_element_type=jnp.int32), keys, 40
        ),
        "s8[72,64] s8[64,64]",
        HOSTILE,
    ),
    "a key for each element": Case(
        lambda x, w, keys: jnp.zeros(50).at[keys].add(wide(x, w)),
        "bf16[72,40] bf16[40,64] s32[72,64]~60",
    ),
    "one key for all": Case(
        lambda x, w: jax.ops.segment_sum(wide(x, w), jnp.zeros(len(x), int), 2),
        "bf16[72,40] bf16[40,64]",
    ),
    "grouped": Case(
        combined, "bf16[72,40] bf16[3,40,64]", np.int32([30, 0, 35]), "f32[72]", HOSTILE
    ),
    "messages": Case(writes.message_sum, *writes.WORKLOADS["message_sum"].args("small")),
}


@on_each_backend
@each(SETS)
def test_a_product_is_set_in_place(case, backend):
    kernel = case.check(backend, outside=None, reads=()).kernel
    assert kernel.gemm.updates and not kernel.uses_atomics
    assert "in place" in str(kernel)


@on_each_backend
@each(SUMS)
def test_a_product_is_summed_by_key(case, backend):
    kernel = case.check(backend, absorbs="scatter-add", outside=None, reads=()).kernel
    assert kernel.uses_atomics and "with atomics" in str(kernel)


@pytest.mark.parametrize("block_m", [64, 128, 256])
@pytest.mark.parametrize("keys", ["hostile keys", "sorted keys"])
def test_rows_of_one_key_are_merged_in_any_tiling(keys, block_m):
    tile = {"block_m": block_m, "block_n": 64, "pingpong": block_m == 64, "swap": False}
    SUMS[keys].check("mosaic", config=tile, outside=None, reads=())


@on_each_backend
def test_a_dropped_row_adds_no_nan(backend):
    x, w = harness.arrays("bf16[72,40] bf16[40,64]")
    x[(HOSTILE < 0) | (HOSTILE >= 40)] = np.nan
    outcome = check(summing(40), x, w, HOSTILE, backend=backend, outside=None, reads=())
    assert np.isfinite(outcome.result).all()


def test_no_atomics_where_xla_would_use_none(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    args = harness.arrays("bf16[72,40] bf16[40,64]", HOSTILE)
    (kernel,) = fusion.explain(summing(40), *args, backend="triton").fusions
    assert not kernel.uses_atomics
    assert "repeatable" in str(kernel)


@on_each_backend
def test_windows_that_may_overlap_are_left_to_xla(backend):
    def overlapping(x, w, table, starts):
        dims = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter(table, starts, x @ w, dims)

    args = "bf16[3,40] bf16[40,8] bf16[20]", np.int32([[0], [12], [4]])
    kernel = check(overlapping, *args, backend=backend, outside=None).kernel
    assert not kernel.gemm.updates and "overlap" in str(kernel)


@harness.cross_compiles
@on_each_backend
@pytest.mark.parametrize("name", ["cache_write", "message_sum"])
def test_updates_compile_and_take_no_memory(name, backend):
    workload, donated = writes.WORKLOADS[name], writes.DONATED.get(name, ())
    fused = fusion.fuse(workload.fn, backend=backend, strict=True)
    compiled = h100.compile_for_h100(fused, *jax.eval_shape(workload.args), donated=donated)
    assert backend in h100.backends(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20
