"""Every row of the elementwise table and every cast, in every type, on special values.

A row is tested by being in the table. Many operations share one kernel, as outputs of its epilogue.
"""

import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax import lax as internal  # Some primitives arise only in derivatives.
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

import fusion
from analysis import dtypes
from analysis.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, I8, I32, U4, U32, bits, is_float
from analysis.rules.elementwise import LIBRARY, TABLE
from fusion import oracle
from tests.support import h100, harness
from tests.support.harness import on_each_backend

COUNT, SHAPE, PER_KERNEL = 32, (128, 8), 36

# Rows that are not a function of `lax` of the same name, with only arrays as its arguments.
SPELLINGS = {
    "add_any": [lambda x, y: primitives.add_jaxvals_p.bind(x, y)],
    "and": [lax.bitwise_and],
    "or": [lax.bitwise_or],
    "xor": [lax.bitwise_xor],
    "not": [lax.bitwise_not],
    "integer_pow": [lambda x, y=y: lax.integer_pow(x, y) for y in (2, 5, -3)],
    "round": [lambda x, how=how: lax.round(x, how) for how in lax.RoundingMethod],
    "reduce_precision": [
        lambda x, f=f: lax.reduce_precision(x, *f) for f in ((5, 2), (8, 7), (4, 10))
    ],
    "polynomial": [lambda x, y: internal.polynomial(x, [y, x, y])]
    * hasattr(internal, "polynomial"),
    "select_n": [
        lambda x, y: lax.select_n(x < y, x, y),
        lambda x, y, z: lax.select_n((x < y).astype(I32) + (y < z), x, y, z),
    ],
}

# What JAX traces, but XLA cannot run on a CPU.
NO_REFERENCE = {
    BF16: {"fma"},
    F16: {"fma"},
    E4M3: {"fma", *LIBRARY},
    E5M2: {"fma", *LIBRARY},
    BOOL: {"add_any"},
}


def spellings(name):
    """Functions that bind the primitive. There are none if this version of JAX lacks it."""
    if name in SPELLINGS:
        return SPELLINGS[name]
    return [getattr(module, name) for module in (lax, internal) if hasattr(module, name)][:1]


def arity(fn):
    return sum(p.default is p.empty for p in inspect.signature(fn).parameters.values())


def special_values(dtype):
    if is_float(dtype):
        info = jnp.finfo(dtype)
        sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 7.75, 20, 127.5, 257, 7e4, 3e9, 1e-4, info.max]
        with np.errstate(over="ignore"):
            wide = np.float32([*sizes, *(-np.float32(sizes)), np.inf, -np.inf])
            wide[-4] = np.nan
            return wide.astype(dtype)
    lo, hi = dtypes.limits(dtype)
    sizes = [1, 2, 3, 7, 8, 15, 31, 32, 33, 100, 257, 65520, 2**24 + 1, 2**24 + 2**16 + 1]
    return np.clip([0, lo, hi, hi - 1, *sizes, *(-size for size in sizes)], lo, hi).astype(dtype)


@functools.cache
def operands(dtype):
    """Every pair of special values, and a third operand without NaN, whose bits are not kept."""
    values = special_values(dtype)
    third = np.where(values == values, values, np.zeros((), dtype))
    i, j = np.indices((COUNT, COUNT))
    return [x.reshape(SHAPE) for x in (values[i], values[j], third[(3 * i + j) % COUNT])]


def accepts(fn, dtype):
    try:
        jax.eval_shape(fn, *operands(dtype)[: arity(fn)])
    except TypeError:
        return False
    return True


def rows(dtype):
    """(label, primitive, function of three operands, `dtype`) for each row that takes `dtype`."""
    for name in sorted(TABLE.keys() - NO_REFERENCE.get(dtype, set())):
        for number, fn in enumerate(spellings(name)):
            if accepts(fn, dtype):
                yield f"{name}.{number}", name, lambda *xs, fn=fn: fn(*xs[: arity(fn)]), dtype


def casts(sources):
    for source, target in itertools.product(sources, dtypes.NAMES):
        label = f"{dtypes.NAMES[source]} to {dtypes.NAMES[target]}"
        if source != target:
            yield label, "convert_element_type", lambda x, *_, t=target: x.astype(t), source
        if source != target and bits(source) == bits(target) and BOOL not in (source, target):
            reinterpret = lambda _, __, z, t=target: lax.bitcast_convert_type(z, t)  # noqa: E731
            yield f"bits of {label}", "bitcast_convert_type", reinterpret, source


def identities(dtype):
    for name, fn in [
        ("stop_gradient", lax.stop_gradient),
        ("copy", jnp.copy),
        ("name", lambda x: checkpoint_name(x, "x")),
    ]:
        yield name, name, lambda x, *_, fn=fn: fn(x), dtype


