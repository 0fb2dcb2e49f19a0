"""The table of elementwise primitives. A new primitive is a new row.

A row says how to compute the primitive on values in registers (f32, 32-bit integers and booleans)
from a few basic operations and the functions of CUDA's math library, which every emitter provides.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp

from analysis.dtypes import BF16, BOOL, F32, I32, U32, DType, bits, is_float
from analysis.ir.nodes import Node, constant, select

# Functions of the math library, each with its rough cost in instructions.
LIBRARY = {
    "exp": 8, "exp2": 4, "expm1": 20, "log": 20, "log1p": 25, "log2": 20, "tanh": 16, "sin": 30,
    "cos": 30, "tan": 40, "asin": 25, "acos": 25, "atan": 20, "sinh": 25, "cosh": 16, "asinh": 40,
    "acosh": 40, "atanh": 35, "erf": 25, "erfc": 45, "sqrt": 8, "rsqrt": 4, "cbrt": 16, "floor": 4,
    "ceil": 4, "rint": 4, "round": 6, "pow": 60, "atan2": 40, "fmod": 40,
}  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# Primitives that return their operand's values.
IDENTITIES = frozenset(
    {"stop_gradient", "name", "copy", "pvary", "reshard", "sharding_constraint", "stage"}
)

# Primitives that change the type of their operand. The kernels' numerics define them.
CASTS = {"convert_element_type": "convert", "bitcast_convert_type": "reinterpret"}

LOG2E = math.log2(math.e)
# Minimax fits, each divided by x, for a relative error of 6e-5 in erf and 1.4e-4 in erfc.
_ATANH_OF_ERF = (1.12831378, 0.10364246, -0.00161653)  # In powers of x**2.
_LOG2_OF_ERFC = (
    -1.6259998, -0.92395647, -0.14482862, 0.030102602, -0.0042992246, 0.0003917354, -2.0315204e-05,
    4.5383424e-07,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Row:
    """One primitive.

    Attributes:
        build: takes the operands, then the values of `params`, then `dtype` if `typed`.
        params: the primitive's parameters that change its result.
        coarse: a cheaper `build` for 16-bit floats, whose error is below their rounding.
        sharp: the result jumps with its operands, so they are first rounded to their type.
        closed: the result is always representable in the operands' type.
        typed: `build` needs the program's operand type, which may be narrower than a register.
    """

    build: Callable[..., Node]
    params: tuple[str, ...] = ()
    coarse: Callable[..., Node] | None = None
    sharp: bool = False
    closed: bool = False
    typed: bool = False


def _basic(op: str, dtype: DType | None = None) -> Callable[..., Node]:
    return lambda x, *others: x.apply(op, *others, dtype=dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else x.apply("bitcast", dtype=dtype)


def quick_exp(x: Node) -> Node:
    return (x * LOG2E).apply("quick_exp2")


def _polynomial(x: Node, *coefficients: Node | float) -> Node:
    """From the constant term up."""
    terms = (c if isinstance(c, Node) else constant(c, F32) for c in reversed(coefficients))
    return functools.reduce(lambda y, c: _fma(y, x, c), terms)


def _quick_erf(x: Node) -> Node:
    return (x * _polynomial((x * x).apply("min", 16), *_ATANH_OF_ERF)).apply("quick_tanh")


def _quick_erfc(x: Node) -> Node:
    size = x.apply("abs").apply("min", 10.5)  # From there on it is zero in f32.
    tail = (size * _polynomial(size, *_LOG2_OF_ERFC)).apply("quick_exp2")
    return select(x.compare("lt", 0), tail.apply("fma", -1, 2), tail)


def _one(x: Node) -> Node:
    return constant(1, x.dtype)


def _neg(x: Node) -> Node:
    return x * -1.0 if x.dtype == F32 else constant(0, x.dtype) - x


def _abs(x: Node) -> Node:
    return x.apply("abs") if x.dtype == F32 else select(x.compare("lt", 0), _neg(x), x)


def _sign(x: Node) -> Node:
    positive = select(x.compare("gt", 0), 1, x)
    return positive if x.dtype == U32 else select(x.compare("lt", 0), -1, positive)


def _extreme(op: str, logical: str) -> Callable[..., Node]:
    return lambda x, y: x.apply(logical if x.dtype == BOOL else op, y)


_max, _min = _extreme("max", "or"), _extreme("min", "and")


def _comparison(op: str) -> Callable[..., Node]:
    def build(x: Node, y: Node) -> Node:
        if x.dtype == BOOL:
            x, y = (select(flag, constant(1, I32), 0) for flag in (x, y))
        return x.compare(op, y)

    return build


def _all_ones(x: Node) -> Node:
    return constant({BOOL: True, I32: -1, U32: 2**32 - 1}[x.dtype], x.dtype)


def _quotient(x: Node, y: Node) -> Node:
    """Division that truncates and, as XLA's does, gives all ones for a divisor of zero."""
    if x.dtype == F32:
        return x.apply("div", y)
    by_zero = y.compare("eq", 0)
    top, bottom = (bitcast(_abs(v), U32) for v in (x, select(by_zero, 1, y)))
    size = bitcast(top.apply("unsigned_div", bottom), x.dtype)
    return select(
        by_zero, _all_ones(x), select(x.apply("xor", y).compare("lt", 0), _neg(size), size)
    )


