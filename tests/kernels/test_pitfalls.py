"""Programs that other GEMM fusers have got wrong, through the kernels."""

import jax
import numpy as np
import pytest

import fusion
from tests.support import h100, harness
from tests.support.harness import ON_GPU, on_each_backend
from tests.support.pitfalls import CASES, LARGE_SHAPES

# What each program must absorb for its trap to be inside a kernel at all.
PLANS = {
    "unit_broadcast_along_k": {"absorbs": "broadcast_in_dim"},
    "reshaped_broadcast_in_epilogue": {"absorbs": "reshape mul add"},
    "nested_concat_mask": {
        "absorbs": "concatenate select_n",
        "outside": "reduce_sum",
        "reads": range(5),
    },
    "bool_lhs_batch_over_65535": {"absorbs": "convert_element_type"},
    "int4_rank3_odd_extents": {"absorbs": "convert_element_type"},
    "k_tail_next_to_nan": {"absorbs": "slice"},
    "prologue_nonzero_at_zero": {"absorbs": "logistic log"},
    "explicit_narrowing_in_epilogue": {"absorbs": "convert_element_type sub"},
    "split_k_half_precision": {"absorbs": "convert_element_type", "config": {"split_k": 8}},
    "int8_accumulates_in_int32": {},
    "gathered_row_offset": {"absorbs": "gather"},
    "ragged_empty_group_grads": {"kernels": 2},
    "ragged_rows_past_last_group": {"kernels": 2},
    "dsplit_negative_index": {"absorbs": "slice"},
}


@on_each_backend
@pytest.mark.parametrize("name", PLANS)
def test_a_trap_inside_a_kernel(name, backend):
    fn, make_args = CASES[name]
    args = make_args()
    if name == "bool_lhs_batch_over_65535" and not ON_GPU:
        # An interpreter takes one tile at a time, and has no limit on its grid to run into.
        compiled = h100.compile_for_h100(fusion.fuse(fn, backend=backend, strict=True), *args)
        assert h100.backends(compiled) == [backend]
        args = [x[:20] for x in args]
    result = harness.check(fn, *args, backend=backend, **PLANS[name]).result
    if name == "explicit_narrowing_in_epilogue":
        y = np.asarray(args[0]) @ np.asarray(args[1])
        harness.assert_same(result, y - y.astype("bfloat16").astype(y.dtype))
    if name == "ragged_empty_group_grads":
        assert not result[1][np.asarray(args[2]) == 0].any()
    if name == "ragged_rows_past_last_group":
        assert not any(rows[31:].any() for rows in result)


@on_each_backend
@pytest.mark.parametrize("name", sorted(CASES.keys() - PLANS.keys()))
def test_a_trap_with_products_that_no_emitter_takes(name, backend):
    fn, make_args = CASES[name]
    args = make_args()
    assert backend in {f.backend for f in fusion.explain(fn, *args, backend=backend).fusions}
    lowered = jax.jit(fusion.fuse(fn, backend=backend, interpret=not ON_GPU)).lower(*args)
    assert harness.kernels(lowered)
    harness.assert_right(fn, args, lowered.compile()(*args))


@harness.cross_compiles
@on_each_backend
def test_a_table_past_32_bits_gets_64_bit_offsets(backend):
    fn, specs = CASES["gathered_row_offset"][0], LARGE_SHAPES["gathered_row_offset"]
    report = fusion.explain(fn, *specs, backend=backend)
    harness.assert_plan(report, "triton", absorbs="gather")
    assert "int64" in report.fusions[0].emit()
    compiled = h100.compile_for_h100(fusion.fuse(fn, backend=backend, strict=True), *specs)
    assert h100.backends(compiled) == ["triton"]
