"""Grouped products as kernels, against a loop over groups."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from pallas_kernels.tiling import tile_table
from tests.support import harness
from tests.support.harness import Case, arrays, each, on_each_backend

F32 = jnp.float32
EXTREME = np.iinfo(np.int32)
EXTENTS = np.int32([0, 70, 1, 0, 66, 0])  # Of 150 rows, so that some belong to no group.

CONTRACTION = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
BATCH = lax.RaggedDotDimensionNumbers((((2,), (1,)), ((0,), (0,))), [0], [])
TRANSPOSED = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])


def spans(extents, rows):
    """Each group's rows. A negative extent counts as zero, and the sum is cut at the last row."""
    ends = np.minimum(np.cumsum([0, *(max(int(e), 0) for e in extents)]), rows)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def loop_over_rows(x, w, extents):
    y = np.zeros((len(x), w.shape[2]), F32)
    for rows, weight in zip(spans(extents, len(x)), w, strict=True):
        y[rows] = x[rows].astype(F32) @ weight.astype(F32)
    return y


def loop_over_contraction(x, y, extents):
    return np.stack(
        [x[rows].T.astype(F32) @ y[rows].astype(F32) for rows in spans(extents, len(x))]
    )


def over_rows(x, w, extents):
    return lax.ragged_dot(x, w, extents, preferred_element_type=F32)


def over_contraction(x, y, extents):
    return lax.ragged_dot_general(x, y, extents, CONTRACTION, preferred_element_type=F32)


MODES = {
    "rows": (over_rows, loop_over_rows, "bf16[150,64]~4 bf16[6,64,72]~4"),
    "contraction": (over_contraction, loop_over_contraction, "bf16[150,64]~4 bf16[150,72]~4"),
}


@on_each_backend
@pytest.mark.parametrize("mode", MODES)
def test_one_kernel_serves_any_extents(backend, mode):
    fn, loop, specs = MODES[mode]
    args = arrays(specs)
    harness.assert_plan(fusion.explain(fn, *args, EXTENTS, backend=backend), backend)
    run = harness.fused(fn, backend)
    for extents in np.int32(
        [
            EXTENTS,
            [0, 0, 0, 0, 0, 0],
            [0, 0, 0, 0, 0, 150],
            [64, 64, 1, 1, 1, 19],
            [100, 100, 100, 0, 5, 0],
            [-5, 40, EXTREME.min, 30, -1, 9],
            [7, EXTREME.max, EXTREME.max, 2, EXTREME.max, 1],
        ]
    ):
        harness.assert_same(run(*args, extents), loop(*args, extents))


@on_each_backend
@pytest.mark.parametrize("mode", MODES)
def test_nan_in_empty_groups_and_unowned_rows_reaches_nothing(backend, mode):
    fn, loop, specs = MODES[mode]
    x, other = arrays(specs)
    want = loop(x, other, EXTENTS)
    x[EXTENTS.sum() :] = np.nan
    other[EXTENTS == 0 if mode == "rows" else slice(EXTENTS.sum(), None)] = np.nan
    harness.assert_same(harness.run(fn, x, other, EXTENTS, backend=backend).result, want)


@on_each_backend
def test_nan_in_one_group_stays_out_of_its_neighbours(backend):
    x, y = arrays(MODES["contraction"][2])
    x[70], y[70] = np.nan, np.inf  # The group of one row.
    result = harness.run(over_contraction, x, y, EXTENTS, backend=backend).result
    harness.assert_same(result, loop_over_contraction(x, y, EXTENTS))


@on_each_backend
def test_many_small_groups_with_narrow_extents(backend):
    x, w, extents = arrays("f16[300,16]~4 f16[40,16,8]~4 u8[40]<15")
    assert extents.sum(dtype=int) > 255
    result = harness.run(over_rows, x, w, extents, backend=backend).result
    harness.assert_same(result, loop_over_rows(x, w, extents))


def routed(x, order, w, extents):
    gate, up = jnp.split(lax.ragged_dot(x[order], w, extents), 2, axis=-1)
    return jax.nn.silu(gate) * up


def quantised(x, w, scale, extents):
    return lax.ragged_dot(x, w.astype(x.dtype) * jnp.repeat(scale, 32, axis=1), extents)


def weighted_contraction(x, weights, y, extents):
    return lax.ragged_dot_general(jax.nn.sigmoid(x), y * weights[:, None], extents, CONTRACTION) / 3


AROUND = {
    "gather_and_gate": Case(
        routed, "bf16[50,64] s32[150]<50 bf16[6,64,128]", EXTENTS, absorbs="gather slice logistic"
    ),
    "an_epilogue_sees_zeros_in_unowned_rows": Case(
        lambda x, w, b, e: jnp.cos(lax.ragged_dot_general(jnp.exp(x), w, e, TRANSPOSED)) + b,
        "f32[150,37] f32[6,21,37] f32[21]",
        EXTENTS,
        absorbs="exp cos add",
    ),
    "quantised_weights": Case(
        quantised,
        "bf16[150,128] s4[6,128,64] bf16[6,4,64]",
        EXTENTS,
        absorbs="convert_element_type mul",
    ),
    "prologues_of_a_contraction": Case(
        weighted_contraction,
        "f16[150,40] f16[150] f16[150,24]",
        EXTENTS,
        absorbs="logistic mul div",
    ),
    "a_reduction_of_each_row": Case(
        lambda x, w, e: over_rows(x, w, e).max(1),
        "bf16[150,64] bf16[6,64,72]",
        EXTENTS,
        absorbs="reduce_max",
    ),
    "ragged_batch": Case(
        lambda x, w, e: jnp.tanh(lax.ragged_dot_general(x, w, e, BATCH)),
        "f16[5,9,24] f16[5,24,16]",
        np.int32([2, 0, 3]),
        absorbs="tanh",
    ),
}


