"""Broadcasts and their relatives around a product, in each type and precision."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import fusion
from analysis import Fragment, dtypes
from analysis.ir import pointers
from fusion import oracle
from pallas_kernels import backends
from tests.support import harness
from tests.support.harness import ON_GPU, Case, arrays, check, each, on_each_backend

BF16, F32 = jnp.bfloat16, jnp.float32
Algorithm = lax.DotAlgorithmPreset


def tall(a, rows):
    """[n] -> [1,n] -> [1,rows,n] -> [rows,n]."""
    return lax.broadcast_in_dim(a.reshape(1, -1), (1, rows, a.size), (0, 2)).reshape(rows, -1)


def over_rows(a, b):
    return lax.dot_general(a, b, (((0,), (1,)), ((), ())))


@on_each_backend
def test_a_pointer_does_not_move_along_a_broadcast_k(backend):
    def fn(a, b):
        return over_rows(tall(a, 4000), b)

    absorbs = "reshape broadcast_in_dim"
    kernel = check(fn, "f16[2] f16[3,4000]", backend=backend, absorbs=absorbs).kernel
    a, b, block_k = kernel.operand(0), kernel.operand(1), kernel.config.block_k
    assert a.strides == {"m": (Fragment(1, 2),), "k": (Fragment(0, 4000),)}
    assert (a.advance(block_k).at(0), b.advance(block_k).at(0)) == (0, block_k)
    assert "does not move" in str(kernel)


@on_each_backend
@pytest.mark.parametrize("m, k, n", [(2, 4000, 3), (128, 512, 64)])
def test_one_pointer_stays_while_another_of_the_same_operand_moves(backend, m, k, n):
    def fn(a, full, b):
        return over_rows(tall(a, k) * full, b)

    specs = f"f16[{m}] f16[{k},{m}] f16[{n},{k}]"
    kernel = check(fn, specs, backend=backend, absorbs="broadcast_in_dim mul").kernel
    assert [kernel.operand(i, "lhs").advance(64).at(0) for i in (0, 1)] == [0, 64 * m]


@on_each_backend
def test_a_broadcast_row_scales_the_reshaped_product(backend):
    def fn(x, y, c):
        rows = lax.broadcast_in_dim(c.reshape(1, 64), (1, 16, 64), (0, 2))
        return (x @ y.T).reshape(1, 16, 64) * rows

    specs, absorbs = "f32[16,6464] f32[64,6464] f32[64]", "transpose reshape broadcast_in_dim mul"
    kernel = check(fn, specs, backend=backend, absorbs=absorbs).kernel
    assert kernel.operand(2, "epilogue").strides == {
        "m": (Fragment(0, 16),),
        "n": (Fragment(1, 64),),
    }


@on_each_backend
@pytest.mark.parametrize("m, k, n", [(5, 7, 3), (128, 64, 64)])
def test_a_broadcast_over_part_of_an_axis(backend, m, k, n):
    def fn(x, w):
        return jnp.broadcast_to(x, (2, m, k)).reshape(2 * m, k) @ w

    specs = f"bf16[{m},{k}] bf16[{k},{n}]"
    kernel = check(fn, specs, backend=backend, absorbs="broadcast_in_dim reshape").kernel
    assert kernel.operand(0).fragments("m") == (Fragment(k, m), Fragment(0, 2))


@jax.custom_jvp
def doubled(x):
    return 2 * x


doubled.defjvps(lambda t, _, x: 2 * t)


@jax.custom_vjp
def halved(x):
    return x / 2


halved.defvjp(lambda x: (x / 2, None), lambda _, g: (g / 2,))


def through_calls(x, w):
    jnp.sort(x @ w)  # Dead code, which would otherwise need the product in memory.
    y = checkpoint_name(jax.jit(doubled)(lax.stop_gradient(x)) @ jnp.copy(w), "y")
    return jax.jit(jax.jit(halved))(y)


def causal_scores(q, k):
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", q, k, precision=Algorithm.BF16_BF16_F32, preferred_element_type=F32
    )
    return jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores / 8, -jnp.inf)


RELATIVES = {
    "along_m_n_and_k": Case(
        lambda x, w, a, b, c, d: ((x * a[:, None] + b) @ (w - c)) * d[:, None],
        "bf16[70,136] bf16[136,72] bf16[70] bf16[136] bf16[72] bf16[70]",
        absorbs="broadcast_in_dim mul add sub",
    ),
    "along_batch": Case(
        lambda x, w, s: jnp.einsum("bmk,bkn->bmn", x * s, jnp.broadcast_to(w, (3, 40, 24))),
        "bf16[3,17,40] bf16[40,24] bf16[3,1,1]",
        absorbs="broadcast_in_dim mul",
    ),
    "repeat_and_tile": Case(
        lambda x, w, b: jnp.repeat(x, 3, axis=1) @ jnp.tile(w, (4, 2)) + jnp.repeat(b, 5),
        "bf16[33,48] bf16[36,20] bf16[8]",
        absorbs="broadcast_in_dim reshape add",
    ),
    "a_slice_of_a_repeat": Case(
        lambda x, w: jnp.repeat(x, 4, axis=1)[:, 1:150] @ w,
        "f16[9,40] f16[149,24]",
        absorbs="broadcast_in_dim slice",
    ),
    "size_one_axes": Case(
        lambda x, w, s: jnp.einsum("ambkc,kdnc->admbn", x * s, w),
        "bf16[1,19,1,72,1] bf16[72,1,21,1] bf16[1,1,1,72,1]",
        absorbs="mul",
    ),
    "two_batch_and_two_contracted_axes": Case(
        lambda x, w: lax.dot_general(x, w, (((4, 1), (0, 3)), ((2, 0), (1, 4)))).transpose(
            3, 1, 0, 2
        ),
        "bf16[2,5,3,11,16] bf16[16,3,13,5,2]",
        absorbs="transpose",
    ),
    "reversed": Case(
        lambda x, w: (x[::-1, ::-1] @ w.T)[:, ::-1], "f16[40,72] f16[24,72]", absorbs="rev"
    ),
    "vectors": Case(lambda a, b: jnp.tanh(a @ b), "f16[300] f16[300]", absorbs="tanh"),
    "outer_product": Case(
        lambda a, b: lax.dot_general(a, b, (((), ()), ((), ()))) + 1,
        "bf16[37] bf16[41]",
        absorbs="add",
    ),
    "through_calls": Case(through_calls, "bf16[24,40] bf16[40,16]", absorbs="mul div"),
    "iota_mask": Case(causal_scores, "bf16[2,40,3,64] bf16[2,40,3,64]", absorbs="iota select_n"),
}


@on_each_backend
@each(RELATIVES)
def test_relatives_of_a_broadcast(backend, case):
    case.check(backend)


@on_each_backend
@pytest.mark.parametrize("moving", [True, False], ids=["constant", "periodic"])
def test_a_corrupted_advance_gives_a_wrong_result(backend, moving, monkeypatch):
    """The loop must follow the advance that the analysis reports."""
    kind, honest = "constant" if moving else "periodic", pointers.advance

    def corrupted(*args):
        advance = honest(*args)
        return (
            dataclasses.replace(advance, delta=advance.delta * 0)
            if advance.kind == kind
            else advance
        )

    def fn(x, w, scale):
        return x @ (w * jnp.repeat(scale, 128, axis=0))

    args = arrays("bf16[64,512] bf16[512,64] bf16[4,64]")
    options = {"backend": backend, "config": {"block_k": 64, "split_k": 1}}
    if moving:
        check(fn, *args, **options)
    backends.build.cache_clear()
    monkeypatch.setattr(pointers, "advance", corrupted)
    try:
        with pytest.raises(oracle.ContractError):
            check(fn, *args, **options)
    finally:
        backends.build.cache_clear()


def test_a_bare_product_with_xla_doing_the_rest_is_not_taken_for_a_fusion():
    def fn(x, row, w):
        return lax.optimization_barrier(x * row) @ w

    report = fusion.explain(fn, *arrays("bf16[8,16] bf16[16] bf16[16,8]"), backend="triton")
    for expected in (
        {"outside": None},
        {"reads": ()},
        {"absorbs": "mul", "outside": None, "reads": ()},
    ):
        with pytest.raises(AssertionError):
            harness.assert_plan(report, "triton", **expected)


@on_each_backend
@pytest.mark.parametrize(
    "lhs, rhs, out, precision, multiplied",
    [
        ("f32", "f32", "f32", None, "f32"),
        ("f16", "f16", "f32", None, "f16"),
        ("s8", "s8", "s32", None, "s8"),
        ("f32", "bf16", "f32", None, "f32"),
        ("bf16", "s8", "bf16", None, "bf16"),
        ("f32", "f32", "f32", Algorithm.BF16_BF16_F32, "bf16"),
    ],
    ids=str,
)
def test_types_and_algorithms(backend, lhs, rhs, out, precision, multiplied):
    (dtype,) = (dtype for dtype, name in dtypes.NAMES.items() if name == out)

    def fn(x, w, bias):
        return lax.dot(x, w, precision=precision, preferred_element_type=dtype) + bias[None]

    specs = f"{lhs}[70,144] {rhs}[144,80] {out}[80]"
    kernel = check(fn, specs, backend=backend, absorbs="add").kernel
    assert dtypes.NAMES[kernel.gemm.operand_type] == multiplied


@pytest.mark.parametrize("precision", ["highest", Algorithm.F32_F32_F32], ids=str)
def test_full_precision_keeps_every_bit_and_goes_to_triton(precision):
    def fn(x, w):
        return jnp.dot(x, w, precision=precision)

    x, picks = arrays("f32[20,40] s32[24]<40")
    w = np.eye(40, dtype=F32)[:, picks]
    harness.assert_same(harness.run(fn, x, w, backend="triton").result, x[:, picks])
    (kernel,) = fusion.explain(fn, x, w, backend="mosaic").fusions
    assert kernel.backend == "triton" and "f32" in kernel.note


def test_an_algorithm_that_is_spelt_out_goes_to_xla():
    def fn(x, w):
        return jnp.dot(x, w, precision=lax.DotAlgorithm(F32, F32, F32))

    report = fusion.explain(fn, *arrays("f32[20,40] f32[40,24]"), backend="triton")
    assert not report.fusions and "dot algorithm" in report.declined[0].why


@on_each_backend
def test_a_value_that_is_stored_and_used_is_rounded_before_both(backend):
    def fn(x, w):
        y = x @ w
        return y, y.astype(F32) * 2

    y, twice = check(fn, "bf16[40,72] bf16[72,24]", backend=backend, absorbs="mul").result
    harness.assert_same(twice, y.astype(F32) * 2)


@on_each_backend
def test_a_shared_operand_is_recomputed_if_that_reads_less(backend):
    def fn(a, b, w):
        grid = a[:, None] + b
        return grid @ w, grid

    check(fn, "bf16[40] bf16[72] bf16[72,24]", backend=backend, absorbs="add")


@on_each_backend
def test_a_shared_operand_is_read_if_that_reads_less(backend):
    def fn(a, b, w):
        total = a + b
        return total @ w, total

    specs = "bf16[40,72] bf16[40,72] bf16[72,24]"
    (stop,) = check(fn, specs, backend=backend, outside="add", reads=[2]).kernel.stops
    assert "other users" in stop.why and "test_broadcasts.py" in stop.source


@on_each_backend
def test_what_cannot_be_absorbed_becomes_an_input(backend):
    def fn(x, w, bias):
        return jnp.sort(x) * 2 @ w + bias

    specs = "bf16[9,40] bf16[40,24] bf16[24]"
    check(fn, specs, backend=backend, absorbs="mul add", outside="sort", reads=[1, 2])


@pytest.mark.parametrize(
    "dtype, k, why",
    [
        ("complex64", 8, "complex64"),
        ("float64", 8, "float64"),
        ("float32", 0, "empty"),
        ("int32", 8, "s32"),
    ],
)
def test_operands_that_no_kernel_takes_go_to_xla_with_a_reason(dtype, k, why):
    x, w = np.ones((4, k), dtype), np.ones((k, 3), dtype)
    with jax.enable_x64(dtype == "float64"):
        for backend in harness.BACKENDS:
            report = fusion.explain(lambda x, w: x @ w, x, w, backend=backend)
            (reason,) = report.declined
            assert (
                not report.fusions and why in reason.why and "test_broadcasts.py" in reason.source
            )
        result = fusion.fuse(jnp.matmul, backend="triton", interpret=not ON_GPU)(x, w)
        np.testing.assert_array_equal(result, x @ w, strict=True)
        with pytest.raises(fusion.NotFusedError, match=why):
            harness.fused(jnp.matmul, "triton")(x, w)


def test_an_unknown_back_end_is_an_error():
    with pytest.raises(ValueError, match=r"'cutlass'.*'mosaic'"):
        fusion.fuse(jnp.matmul, backend="cutlass")


@on_each_backend
def test_a_kernel_on_a_cpu_needs_interpret(backend):
    with pytest.raises(RuntimeError, match="interpret=True"):
        harness.on_cpu(fusion.fuse(jnp.matmul, backend=backend), *arrays("bf16[8,8] bf16[8,8]"))


def test_shape_errors_reach_the_user_unchanged():
    errors = []
    for fn in (jax.jit(jnp.matmul), harness.fused(jnp.matmul, "triton")):
        with pytest.raises(TypeError) as error:
            fn(*arrays("bf16[4,5] bf16[6,7]"))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@on_each_backend
def test_a_product_of_constants_reads_nothing(backend):
    def fn():
        return jnp.full((11, 61), 7.0) @ jnp.full((61, 45), 5.0)

    assert (harness.fused(fn, backend)() == 7 * 5 * 61).all()
    assert fusion.explain(fn, backend=backend).fusions
