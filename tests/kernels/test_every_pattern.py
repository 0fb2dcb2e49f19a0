"""Each row of the elementwise table, in a kernel, on every bit pattern of each narrow type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from analysis import compat, dtypes
from analysis.dtypes import BF16, E4M3, E5M2, F4, F16, F32, I8, I16, U8, U16, bits, is_float
from tests.kernels import test_elementwise as table
from tests.support import harness

SHAPE, PER_KERNEL = (512, 128), 24


def patterns(dtype):
    """Three operands. Each has every pattern, and for 8 bits the first two have every pair."""
    counter = np.arange(2**16, dtype=np.uint32)
    scrambled = (counter * 40503 + 12345) % 2**16
    columns = (counter, counter >> 8 if bits(dtype) <= 8 else scrambled, scrambled * 77 + 5)
    raw = (column % 2 ** bits(dtype) for column in columns)
    return [x.astype(f"u{dtype.itemsize}").view(dtype).reshape(SHAPE) for x in raw]


def in_a_kernel(functions, operands):
    def fn(x, w, *operands):
        everywhere, results = x @ w == 0, [f(*operands) for f in functions]
        results = [y.astype(F32) if bits(y.dtype) < 8 else y for y in results]
        zeros = {y.dtype: jnp.zeros(SHAPE, y.dtype) for y in results}
        return [lax.select(everywhere, y, zeros[y.dtype]) for y in results]

    args = np.zeros((SHAPE[0], 16), BF16), np.zeros((16, SHAPE[1]), BF16), *operands
    return harness.run(fn, *args, backend="triton").result


def in_float64(fn, operands):
    with jax.enable_x64(), np.errstate(invalid="ignore"):
        return harness.on_cpu(fn, *(x.astype(np.float64) for x in operands))


def flushable(x):
    """A CPU takes subnormal f32 numbers for zero in some operations, and bf16 has their range."""
    with np.errstate(invalid="ignore"):
        size = np.abs(np.asarray(x).astype(np.float64))
    return (size > 0) & (size < np.finfo(F32).smallest_normal)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [I8, U8, I16, U16, E4M3, E5M2, F16, BF16], ids=str)
def test_each_row(dtype):
    operands, wrong = patterns(dtype), []
    rows = [row for row in table.rows(dtype) if row[1] != "reduce_precision"]
    for start in range(0, len(rows), PER_KERNEL):
        labels, names, functions, _ = zip(*rows[start : start + PER_KERNEL], strict=True)

        def together(*xs, functions=functions):
            return [fn(*xs) for fn in functions]

        plain = harness.on_cpu(together, *operands)
        exact = in_float64(together, operands) if is_float(dtype) else plain
        results = in_a_kernel(functions, operands)
        for label, name, got, want, wide in zip(labels, names, results, plain, exact, strict=True):
            with np.errstate(all="ignore"):
                bad = table.faults(name, got, want, wide.astype(want.dtype))
                bad &= table.faults(name, got, want, wide)
            if dtype == BF16:
                bad &= ~np.any([*map(flushable, (*operands, wide))], axis=0)
            if bad.any():
                at = tuple(np.argwhere(bad)[0])
                given = ", ".join(str(x[at]) for x in operands)
                wrong.append(f"{label} of ({given}) is {got[at]}, not {want[at]}: {bad.sum()} such")
    assert not wrong, "\n".join(wrong)


def assert_same_bits(got, want):
    with np.errstate(invalid="ignore"):
        got, want = got.astype(F32), want.astype(F32)
    harness.assert_same(got, want)
    harness.assert_same(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.parametrize(
    "dtype",
    [F16, *(pytest.param(t, marks=pytest.mark.slow) for t in (BF16, E5M2, E4M3, F4))],
    ids=str,
)
def test_reduce_precision(dtype):
    info, (x, *_) = jnp.finfo(dtype), patterns(dtype)
    own = [(info.nexp, info.nmant)] * (dtype not in compat.REDUCED_AS_F16)
    kept = [*own, (8, 23)]
    formats = [*kept, (8, 1), (5, 0), (5, 9), (4, 4), (info.nexp, 2), (info.nexp, 10), (2, 7)]
    functions = [lambda x, f=f: lax.reduce_precision(x, *f) for f in formats]
    results = in_a_kernel(functions, [x])
    expected = harness.on_cpu(lambda x: [fn(x) for fn in functions], x)
    normal = ~flushable(x)
    for format, got, want in zip(formats, results, expected, strict=True):
        assert_same_bits(got[normal], (x if format in kept else want)[normal])


@pytest.mark.parametrize("dtype", [E4M3, F4], ids=str)
def test_only_what_xla_changes_is_left_to_it(dtype):
    info, (x, *_) = jnp.finfo(dtype), patterns(dtype)
    y = harness.on_cpu(lambda x: lax.reduce_precision(x, info.nexp, info.nmant), x)
    is_kept = np.array_equal(x.astype(F32), y.astype(F32), equal_nan=True)
    assert is_kept == (dtype not in compat.REDUCED_AS_F16)


@pytest.mark.slow
@pytest.mark.parametrize("source", [I8, U8, I16, U16, E4M3, E5M2, F16, BF16], ids=str)
def test_each_cast(source):
    (x, *_), targets = patterns(source), [dtype for dtype in dtypes.NAMES if dtype != source]
    functions = [lambda x, t=t: x.astype(t) for t in targets]
    expected = harness.on_cpu(lambda x: [fn(x) for fn in functions], x)
    normal = ~flushable(x)
    for got, want in zip(in_a_kernel(functions, [x]), expected, strict=True):
        assert_same_bits(got[normal], want[normal])


@pytest.mark.parametrize("dtype, x", [(F16, 3e-6), (E5M2, 2.0**-16)], ids=str)
def test_a_checkpoint_keeps_subnormal_numbers(dtype, x):
    def layer(w, x):
        return jnp.square(jax.ad_checkpoint.checkpoint_name((x @ w).astype(dtype), "h").astype(F32))

    saved = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names("h"))
    loss = jax.value_and_grad(lambda w, x: saved(w, x).sum())
    args = np.full((16, 16), x, BF16), np.eye(16, dtype=BF16)
    value, gradient = harness.fused(loss, "triton")(*args)
    assert value > 0 and (gradient > 0).all()