@on_each_backend
@each(AROUND)
def test_prologues_and_epilogues_of_a_grouped_product(backend, case):
    case.check(backend)


@on_each_backend
def test_a_ragged_value_with_a_scale_and_a_bias_for_each_component(backend):
    def fn(x, w, scale, bias, extents):
        return fusion.combine((fusion.partition(x, extents) @ w) * scale + bias)

    args = arrays("f16[150,64]~2 f16[6,64,24]~2 f16[6,24]~2 f16[6,24]~9", EXTENTS)
    x, w, scale, bias, _ = args
    want = loop_over_rows(x, w, EXTENTS)
    for group, rows in enumerate(spans(EXTENTS, 150)):
        want[rows] = want[rows] * scale[group] + bias[group]
    outcome = harness.run(
        fn, *args, backend=backend, absorbs="mul add", outside=None, reads=range(4)
    )
    harness.assert_same(outcome.result, want.astype(x.dtype))


@on_each_backend
def test_gradients_of_a_ragged_value(backend):
    def fn(x, w, cotangent, extents):
        _, pull = jax.vjp(lambda x, w: fusion.combine(fusion.partition(x, extents) @ w), x, w)
        return pull(cotangent)

    x, w, cotangent = arrays("f16[150,64]~2 f16[6,64,24]~2 f16[150,24]~2")
    w[EXTENTS == 0] = np.nan
    options = {"kernels": 2, "outside": None, "reads": range(3)}
    result = harness.run(fn, x, w, cotangent, EXTENTS, backend=backend, **options).result
    want = (
        loop_over_rows(cotangent, w.swapaxes(1, 2), EXTENTS),
        loop_over_contraction(x, cotangent, EXTENTS),
    )
    harness.assert_same(result, tuple(gradient.astype(x.dtype) for gradient in want))


@on_each_backend
def test_a_group_offset_leaves_the_rows_of_other_groups_zero(backend):
    def fn(x, w, extents, first):
        return fusion.combine(fusion.partition(x, extents).dot(w, group_offset=first))

    x, w = arrays("f16[150,64]~2 f16[6,64,24]~2")
    outcome = harness.run(
        fn, x, w[2:5], EXTENTS, np.int32(2), backend=backend, outside=None, reads=[0, 1]
    )
    w[[0, 1, 5]] = 0
    harness.assert_same(outcome.result, loop_over_rows(x, w, EXTENTS).astype(x.dtype))


@on_each_backend
def test_a_batch_of_ragged_values_each_with_its_own_extents(backend):
    @jax.vmap
    def fn(x, w, extents):
        return fusion.combine(fusion.partition(x, extents) @ w)

    args = arrays("f16[2,40,16]~2 f16[2,3,16,8]~2", np.int32([[10, 0, 25], [1, 38, 1]]))
    want = np.stack(list(map(loop_over_rows, *args))).astype(np.float16)
    harness.assert_same(
        harness.run(fn, *args, backend=backend, outside=None, reads=()).result, want
    )


@pytest.mark.parametrize("most_pairs", [0, 1 << 22], ids=["search", "all_pairs"])
@pytest.mark.parametrize("cumulative", [False, True])
def test_the_tile_table_gives_each_row_to_its_owner_once(cumulative, most_pairs, monkeypatch):
    monkeypatch.setattr(tile_table, "_MOST_PAIRS", most_pairs)
    rows, block, slots, rng = 50, 8, 14, np.random.default_rng(0)
    make = jax.jit(lambda given: tile_table.tile_table(given, cumulative, rows, block, slots))
    for _ in range(100):
        extents = rng.choice([0, 0, 1, 7, 8, 9, 16, 30, -3, EXTREME.max], 5).astype(np.int32)
        offsets = np.minimum(np.cumsum([rng.integers(12) * cumulative, *extents.clip(0)]), rows)
        table = np.asarray(make(offsets.astype(np.int32) if cumulative else extents))
        owners = np.searchsorted(offsets, np.arange(rows), side="right") % len(offsets)
        taken = [
            (row, owner)
            for owner, start, stop, _ in table[: table[0, 3]]
            for row in range(start, min(start + block, stop))
        ]
        assert taken == list(enumerate(owners))
        assert all(start >= stop for _, start, stop, _ in table[table[0, 3] :])


COUNTS = {
    "bincount": lambda labels: jnp.bincount(labels.ravel(), length=6),
    "add": lambda labels: jnp.ones(6, jnp.int32).at[labels].add(labels.astype(jnp.int32) % 2),
    "clip": lambda labels: jnp.zeros(6, jnp.int32).at[labels].add(1, mode="clip"),
    "segment_sum": lambda labels: jax.ops.segment_sum(jnp.ones(140, jnp.int32), labels.ravel(), 6),
}


@pytest.mark.parametrize("labels", ["s32[70,2]~9", "u8[70,2]<9"])
@pytest.mark.parametrize("count", COUNTS.values(), ids=COUNTS)
def test_counting_rows_into_a_few_groups_takes_no_atomics(count, labels):
    def routed_rows(x, w, labels):
        return lax.ragged_dot(x, w, count(labels)), count(labels)

    args = arrays("f32[150,16]~3 f32[6,16,16]~3", labels)
    run = harness.fused(routed_rows, "triton")
    assert '"stablehlo.scatter"' not in run.lower(*args).as_text()
    assert '"stablehlo.scatter"' in jax.jit(routed_rows).lower(*args).as_text()
    harness.assert_same(run(*args), harness.on_cpu(routed_rows, *args))
