"""Weights that a kernel reads in their stored width, as the user's own code dequantises them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from analysis import dtypes
from analysis.ir.terms import find
from benchmarks.workloads import fp8_block, int4_group, int8_channel
from pallas_kernels import backends
from pallas_kernels.mosaic.plan.routes import MatrixLoad, Route, global_loads
from tests.support import harness
from tests.support.harness import Case, arrays, check, each, on_each_backend

BF16, F16, F32 = dtypes.BF16, dtypes.F16, dtypes.F32
CODES = [dtypes.I4, dtypes.U4, dtypes.F4, dtypes.I8, dtypes.U8, dtypes.E4M3, dtypes.E5M2]


def assert_widened_in_registers(kernel):
    """Mosaic's fast path: the weight is the left operand, and comes in by matrix loads."""
    (stretch,) = backends.build(kernel.gemm, kernel.config, kernel.device).plan.stretches
    (product,) = stretch.products
    assert (product.a.route, product.b.route) == (Route.REGISTERS, Route.DIRECT), str(kernel)
    assert find(product.a.node, MatrixLoad), str(kernel)
    weight = kernel.arguments.index(1)
    assert all(load.array != weight for load in global_loads(product.a.node))


def every_pattern(dtype):
    """[256, 256] codes, with each finite bit pattern in each row and column, and the others alone.

    Zero times infinity is NaN, so each code that is not finite shows only in its own column's sum.
    """
    patterns = np.add.outer(np.arange(256), np.arange(256)) % 2 ** dtypes.bits(dtype)
    codes = patterns.astype(np.uint8).view(dtype)
    special = ~np.isfinite(codes.astype(F32))
    special[0] = False
    return np.where(special, np.zeros((), dtype), codes)


def assert_decodes(backend, dtype, wide, layout, **options):
    def fn(x, w):
        return jnp.einsum(f"mk,{layout}->mn", x, w.astype(wide), preferred_element_type=F32)

    x, w = np.eye(256, dtype=wide), every_pattern(dtype)
    with np.errstate(invalid="ignore"):
        want = np.einsum("mk,kn->mn", x.astype(F32), w.astype(F32))
    stored = w if layout == "kn" else np.ascontiguousarray(w.T)
    outcome = harness.run(fn, x, stored, backend=backend, absorbs="convert_element_type", **options)
    harness.assert_same(outcome.result, want)
    return outcome.kernel


@pytest.mark.parametrize("layout", ["kn", "nk"])
@pytest.mark.parametrize("wide", [BF16, F16], ids=str)
@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_mosaic_decodes_every_bit_pattern_in_registers(dtype, wide, layout):
    config = {"block_m": 128, "block_n": 128, "block_k": 128, "swap": True, "pingpong": True}
    assert_widened_in_registers(assert_decodes("mosaic", dtype, wide, layout, config=config))


@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_triton_decodes_every_bit_pattern(dtype):
    first = CODES.index(dtype) % 2
    for wide, layout in zip((BF16, F16), ("kn", "nk", "kn")[first:], strict=False):
        assert_decodes("triton", dtype, wide, layout)


@pytest.mark.parametrize("rows", [1, 5, 16, 33, 64])
@pytest.mark.parametrize(
    "fn, weight, scale",
    [
        (int8_channel, "s8", (1, 8192)),
        (int4_group, "s4", (32, 8192)),
        (fp8_block, "f8e4m3fn", (32, 64)),
    ],
)
def test_few_rows_are_planned_with_the_weight_in_registers(fn, weight, scale, rows):
    (code,) = (dtype for dtype in CODES if dtypes.NAMES[dtype] == weight)
    specs = map(jax.ShapeDtypeStruct, [(rows, 4096), (4096, 8192), scale], [BF16, code, BF16])
    report = fusion.explain(fn, *specs, backend="mosaic")
    harness.assert_plan(report, "mosaic", absorbs="convert_element_type mul")
    assert report.fusions[0].config.swap
    assert_widened_in_registers(report.fusions[0])


