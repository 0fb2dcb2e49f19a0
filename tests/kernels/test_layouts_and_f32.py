"""f32 and awkward layouts on Mosaic's fast routes: neither operand is staged by the consumers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from analysis.ir.terms import find
from pallas_kernels import backends
from pallas_kernels.mosaic.plan.routes import Route
from pallas_kernels.mosaic.plan.runs import Run
from pallas_kernels.scalar import formats
from tests.support import h100, harness
from tests.support.harness import Case, each

F32 = jnp.float32
PREPARED = {"block_m": 128, "block_n": 64, "block_k": 32, "prepare": True, "swap": False}


def routes(kernel):
    plan = backends.build(kernel.gemm, kernel.config, kernel.device).plan
    return {(x.a.route, x.b.route) for stretch in plan.stretches for x in stretch.products}


def interleaved(x, w):
    y = x @ w
    return jax.nn.silu(y[:, ::2]) * y[:, 1::2]


F32_PRODUCTS = {
    "weight along n": Case(jnp.matmul, "f32[136,72] f32[72,80]"),
    "weight along k": Case(lambda x, w: x @ w.T, "f32[136,72] f32[80,72]"),
    "both transposed": Case(lambda x, dy: x.T @ dy, "f32[72,136] f32[72,80]"),
    "prologue and epilogue": Case(
        lambda x, s, w, b: jnp.tanh((x * s) @ w + b), "f32[136,72] f32[72] f32[72,80] f32[80]"
    ),
    "batched": Case(jnp.matmul, "f32[3,40,44] f32[3,44,24]"),
    "interleaved": Case(interleaved, "f32[136,72] f32[72,96]"),
    "grouped": Case(lax.ragged_dot, "f32[150,40] f32[3,40,72]", np.int32([70, 0, 75])),
    "concatenated": Case(
        lambda a, b, w: jnp.concatenate([a, b], 1) @ w, "f32[72,32] f32[72,64] f32[96,40]"
    ),
}


@each(F32_PRODUCTS)
def test_f32_goes_through_registers_against_a_prepared_weight(case):
    kernel = case.check("mosaic", config=PREPARED).kernel
    assert routes(kernel) == {(Route.REGISTERS, Route.DIRECT)}


def in_pairs(x, w, bias):
    gate, linear = jnp.unstack((x @ w + bias).reshape(len(x), -1, 2), axis=-1)
    return jax.nn.gelu(gate) * linear


def rotated_pairs(x, w, angle):
    even, odd = (y := x @ w)[:, ::2], y[:, 1::2]
    return jnp.stack([even * angle - odd, odd * angle + even], -1).reshape(y.shape)


def experts(x, w, sizes):
    y = lax.ragged_dot(x, w, sizes)
    return y[:, 1::2] * jnp.tanh(y[:, ::2])


INTERLEAVED = {
    "by steps": Case(interleaved, "bf16[136,72] bf16[72,96]"),
    "by a reshape": Case(in_pairs, "f16[70,200] f16[200,272] f16[272]"),
    "rotated": Case(rotated_pairs, "bf16[70,64] bf16[64,160] bf16[70,80]"),
    "under a prologue": Case(lambda x, w: interleaved(x * x, w), "bf16[136,72] bf16[72,96]"),
    "of some columns": Case(lambda x, w: interleaved(x, w[:, 16:]), "bf16[70,72] bf16[72,112]"),
    "batched": Case(jax.vmap(interleaved), "bf16[3,40,64] bf16[3,64,48]"),
    "summed": Case(lambda *xs: jax.vmap(interleaved)(*xs).sum(0), "bf16[3,40,64] bf16[3,64,48]"),
    "grouped": Case(experts, "bf16[150,64] bf16[3,64,80]", np.int32([70, 0, 75])),
}


@pytest.mark.parametrize(("block_m", "block_n"), [(128, 8), (256, 32), (128, 64)])
@each(INTERLEAVED)
def test_interleaved_16_bit_halves_are_one_tile(case, block_m, block_n):
    config = {"block_m": block_m, "block_n": block_n, "block_k": 64}
    kernel = case.check("mosaic", config=config, outside="convert_element_type").kernel
    (stretch,) = backends.build(kernel.gemm, kernel.config, kernel.device).plan.stretches
    assert [product.is_interleaved for product in stretch.products] == [True]


def test_unaligned_interleaved_halves_are_read_directly_once_prepared():
    config = PREPARED | {"block_n": 32, "block_k": 64}
    outcome = harness.check(
        interleaved, "bf16[136,72] bf16[72,90]", backend="mosaic", config=config
    )
    assert routes(outcome.kernel) == {(Route.DIRECT, Route.DIRECT)}


@harness.cross_compiles
def test_a_large_f32_layer_is_planned_on_that_route_and_compiles():
    def layer(x, w, b):
        return jax.nn.gelu(x @ w + b) * 2

    args = [jax.ShapeDtypeStruct(shape, F32) for shape in [(65536, 256), (256, 512), (512,)]]
    (kernel,) = fusion.explain(layer, *args, device="h100", measure=False).fusions
    assert routes(kernel) == {(Route.REGISTERS, Route.DIRECT)}
    compiled = h100.compile_for_h100(fusion.fuse(layer, measure=False), *args)
    assert h100.backends(compiled) == ["mosaic"]
    assert compiled.memory_analysis().temp_size_in_bytes <= 1 << 20


def after_a_triangle_update(x, w, residual):
    y = jnp.einsum("cji,cd->ijd", x, w) + residual
    return y, y.argmax(-1)


TRANSPOSED = {
    "by einsum": Case(after_a_triangle_update, "bf16[64,3,128]~2 bf16[64,72]~2 bf16[128,3,72]~2"),
    "channels first": Case(
        lambda x, w: x.transpose(0, 3, 2, 1) @ w, "bf16[2,64,3,128] bf16[64,72]"
    ),
    "under a prologue": Case(
        lambda x, s, w: (jnp.swapaxes(x, 0, 2) * s) @ w, "f16[64,2,128] f16[128,2,1] f16[64,40]"
    ),
}


@each(TRANSPOSED)
def test_rows_are_taken_in_the_order_in_which_an_operand_stores_them(case):
    case.check("triton")
    kernel = case.check("mosaic", config={"block_m": 128, "block_n": 64, "swap": False}).kernel
    (stretch,) = backends.build(kernel.gemm, kernel.config, kernel.device).plan.stretches
    assert kernel.arguments.index(0) in [tile.array for tile in stretch.tiles]


@pytest.mark.parametrize("block_m", [64, 128])
@pytest.mark.parametrize("word", ["u8", "s8", "s16", "s32", "u32"])
def test_nibbles_packed_along_k_are_widened_two_at_a_time(word, block_m):
    def fn(x, words, scale):
        if word == "s8":
            codes = jnp.stack([(words << 4) >> 4, words >> 4], 1)
        else:
            shifts = jnp.arange(0, 8 * words.dtype.itemsize, 4, dtype=words.dtype)
            codes = (words[:, None] >> shifts[:, None]) & 15
        return x @ ((codes.reshape(-1, words.shape[1]).astype(x.dtype) - 8) * scale)

    specs = f"bf16[5,320]~2 {word}[{320 * 4 // int(word[1:])},144] bf16[144]~2"
    config = {"block_m": block_m, "block_n": 8, "block_k": 128, "swap": True, "pingpong": True}
    kernel = harness.check(fn, specs, backend="mosaic", config=config).kernel
    (stretch,) = backends.build(kernel.gemm, kernel.config, kernel.device).plan.stretches
    assert any(tile.codes for tile in stretch.tiles)


def by_rows(x, codes, zero, scale):
    """An [n, k] weight with an integer zero point and a scale for each group of k."""
    grouped = codes.reshape(*scale.shape, -1).astype(jnp.int8) - zero[..., None].astype(jnp.int8)
    return x @ (grouped.astype(x.dtype) * scale[..., None]).reshape(codes.shape).T


@pytest.mark.parametrize("group", [16, 32, 128])
@pytest.mark.parametrize("code", ["u4", "s4"])
def test_a_quantised_weight_stored_along_k_is_widened_in_registers(code, group):
    groups = f"[128,{256 // group}]"
    specs = f"bf16[3,256] {code}[128,256] {code}{groups} bf16{groups}"
    kernel = harness.check(by_rows, specs, backend="mosaic", config={"swap": True}).kernel
    assert routes(kernel) == {(Route.REGISTERS, Route.DIRECT)}


@pytest.mark.parametrize(
    ("scale", "group", "k", "count"),
    [("bf16", 64, 512, 4), ("f32", 64, 512, 4), ("f16", 32, 256, 8), ("bf16", 64, 448, None)],
)
def test_a_step_loads_all_of_a_rows_scales_at_once_where_they_are_aligned(scale, group, k, count):
    def fn(x, codes, zero, scale):
        return by_rows(x, codes, zero, scale.astype(x.dtype))

    groups = f"[136,{k // group}]"
    specs = f"bf16[3,{k}] u4[136,{k}] s8{groups}~7 {scale}{groups}"
    config = {"block_m": 128, "block_n": 8, "block_k": 256, "swap": True, "unit_k": 32}
    kernel = harness.check(fn, specs, backend="mosaic", config=config).kernel
    (stretch,) = backends.build(kernel.gemm, kernel.config, kernel.device).plan.stretches
    runs = find(stretch.in_unit(stretch.products[0].a, 32), Run)
    assert [run.count for run in runs] == [count] * 2 * bool(count)


@harness.on_each_backend
@pytest.mark.parametrize("wide", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("code", "difference"),
    [("uint4", "int8"), ("int4", "int4"), ("uint8", "int32"), ("int8", "int8"), ("uint8", "uint8")],
)
def test_every_code_less_every_zero_point_is_exact(code, difference, wide, backend):
    """A difference that wraps, or that the float cannot hold, must still be taken as integers."""

    def fn(x, codes, zero):
        w = (codes.astype(difference) - zero.astype(difference)).astype(wide)
        return jnp.dot(x, w, preferred_element_type=F32)

    values = np.arange(jnp.iinfo(code).min, jnp.iinfo(code).max + 1)
    values = np.resize(values, max(len(values), 64)).astype(jnp.dtype(code))
    args = np.eye(len(values), dtype=jnp.dtype(wide)), np.tile(values[:, None], len(values)), values
    harness.assert_same(harness.run(fn, *args, backend=backend).result, harness.on_cpu(fn, *args))


@harness.on_each_backend
@pytest.mark.parametrize(
    "fn",
    [lambda x, w: x @ w, lambda x, w: (2 * x) @ w.T, lambda x, w: jnp.abs(x @ w) @ w],
    ids=["plain", "prologue", "chain"],
)
def test_an_interpreted_kernel_rounds_to_tf32_beside_a_gpu(fn, backend, monkeypatch):
    monkeypatch.setattr(formats, "keeps_f32", lambda interpret: False)
    x, w = np.full((64, 64), 1 + 3 * 2.0**-12, np.float32), np.eye(64, dtype=np.float32)
    got = jax.jit(fusion.fuse(fn, backend=backend, interpret=True, strict=True))(x, w)
    np.testing.assert_array_equal(got, fn(np.full_like(x, 1 + 2.0**-10), w))
