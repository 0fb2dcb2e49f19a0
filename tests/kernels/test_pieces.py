"""Slices, splits, concatenations and gathers inside a kernel, and products that share one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from tests.support import harness
from tests.support.harness import Case, arrays, check, each, on_each_backend

silu = jax.nn.silu
EXTREME = np.iinfo(np.int32)


def nested(a, b, c, w):
    return jnp.concatenate([jnp.concatenate([a, b], 0), jnp.exp(c)], 1) @ w


def stacks(a, b, u, v):
    return jnp.stack([a, b], -1).reshape(len(a), -1) @ jnp.stack([u, v], 1).reshape(len(u), -1)


BEFORE = {
    "slices": Case(
        lambda x, w: x[3:60:2, 5:140] @ w[1::2, 8:72], "bf16[64,144] bf16[270,80]", absorbs="slice"
    ),
    "pads": Case(
        lambda x, w: (
            lax.pad(x, x.dtype.type(2), ((3, -2, 0), (1, 4, 1))) @ jnp.pad(w, ((0, 4), (5, 2)))
        ),
        "f16[30,34] f16[68,17]",
        absorbs="pad",
    ),
    "concatenated_on_k": Case(
        lambda a, b, c, w: jnp.concatenate([a, b, c], 1) @ w,
        "bf16[40,1] bf16[40,128] bf16[40,37] bf16[166,48]",
        absorbs="concatenate",
    ),
    "concatenated_on_m_and_n": Case(
        lambda a, b, u, v: jnp.concatenate([a, b]) @ jnp.concatenate([u, v], 1),
        "bf16[67,64] bf16[5,64] bf16[64,3] bf16[64,72]",
        absorbs="concatenate",
    ),
    "nested": Case(nested, "f16[9,20] f16[24,20] f16[33,51] f16[71,24]", absorbs="concatenate exp"),
    "stacks": Case(stacks, "f16[20,36] f16[20,36] f16[72,11] f16[72,11]", absorbs="reshape"),
    "our_splits": Case(
        lambda x, w: fusion.dsplit(x, [8, -8])[1] @ fusion.split_with_sizes(w, (5, 0, 64), 0)[2],
        "bf16[2,20,80] bf16[69,24]",
        absorbs="slice",
    ),
}


@on_each_backend
@each(BEFORE)
def test_pieces_before_the_product(backend, case):
    case.check(backend)


@on_each_backend
@pytest.mark.parametrize("place", range(-1, 6))
def test_a_piece_that_data_alone_chooses(backend, place):
    """Whether each piece is read then depends on no coordinate of the product."""

    def picked(x, w, first, second, place):
        table = jnp.pad(jnp.concatenate([first, second]), 1, constant_values=5)
        number = lax.dynamic_slice_in_dim(table, place, 1)
        return (x + number) @ (w + number) + number

    specs = "bf16[20,32]~2 bf16[32,24]~2", np.array([1, 2], "bfloat16"), np.array([3], "bfloat16")
    harness.check(picked, *specs, np.int32(place), backend=backend, absorbs="concatenate pad")


@on_each_backend
def test_dynamic_slices_clamp_as_jax_clamps(backend):
    def fn(x, w, row, column):
        return lax.dynamic_slice(x, (row, column), (24, 64)) @ lax.dynamic_index_in_dim(
            w, row, keepdims=False
        )

    x, w = arrays("bf16[40,96]~4 bf16[3,64,16]~4")
    harness.assert_plan(
        fusion.explain(fn, x, w, np.int32(0), np.int32(0), backend=backend),
        backend,
        absorbs="dynamic_slice",
    )
    run = harness.fused(fn, backend)
    for starts in np.int32([(1, 5), (-1, -70), (17, 33), (EXTREME.max, EXTREME.min)]):
        harness.assert_same(run(x, w, *starts), harness.on_cpu(fn, x, w, *starts))


GATHERS = {
    "index": lambda x, rows: x[rows],
    "take": lambda x, rows: jnp.take(x, rows, axis=0),
    "fill": lambda x, rows: x.at[rows].get(mode="fill", fill_value=3),
    "wrap": lambda x, rows: jnp.take(x, rows, axis=0, mode="wrap"),
}


@on_each_backend
@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
def test_gathered_rows_follow_jax_out_of_range(backend, gather):
    def fn(x, rows, w):
        return gather(x, rows) @ w

    rows = np.int32([*range(-25, 25), EXTREME.min, EXTREME.max])
    args = arrays("bf16[20,64]~4", rows, "bf16[64,24]~4")
    result = harness.run(fn, *args, backend=backend, absorbs="gather").result
    harness.assert_same(result, harness.on_cpu(fn, *args))


@on_each_backend
def test_gathers_along_k_and_in_the_epilogue(backend):
    def fn(x, w, inner, table, rows):
        return x @ w[inner] + table[rows]

    specs = "f16[33,70] f16[50,24] u8[70]<50 f16[7,24] s32[33]<7"
    check(fn, specs, backend=backend, absorbs="gather add")


SPLITS = {
    "jnp.split": lambda y: jnp.split(y, 2, -1),
    "jnp.dsplit": lambda y: jnp.dsplit(y, 2),
    "lax.split": lambda y: lax.split(y, (40, 40), 2),
    "slicing": lambda y: (y[..., :40], y[..., 40:]),
    "split": lambda y: fusion.split(y, 2, -1),
    "tensor_split": lambda y: fusion.tensor_split(y, 2, -1),
    "dsplit": lambda y: fusion.dsplit(y, 2),
    "split_with_sizes": lambda y: fusion.split_with_sizes(y, (40, 40), 2),
}


def test_every_spelling_of_a_split_is_the_same_kernel():
    def plan(split):
        def fn(x, w):
            gate, up = split(x @ w)
            return silu(gate) * up

        report = fusion.explain(fn, *arrays("bf16[2,9,32] bf16[32,80]"), backend="triton")
        harness.assert_plan(report, "triton", absorbs="slice logistic mul")
        return report.fusions[0].gemm

    (gemm,) = set(map(plan, SPLITS.values()))
    assert (gemm.products, gemm.n) == (2, 40)


def three_blocks(x, w):
    a, b, c = fusion.split(x @ w, 3, 1)
    return jnp.tanh(a) * b + c


def interleaved(x, w):
    y = x @ w
    return silu(y[:, ::2]) * y[:, 1::2]


def rotated_pairs(x, w, cos, sin):
    y = (x @ w).reshape(len(x), -1, 2)
    a, b = y[..., 0], y[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(len(x), -1)


def halves_of_m(x, w):
    top, bottom = fusion.vsplit(x @ w, 2)
    return top - bottom


def uneven_outputs(x, w, bias):
    q, k, v = fusion.dsplit(x @ w, [48, 61])
    return (q + bias).reshape(2, -1, 3, 16).swapaxes(1, 2), jnp.tanh(k).astype("float32"), v > 0


def overlapping_outputs(x, w):
    first, _, last = fusion.hsplit(x @ w, [30, 10])
    return first, -last


def concatenated_output(x, w):
    a, b = jnp.split(x @ w, [13], 1)
    return jnp.concatenate([jnp.exp(b / 8), a, -a], 1)


AFTER = {
    "three_blocks": Case(three_blocks, "bf16[40,64] bf16[64,111]", absorbs="slice tanh mul add"),
    "interleaved": Case(interleaved, "bf16[40,64] bf16[64,96]", absorbs="logistic mul"),
    "rotated_pairs": Case(
        rotated_pairs, "f16[40,64] f16[64,48] f16[40,24] f16[40,24]", absorbs="sub add"
    ),
    "halves_of_m": Case(halves_of_m, "bf16[74,64] bf16[64,24]", absorbs="slice sub"),
    "uneven_outputs": Case(
        uneven_outputs, "bf16[2,21,40] bf16[40,80] bf16[48]", absorbs="transpose tanh gt"
    ),
    "overlapping_outputs": Case(overlapping_outputs, "f16[20,40] f16[40,56]", absorbs="slice neg"),
    "concatenated_output": Case(
        concatenated_output, "f16[20,40] f16[40,56]", absorbs="concatenate exp"
    ),
}


@on_each_backend
@each(AFTER)
def test_pieces_after_the_product(backend, case):
    case.check(backend)


@on_each_backend
def test_products_that_share_an_operand_are_one_kernel(backend):
    def fn(x, a, b):
        return silu(x @ a) * (x @ b)

    kernel = check(
        fn, "bf16[70,128] bf16[128,64] bf16[128,64]", backend=backend, absorbs="mul"
    ).kernel
    assert kernel.gemm.products == 2 and sorted(kernel.arguments) == [0, 1, 2]


MEETINGS = {
    "lora": Case(
        lambda x, w, a, b: x @ w + (x @ a) @ b,
        "f32[40,64] f32[64,48] f32[64,8] f32[8,48]",
        reads=range(4),
    ),
    "three_gradients": Case(
        lambda q, k, v, a, b, c: q @ a.T + k @ b.T + v @ c.T,
        "bf16[40,320] bf16[40,264] bf16[40,272] bf16[48,320] bf16[48,264] bf16[48,272]",
        reads=range(6),
    ),
}


@on_each_backend
@each(MEETINGS)
def test_where_different_products_meet_one_absorbs_the_others(backend, case):
    kernels = case.check(backend, kernels=3, outside=None).kernels
    additions = sum(kernel.absorbed.count("add") for kernel in kernels)
    assert additions == str(jax.make_jaxpr(case.fn)(*arrays(*case.specs))).count(" add ")


ADAPTER = "bf16[40,72] bf16[72,264] bf16[72,8] bf16[8,264]"
SUMS = {
    "adapter": Case(lambda x, w, a, b: x @ w + (x @ a) @ b, ADAPTER, kernels=2),
    "scaled_after_a_bias": Case(
        lambda x, w, a, b, bias: (x @ w + bias) + 0.3 * (x @ a @ b), ADAPTER, "bf16[264]", kernels=2
    ),
    "three_gradients": Case(
        lambda q, k, v, a, b, c: q @ a.T + k @ b.T + v @ c.T,
        "bf16[40,64] bf16[40,16] bf16[40,24] bf16[48,64] bf16[48,16] bf16[48,24]",
    ),
    "heads_and_a_batch": Case(
        lambda x, w, y, v: jnp.einsum("bthd,bhdn->btn", x, w) + jnp.einsum("tbk,bnk->btn", y, v),
        "bf16[2,40,3,16] bf16[2,3,16,24] bf16[40,2,8] bf16[2,24,8]",
    ),
}


@on_each_backend
@each(SUMS)
def test_a_sum_of_products_shares_one_accumulator(backend, case):
    case.check(backend, outside=None, reads=())


@on_each_backend
def test_pieces_that_no_tile_holds_together_stay_outside_with_a_reason(backend):
    def fn(x, w):
        y = jnp.tanh(x @ w)
        return y * y.T

    kernel = check(
        fn, "f16[24,40] f16[40,24]", backend=backend, absorbs="tanh", outside="mul transpose"
    ).kernel
    assert any("no tile holds together" in stop.why for stop in kernel.stops)
