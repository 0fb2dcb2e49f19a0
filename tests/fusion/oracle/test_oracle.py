"""The oracle accepts what the contract allows, and catches small faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusion.oracle import rules
from fusion.oracle.contract import ContractError, check, compare, evaluate, relative_difference
from fusion.primitives.grouped import grouped_dot

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
TF32 = jax.default_backend() == "gpu"


def normal(*shapes, dtype=F32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def f64(x):
    return np.asarray(x).astype(np.float64)


def dot(x, w):
    return jnp.dot(x, w, precision="highest", preferred_element_type=F32)


def test_value_is_the_float64_product():
    x, w = normal((5, 300), (300, 7))
    expected = evaluate(jnp.matmul, x, w)
    np.testing.assert_allclose(expected.value, f64(x) @ f64(w), rtol=1e-12)
    assert expected.dtype == F32
    assert not jax.config.jax_enable_x64


def test_allowance_follows_the_terms_not_the_sum():
    x = jnp.array([[1e6, 0.3, -1e6]])
    assert 0.01 < evaluate(dot, x, jnp.ones((3, 1))).allowance.item() < 10


def test_calls_and_loops_stay_in_float64():
    @jax.custom_vjp
    def third(x):
        return x / 3

    third.defvjp(lambda x: (x / 3, None), lambda _, g: (g / 3,))

    def fn(x):
        x = jax.checkpoint(jax.jit(lambda x: jax.nn.relu(third(x))))(x)
        x = lax.cond(x.sum() > 0, third, jnp.negative, x)
        x = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, third(c[1])), (0, x))[1]
        return lax.scan(lambda total, row: (total + row, total), 0 * x[0], x, reverse=True)

    (x,) = normal((4, 3))
    total, partial = evaluate(fn, x)
    rows = np.maximum(f64(x), 0) / 81
    np.testing.assert_allclose(total.value, rows.sum(0), rtol=1e-13)
    np.testing.assert_allclose(partial.value[1], rows[2:].sum(0), rtol=1e-13)


def test_primitives_without_a_rule_are_run_by_jax():
    def fn(x, key):
        noisy = x * jax.random.bernoulli(key, 0.5, x.shape)
        pooled = lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), "VALID")
        gram = jnp.linalg.cholesky(dot(x.T, x) + jnp.eye(4))
        bits = lax.bitcast_convert_type(x, jnp.int32)
        return noisy, pooled, gram, bits, jnp.sort(x), x.at[jnp.array([0, 0])].add(1.5)

    args = (*normal((6, 4)), jax.random.key(0))
    compare(evaluate(fn, *args), jax.jit(fn)(*args))


def test_static_leaves_reach_the_function():
    def fn(x, options):
        return {"y": x.sum(options["axis"]) if options["name"] == "sum" else x}

    (x,) = normal((3, 4))
    check(fn, (x, {"axis": 1, "name": "sum"}), {"y": x.sum(1)})


@pytest.mark.parametrize(
    "narrow", [lambda y: y.astype(BF16).astype(F32), lambda y: lax.reduce_precision(y, 8, 7)]
)
def test_a_dropped_rounding_is_caught(narrow):
    x, w = normal((16, 24), (24, 16))
    y = dot(x, w)
    expected = evaluate(lambda x, w: narrow(dot(x, w)), x, w)
    compare(expected, narrow(y))
    with pytest.raises(ContractError, match="error norm"):
        compare(expected, y)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int32, jnp.uint32, BF16, F16])
def test_casts_are_xlas(dtype):
    x = np.float32([0.5, 1.5, -0.9, -1.1, 127.6, -129, 255.9, 7e4, 3e9, -5e9, np.inf, np.nan])
    expected = evaluate(lambda x: x.astype(dtype), x)
    np.testing.assert_array_equal(f64(expected.value), f64(jnp.asarray(x).astype(dtype)))


@pytest.mark.parametrize("bits", [(8, 7), (5, 10), (4, 3), (5, 2)])
def test_reduce_precision_is_xlas(bits):
    x = normal((2000,))[0] * 2.0 ** jnp.arange(-20, 20).repeat(50)
    rounded = rules.reduce_precision(f64(x), *bits)
    np.testing.assert_array_equal(rounded, lax.reduce_precision(x, *bits))


@pytest.mark.parametrize("dtype", [BF16, F16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_reduce_precision_to_a_values_own_format_changes_nothing(dtype):
    info = jnp.finfo(dtype)
    x = np.arange(2**info.bits).astype(f"uint{info.bits}").view(dtype)
    with np.errstate(invalid="ignore"):  # Some patterns are signalling NaNs.
        expected = evaluate(lambda x: lax.reduce_precision(x, info.nexp, info.nmant), x)
        np.testing.assert_array_equal(expected.value, f64(x))


def test_a_zero_keeps_its_sign():
    x, w = normal((4, 8), (8, 4))
    expected = evaluate(lambda x, w: 1 / -jax.nn.relu(dot(x, w)), x, w)
    with pytest.raises(ContractError, match="infinity"):
        compare(expected, 1 / jnp.where(dot(x, w) > 0, -dot(x, w), 0))


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_one_wrong_element_is_caught(dtype):
    def fn(x, w):
        return jnp.tanh(jnp.dot(x, w / 16, precision="highest"))

    args = normal((200, 256), (256, 200), dtype=dtype)
    y = jax.jit(fn)(*args)
    check(fn, args, y)
    with pytest.raises(ContractError, match=r"element \[17, 199\]"):
        check(fn, args, y.at[17, 199].add(32 * max(float(jnp.finfo(dtype).eps), 1e-4)))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_dropped_k_tail_is_caught(dtype):
    x, w = normal((20, 1025), (1025, 20), dtype=dtype)
    with pytest.raises(ContractError, match="error norm"):
        check(jnp.matmul, (x, w), x[:, :1024] @ w[:1024], tf32=TF32)


def blockwise(x, w, dtype):
    """Sums blocks of k from the last to the first, in `dtype`."""
    total = jnp.zeros((), dtype)
    for k in reversed(range(0, x.shape[1], 16)):
        total = (total + dot(x[:, k : k + 16], w[k : k + 16])).astype(dtype)
    return total


@pytest.mark.parametrize("result_type", [F32, BF16])
def test_sums_may_be_reordered_but_not_narrowed(result_type):
    def fn(x, w):
        return jnp.dot(x, w, preferred_element_type=result_type)

    args = normal((24, 1024), (1024, 24), dtype=BF16)
    check(fn, args, blockwise(*args, F32).astype(result_type))
    with pytest.raises(ContractError, match="error norm"):
        check(fn, args, blockwise(*args, BF16).astype(result_type))


def test_tf32_is_allowed_only_when_asked_and_below_the_highest_precision():
    x, w = map(jnp.abs, normal((32, 64), (64, 32)))
    y = dot(*(jnp.asarray((np.asarray(v).view(np.int32) & -8192).view(np.float32)) for v in (x, w)))
    compare(evaluate(jnp.matmul, x, w, tf32=True), y)
    for expected in (evaluate(jnp.matmul, x, w), evaluate(dot, x, w, tf32=True)):
        with pytest.raises(ContractError):
            compare(expected, y)


def test_small_integers_have_no_allowance():
    x, w = (jnp.round(v) for v in normal((9, 40), (40, 8), dtype=BF16))
    outputs = evaluate(lambda x, w: (jax.nn.relu(x @ w + 1).max(0), jnp.argmax(x @ w, 1)), x, w)
    assert not any(output.allowance.any() for output in outputs)


def test_integer_results_are_exact():
    def fn(x, w):
        return jnp.dot(x, w, preferred_element_type=jnp.int32)

    x, w = ((50 * v).astype(jnp.int8) for v in normal((8, 700), (700, 8)))
    y = jnp.asarray((f64(x) @ f64(w)).astype(np.int32))
    check(fn, (x, w), y)
    with pytest.raises(ContractError, match="1 of 64 are wrong"):
        check(fn, (x, w), y.at[3, 4].add(1))


def test_an_argmax_may_differ_only_in_a_near_tie():
    w = np.float32([[0.1, 0.3, 0.0], [0.2, 0.0, 0.1]])
    x = np.float32([[1, 1], [1, 0]])
    expected = evaluate(lambda x, w: jnp.argmax(dot(x, w), 1), x, w)
    for allowed in ([0, 1], [1, 1]):
        compare(expected, np.int32(allowed))
    with pytest.raises(ContractError):
        compare(expected, np.int32([1, 0]))


@pytest.mark.parametrize(
    ("jump", "low", "high"),
    [
        (lambda y: jnp.where(y >= 1, 5.0, -5.0), -5, 5),
        (jnp.floor, 0, 1),
        (lambda y: y.astype(jnp.int8), 0, 1),
        (lambda y: (y * (1 + 2**-8)).astype(BF16), 1, 1 + 2**-7),
    ],
)
def test_a_sum_on_the_edge_may_fall_either_way(jump, low, high):
    x = jnp.full((1, 10), 0.1)
    expected = evaluate(lambda x: jump(dot(x, jnp.ones((10, 1)))), x)
    for side in (low, high):
        compare(expected, jnp.full((1, 1), side, expected.dtype))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda y: [y], "PyTreeDef"),
        (lambda y: y.T, r"float32\[4, 3\], not float32\[3, 4\]"),
        (lambda y: y.astype(BF16), "bfloat16"),
        (lambda y: y.at[2, 0].set(jnp.nan), "NaN or infinity"),
        (lambda y: y.at[0, 0].set(0), "NaN or infinity"),
        (lambda y: y.at[1].multiply(-1), "NaN or infinity"),
    ],
)
def test_types_and_special_values_must_match(wrong, message):
    x, w = normal((3, 5), (5, 4))
    x = x.at[0, 0].set(jnp.nan).at[1, 0].set(jnp.inf)
    check(dot, (x, w), dot(x, w))
    with pytest.raises(ContractError, match=message):
        check(dot, (x, w), wrong(dot(x, w)))


def test_an_intermediate_may_overflow_or_be_wider():
    expected = evaluate(lambda x: x * x / x, np.float16([300]))
    for value in (300, np.inf):
        compare(expected, np.float16([value]))


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "numbers"),
    [
        ((9, 4), (3, 4, 5), [2, 0, 6], ((((1,), (1,)), ((), ())), [0], [0])),
        ((9, 4), (5, 3, 4), [2, 4, 8], ((((1,), (2,)), ((), ())), [0], [1])),
        ((2, 9, 4), (2, 2, 4, 5), [[2, 7], [4, 1]], ((((2,), (2,)), ((0,), (1,))), [1], [0])),
        ((2, 9, 4), (2, 4, 5), [[2, 7], [4, 1]], ((((2,), (1,)), ((), ())), [1], [0])),
        ((9, 4), (9, 5), [2, 0, 6], ((((0,), (0,)), ((), ())), [0], [])),
        ((4, 2, 9), (2, 9, 5), [[2, 7], [4, 1]], ((((1, 2), (0, 1)), ((), ())), [2], [])),
        ((6, 3, 4), (6, 4, 5), [2, 4], ((((2,), (1,)), ((0,), (0,))), [0], [])),
    ],
)
def test_ragged_products_agree_with_jax(lhs, rhs, sizes, numbers):
    def fn(x, w, sizes):
        return lax.ragged_dot_general(x, w, sizes, lax.RaggedDotDimensionNumbers(*numbers))

    with jax.default_device(jax.devices("cpu")[0]):
        args = (*normal(lhs, rhs), jnp.array(sizes))
        compare(evaluate(fn, *args), jax.jit(fn)(*args))


def test_an_empty_groups_nan_must_not_leak():
    x, w = normal((6, 4), (3, 4, 5))
    sizes = jnp.array([2, 0, 3])
    args = x, w.at[1].set(jnp.nan), sizes
    clean, leaked = lax.ragged_dot(x, w, sizes), jnp.full((6, 5), jnp.nan, F32)
    check(lax.ragged_dot, args, clean, baseline=leaked, tf32=TF32)
    with pytest.raises(ContractError, match="NaN"):
        check(lax.ragged_dot, args, leaked, baseline=leaked)


@pytest.mark.parametrize(
    ("mode", "rhs"), [("rows", (3, 4, 5)), ("rows_transposed", (3, 5, 4)), ("contraction", (9, 5))]
)
def test_grouped_products_agree_with_their_lowering(mode, rhs):
    def fn(x, w, offsets):
        return grouped_dot(x, w, offsets, mode=mode, precision="highest")

    x, w = normal((9, 4), rhs)
    args = x.at[0].set(jnp.nan), w, jnp.array([1, 3, 3, 8])
    expected = evaluate(fn, *args)
    assert np.isfinite(expected.value).all()
    compare(expected, jax.jit(fn)(*args))


def test_relative_difference():
    x = jnp.array([3, 4, jnp.nan, -jnp.inf], BF16)
    assert relative_difference({"a": x, "b": jnp.zeros(0)}, {"a": x, "b": jnp.zeros(0)}) == 0
    assert relative_difference([x, x.at[0].set(4)], [x, x]) == pytest.approx(0.2)
    assert relative_difference(jnp.float32(3e30), jnp.float32(2e30)) == pytest.approx(0.5)
    assert relative_difference(x.at[2].set(0), x) == np.inf
    assert relative_difference(jnp.arange(3), jnp.arange(3)) == 0
    with pytest.raises(ValueError, match=r"\(3,\) and \(4,\)"):
        relative_difference(x[:3], x)