# Each group is cut into as many kernels as it needs.
GROUPS = {
    **{
        dtypes.NAMES[t]: functools.partial(rows, t)
        for t in (F32, BF16, F16, E4M3, I32, U32, I8, U4, BOOL)
    },
    "casts": functools.partial(casts, dtypes.NAMES),
    "identities": functools.partial(identities, BF16),
}


class Pack:
    """Operations that reach one kernel's outputs through a select on its product."""

    def __init__(self, entries):
        self.entries = entries
        self.absorbs = " ".join(name for _, name, _, _ in entries)
        given = {str(dtype): operands(dtype) for *_, dtype in entries}
        self.args = np.zeros((SHAPE[0], 16), BF16), np.zeros((16, SHAPE[1]), BF16), given

    def __call__(self, x, w, given):
        everywhere, zeros, results = x @ w == 0, functools.cache(lambda t: jnp.zeros(SHAPE, t)), {}
        for label, _, fn, dtype in self.entries:
            y = fn(*given[str(dtype)])
            if bits(y.dtype) == 4:  # Kernels write whole bytes.
                y = y.astype(F32)
            results[label] = lax.select(everywhere, y, zeros(y.dtype))
        return results


def packs(entries):
    entries = list(entries)
    count = -(-len(entries) // PER_KERNEL)
    return [Pack(chunk) for chunk in itertools.batched(entries, -(-len(entries) // count))]


@np.errstate(invalid="ignore")
def faults(name, got, plain, exact):
    """Where `got` is neither plain JAX's value nor within rounding of the float64 one."""
    dtype = got.dtype
    got, plain, exact = (np.asarray(x).astype(np.float64) for x in (got, plain, exact))
    right = (got == plain) | (got == exact) | (np.isnan(got) & np.isnan(plain))
    if is_float(dtype) and name in TABLE and not (TABLE[name].closed or TABLE[name].sharp):
        # CUDA's math library promises four units in the last place, and may flush subnormals.
        info = jnp.finfo(dtype)
        tolerance = (4 if dtype == F32 else 1) * float(info.eps)
        least = max(float(info.smallest_subnormal), np.finfo(F32).smallest_normal)
        right |= np.isclose(got, exact, tolerance, least, equal_nan=True)
    if name not in ("max", "min", "clamp"):  # Those may give either zero.
        zeros = (got == 0) & (plain == 0) & (exact == 0) & (np.signbit(plain) == np.signbit(exact))
        right &= ~zeros | (np.signbit(got) == np.signbit(plain))
    return ~right


@functools.cache
def references(group):
    found = []
    for pack in packs(GROUPS[group]()):
        with jax.default_device(jax.devices("cpu")[0]):
            found.append(
                (pack, harness.on_cpu(pack, *pack.args), oracle.evaluate(pack, *pack.args))
            )
    return found


def test_every_row_of_the_table_is_tested():
    tested = {name for dtype in (F32, I32) for _, name, _, _ in rows(dtype)}
    known_to_jax = {name for name in TABLE if hasattr(internal, f"{name}_p")}
    assert tested >= known_to_jax and len(TABLE.keys() - tested) <= 3, "add the row to SPELLINGS"


@on_each_backend
@pytest.mark.parametrize("group", GROUPS)
def test_special_values(group, backend):
    wrong = []
    for pack, plain, expected in references(group):
        result = harness.run(pack, *pack.args, backend=backend, absorbs=pack.absorbs).result
        for label, name, _, dtype in pack.entries:
            bad = faults(name, result[label], plain[label], expected[label].value)
            if bad.any():
                at = tuple(np.argwhere(bad)[0])
                given = ", ".join(str(x[at]) for x in operands(dtype))
                wrong.append(f"{label} of ({given}) is {result[label][at]}, not {plain[label][at]}")
    assert not wrong, "\n".join(wrong)


@harness.cross_compiles
@on_each_backend
@pytest.mark.parametrize("group", ["f32", "bf16", "s32", "pred", "casts from f32 and fp8"])
def test_the_operations_compile_for_an_h100(group, backend):
    for pack in packs(GROUPS[group]() if group in GROUPS else casts([F32, E4M3])):
        compiled = h100.compile_for_h100(
            fusion.fuse(pack, backend=backend, strict=True), *pack.args
        )
        assert h100.backends(compiled) == [backend]


@on_each_backend
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_special_values_in_a_prologue_of_paired_instructions(dtype, backend):
    def fn(a, b, w):
        return jnp.matmul(lax.max(a, b) * lax.min(a, b), w, preferred_element_type=F32)

    a, b = (np.zeros((COUNT**2, 64), dtype) for _ in range(2))
    place = np.arange(COUNT**2), np.arange(COUNT**2) % 64
    a[place], b[place] = (x.ravel() for x in operands(dtype)[:2])
    result = harness.run(
        fn, a, b, np.ones((64, 8), dtype), backend=backend, absorbs="max min mul"
    ).result
    with np.errstate(all="ignore"):
        harness.assert_same(result[:, 0], (a[place] * b[place]).astype(F32))