def per_group(values, k):
    return jnp.repeat(values, k // len(values), axis=0)


def zero_points(x, w, zero, scale):
    return x @ (
        (w.astype(x.dtype) - per_group(zero, len(w)).astype(x.dtype)) * per_group(scale, len(w))
    )


def transposed_groups(x, w, scale):
    w = jnp.einsum("ngk,ng->ngk", w.reshape(*scale.shape, -1).astype(x.dtype), scale)
    return x @ w.reshape(len(w), -1).T


def nibbles_in_bytes(x, packed, scale):
    codes = jnp.stack([packed & 15, packed >> 4], 1).reshape(-1, packed.shape[1])
    return x @ ((codes.astype(x.dtype) - 8) * per_group(scale, len(codes)))


def nibbles_in_words(x, packed, scale):
    codes = (packed[:, :, None] >> jnp.arange(0, 32, 4)) & 15
    return x @ (codes.reshape(len(packed), -1).astype(x.dtype) * scale)


def signed_halves(x, packed):
    return x @ jnp.concatenate([(packed << 4) >> 4, packed >> 4]).astype(x.dtype)


def looked_up(x, codes, table, scale):
    return x @ (table[codes.astype(jnp.int32)] * per_group(scale, len(codes)))


WEIGHTS = {
    "tensor_scale": Case(int8_channel, "bf16[1,256] f8e5m2[256,128] bf16[]"),
    "groups_of_32": Case(int4_group, "f16[7,256] f4e2m1fn[256,128] f16[8,128]"),
    "groups_that_no_tile_divides": Case(int4_group, "bf16[16,288] s4[288,128] bf16[3,128]"),
    "odd_extents": Case(int4_group, "bf16[3,135] s4[135,37] bf16[5,37]"),
    "an_odd_slice": Case(lambda x, w: x @ w[1:, 3:].T.astype(x.dtype), "f16[5,64] u4[20,67]"),
    "zero_points": Case(
        zero_points, "f16[16,256] u4[256,128] u4[4,128] f16[4,128]", absorbs="sub mul"
    ),
    "transposed_by_einsum": Case(transposed_groups, "bf16[16,256] s4[128,256] bf16[128,4]"),
    "nibbles_in_bytes": Case(
        nibbles_in_bytes, "bf16[8,256] u8[128,128] bf16[2,128]", absorbs="shift_right_logical"
    ),
    "nibbles_in_words": Case(
        nibbles_in_words, "f16[8,128] s32[128,16] f16[128]", outside="bitcast_convert_type"
    ),
    "signed_halves": Case(
        signed_halves, "bf16[8,256] s8[128,64]", absorbs="shift_left concatenate"
    ),
    "a_table_of_codes": Case(
        looked_up, "bf16[8,128] u4[128,128] bf16[16] bf16[2,128]", absorbs="gather"
    ),
}


@on_each_backend
@each(WEIGHTS)
def test_dequantised_weights(backend, case):
    kernel = case.check(backend).kernel
    assert "convert_element_type" in kernel.absorbed
    assert sorted(kernel.arguments) == list(range(len(arrays(*case.specs))))


def test_a_scale_holds_still_and_then_jumps():
    report = fusion.explain(
        int4_group, *arrays("bf16[8,512] s4[512,96] bf16[4,96]"), backend="triton"
    )
    advance = report.fusions[0].operand(2).advance(32)
    assert [advance.at(step) for step in range(8)] == [0, 0, 0, 96, 0, 0, 0, 96]


@on_each_backend
@pytest.mark.parametrize(
    "lhs, rhs", [("s8", "s8"), ("f8e4m3fn", "f8e4m3fn"), ("f8e5m2", "f8e4m3fn")]
)
def test_narrow_operands_meet_on_their_own_tensor_cores(backend, lhs, rhs):
    def fn(x, w, rows, columns):
        sums = jnp.dot(x, w.T, preferred_element_type=jnp.int32 if lhs == "s8" else F32)
        return (sums * rows[:, None] * columns).astype(BF16)

    specs = f"{lhs}[70,272] {rhs}[72,272] f32[70] f32[72]"
    (loop,) = check(fn, specs, backend=backend, absorbs="mul").kernel.gemm.loops
    assert [dtypes.NAMES[side[0].dtype] for side in (loop.lhs, loop.rhs)] == [lhs, rhs]


@on_each_backend
def test_an_f32_result_of_fp8_operands_is_summed_in_f32(backend):
    def fn(x, w):
        return jnp.dot(x, w.T, preferred_element_type=F32)

    gemm = check(fn, "f8e5m2[70,272] f8e4m3fn[72,272]", backend=backend).kernel.gemm
    assert gemm.operand_type == dtypes.F16


@on_each_backend
@pytest.mark.parametrize("code", ["s8", "f8e4m3fn"])
def test_the_sum_over_scaled_blocks_is_never_stored(backend, code):
    def fn(x, w, x_scale, w_scale):
        wide = jnp.int32 if code == "s8" else F32
        blocks = jnp.einsum("mgk,ngk->gmn", x, w, preferred_element_type=wide)
        return jnp.sum(blocks * x_scale.T[:, :, None] * w_scale[:, None, :], 0).astype(BF16)

    specs = f"{code}[40,3,128]~4 {code}[72,3,128]~4 f32[40,3] f32[3,72]"
    options = {"absorbs": "mul reduce_sum", "outside": "convert_element_type"}
    gemm = check(fn, specs, backend=backend, **options).kernel.gemm
    assert (gemm.b, gemm.r) == (1, 3)
    assert [result.array.shape for result in gemm.results] == [(40, 72)]


@on_each_backend
def test_casts_to_int8_saturate_before_and_after_the_product(backend):
    def fn(x, w):
        sums = lax.dot(jnp.round(x * 100).astype(jnp.int8), w, preferred_element_type=jnp.int32)
        return sums, (sums.astype(F32) / 4).astype(jnp.int8)

    x, w = arrays("f32[24,64] s8[64,32]~2")
    x[0, :4] = np.nan, np.inf, -np.inf, 1e30
    result = harness.run(fn, x, w, backend=backend, absorbs="round div").result
    harness.assert_same(result, harness.on_cpu(fn, x, w))
    assert (result[1].min(), result[1].max()) == (-128, 127)


@on_each_backend
@pytest.mark.parametrize(
    "code, tile, calibration, both",
    [
        ("int4", 64, "absmax", False),
        ("int8", None, "minmax", False),
        ("nf4", 64, "absmax", False),
        ("int8", 128, "absmax", True),
    ],
)
def test_what_qwix_emits(backend, code, tile, calibration, both):
    qwix = pytest.importorskip("qwix")

    def quantise(x, k):
        return qwix.quantize(
            x,
            code if code == "nf4" else jnp.dtype(code),
            channelwise_axes=[1 - k],
            tiled_axes={k: tile} if tile else {},
            calibration_method=calibration,
        )

    def fn(x, w):
        return qwix.dot_general(x, w, (((1,), (0,)), ((), ())))

    args = harness.on_cpu(
        lambda x, w: (quantise(x, 1) if both else x, quantise(w, 0)),
        *arrays("bf16[16,256] bf16[256,128]"),
    )
    leaves = jax.tree.leaves(args)
    codes = [i for i, leaf in enumerate(leaves) if leaf.shape == (256, 128)]
    kernel = check(fn, *args, backend=backend, absorbs="mul", outside=None, reads=codes).kernel
    assert max(result.array.size for result in kernel.gemm.results) == 16 * 128


def test_e4m3_goes_to_xla_on_ampere():
    args = arrays("bf16[16,256] f8e4m3fn[256,256] bf16[2,2]")
    report = fusion.explain(fp8_block, *args, backend="triton", device="a100")
    (reason,) = report.declined
    assert not report.fusions and "float8_e4m3fn" in reason.why and "8.0" in reason.why
    args = arrays("bf16[16,256] s8[256,256] bf16[2,2]")
    harness.assert_plan(fusion.explain(fp8_block, *args, backend="triton", device="a100"), "triton")