def _remainder(x: Node, y: Node) -> Node:
    return x.apply("fmod", y) if x.dtype == F32 else x - _quotient(x, y) * y


def _integer_pow(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return _quotient(_one(x), _integer_pow(x, -exponent))
    if exponent < 2:
        return x if exponent else _one(x)
    half = _integer_pow(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _select_n(which: Node, *cases: Node) -> Node:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    return functools.reduce(
        lambda chosen, i: select(which.compare("ge", i), cases[i], chosen),
        range(1, len(cases)),
        cases[0],
    )


def _shift(kind: str) -> Callable[..., Node]:
    """A shift within the program's type. XLA defines a shift by the type's width or more."""

    def build(x: Node, amount: Node, dtype: DType) -> Node:
        width, count = bits(dtype), bitcast(amount, U32)
        bounded = count.apply("min", width - 1)
        if kind == "arithmetic":
            signed = bitcast(x, I32) << (32 - width) >> (32 - width)
            return bitcast(signed >> bitcast(bounded, I32), x.dtype)
        pattern = bitcast(x, U32) & (2**width - 1)
        shifted = pattern << bounded if kind == "left" else pattern >> bounded
        return bitcast(select(count.compare("lt", width), shifted, 0), x.dtype)

    return build


def _reduced_exponent_bits(dtype: DType) -> int:
    """XLA reduces the precision of a type narrower than f16 as an f16."""
    return 8 if dtype in (F32, BF16) else 5


def has_format(dtype: DType, exponent_bits: int, mantissa_bits: int) -> bool:
    """Whether `reduce_precision` to this format leaves every value of `dtype` as it is."""
    info = jnp.finfo(dtype)
    if (exponent_bits, mantissa_bits) == (info.nexp, info.nmant):
        return True
    return exponent_bits >= _reduced_exponent_bits(dtype) and mantissa_bits >= info.nmant


def reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int, dtype: DType) -> Node:
    """Rounds to nearest even in a narrower format.

    XLA works on the bits of `dtype`, or of f16 for a narrower type. So subnormal numbers lose the
    same places as the least normal ones, and become zero only if the exponent is narrowed.
    """
    own_exponent_bits = _reduced_exponent_bits(dtype)
    pattern = bitcast(x, U32)
    sign = pattern & 0x80000000
    if mantissa_bits < jnp.finfo(dtype).nmant:
        dropped = 23 - mantissa_bits
        bias = ((pattern >> dropped) & 1) + ((1 << dropped - 1) - 1)
        pattern = (pattern + bias) & (2**32 - (1 << dropped))
        if own_exponent_bits == 5:
            # Adding a number whose last place is the target's makes the hardware round.
            size, shift = x.apply("abs"), 2.0 ** (dropped - 14)
            subnormal = bitcast(size + shift - shift, U32) | sign
            pattern = select(size.compare("lt", 2.0**-14), subnormal, pattern)
    if exponent_bits < own_exponent_bits:
        reach = 2 ** (exponent_bits - 1) - 1
        exponent = pattern & 0x7F800000
        pattern = select(exponent.compare("gt", 127 + reach << 23), sign | 0x7F800000, pattern)
        pattern = select(exponent.compare("le", 127 - reach << 23), sign, pattern)
    return select(x.compare("ne", x), x, bitcast(pattern, F32))


def _fma(x: Node, y: Node, z: Node) -> Node:
    return x.apply("fma", y, z) if is_float(x.dtype) else x * y + z


TABLE: dict[str, Row] = {
    **{name: Row(_basic(name)) for name in LIBRARY.keys() - {"rint", "fmod"}},
    **{name: Row(_basic(name), sharp=True, closed=True) for name in ("floor", "ceil")},
    **{name: Row(_comparison(name), sharp=True, closed=True) for name in COMPARISONS},
    **{name: Row(_basic(name)) for name in ("add", "sub", "mul")},
    **{name: Row(_basic(name), closed=True) for name in ("and", "or", "xor")},
    "add_any": Row(_basic("add")),
    "div": Row(_quotient),
    "rem": Row(_remainder, sharp=True, closed=True),
    "fma": Row(_fma),
    "fmuladd": Row(_fma),
    "polynomial": Row(_polynomial),
    "neg": Row(_neg),
    "abs": Row(_abs),
    "sign": Row(_sign, sharp=True, closed=True),
    "max": Row(_max, closed=True),
    "min": Row(_min, closed=True),
    "clamp": Row(lambda lo, x, hi: _min(_max(x, lo), hi), closed=True),
    "not": Row(lambda x: x.apply("xor", _all_ones(x))),
    "select_n": Row(_select_n, closed=True),
    "is_finite": Row(lambda x: x.apply("abs").compare("lt", math.inf), sharp=True, closed=True),
    "square": Row(lambda x: x * x),
    "one_minus_square": Row(lambda x: (x + 1) * (_one(x) - x)),
    "integer_pow": Row(_integer_pow, params=("y",)),
    "pow": Row(lambda x, y: x.apply("pow", y if y.dtype == F32 else y.apply("cast", dtype=F32))),
    "exp": Row(_basic("exp"), coarse=quick_exp),
    "tanh": Row(_basic("tanh"), coarse=_basic("quick_tanh")),
    "erf": Row(_basic("erf"), coarse=_quick_erf),
    "erfc": Row(_basic("erfc"), coarse=_quick_erfc),
    "logistic": Row(
        lambda x: _one(x).apply("div", _neg(x).apply("exp") + 1),
        coarse=lambda x: ((x * -LOG2E).apply("quick_exp2") + 1).apply("quick_reciprocal"),
    ),
    "round": Row(
        lambda x, to_even: x.apply("rint" if to_even else "round"),
        params=("rounding_method",),
        sharp=True,
        closed=True,
    ),
    "reduce_precision": Row(
        reduce_precision, ("exponent_bits", "mantissa_bits"), sharp=True, typed=True
    ),
    "shift_left": Row(_shift("left"), typed=True),
    "shift_right_logical": Row(_shift("logical"), typed=True),
    "shift_right_arithmetic": Row(_shift("arithmetic"), typed=True),
}

NAMES = frozenset(TABLE) | IDENTITIES | frozenset(CASTS)
