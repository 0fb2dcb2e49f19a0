"""Number formats: between memory, where values have their own type, and registers.

In registers every float is f32 and every narrow integer is int32. Types that not every GPU can
convert (4-bit, 8-bit floats, booleans) are bytes in memory, and are coded with integer operations.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from analysis import dtypes
from analysis.dtypes import BF16, BOOL, E4M3, E5M2, F4, F16, F32, I32, U8, U16, U32, DType
from analysis.ir.nodes import Apply, Constant, Node, constant, select
from analysis.rules.elementwise import bitcast

_MINIFLOATS = (E4M3, E5M2, F4)


def register_type(dtype: DType) -> DType:
    return F32 if dtypes.is_float(dtype) else dtype if dtype in (BOOL, U32) else I32


def memory_type(dtype: DType) -> DType:
    return U8 if dtype == BOOL or dtype in _MINIFLOATS or dtypes.bits(dtype) < 8 else dtype


def packed(array: jax.Array) -> jax.Array:
    """A 4-bit array as the bytes that XLA keeps it in. That is free unless its size is odd."""
    if dtypes.bits(array.dtype) >= 8:
        return array
    flat = array.reshape(-1)
    pairs = jnp.concatenate([flat, flat[:1]]) if flat.size % 2 else flat
    return jax.lax.bitcast_convert_type(pairs.reshape(-1, 2), U8)


def cast(x: Node, dtype: DType) -> Node:
    """The machine's conversion: to nearest between floats, and undefined out of range."""
    if isinstance(x, Apply) and x.op == "cast" and dtypes.holds(x.dtype, x.args[0].dtype):
        inner = x.args[0]
        if inner.dtype == dtype or inner.dtype not in _MINIFLOATS:
            x = inner
    if isinstance(x, Constant) and dtype in (F32, BF16, F16) and x.dtype != BOOL:
        with np.errstate(over="ignore"):
            return constant(np.float32(x.value).astype(dtype), dtype)
    return x if x.dtype == dtype else x.apply("cast", dtype=dtype)


def wrap(x: Node, dtype: DType) -> Node:
    """The low bits of an integer register, as a value of `dtype`."""
    spare = 32 - dtypes.bits(dtype)
    x = bitcast(x, register_type(dtype))
    if not spare:
        return x
    return x << spare >> spare if dtypes.is_signed(dtype) else x & (2 ** (32 - spare) - 1)


def rounded(x: Node, dtype: DType) -> Node:
    """An f32 register rounded to the nearest value of `dtype`, as XLA rounds."""
    if dtype not in _MINIFLOATS:
        return cast(cast(x, dtype), F32)
    info, size = jnp.finfo(dtype), x.apply("abs")
    largest = float(info.max)
    # Adding a power of two whose last place is the target's makes the hardware do the rounding.
    binade = bitcast(bitcast(size, U32) & 0x7F800000, F32)
    bias = binade.apply("max", float(info.smallest_normal)).apply("min", 2 * largest)
    bias = bias * 2.0 ** (23 - info.nmant)
    near = size + bias - bias
    beyond = {E4M3: math.nan, E5M2: math.inf, F4: largest}[dtype]
    near = select(near.compare("gt", largest), beyond, near)
    signed = bitcast(bitcast(near, U32) | (bitcast(x, U32) & 0x80000000), F32)
    return select(x.compare("ne", x), -0.0, signed) if dtype == F4 else signed


def _half_layout(dtype: DType) -> tuple[int, float]:
    """A minifloat's magnitude, shifted left this far, is an f16 too small by this factor."""
    info = jnp.finfo(dtype)
    return 10 - info.nmant, float(info.smallest_normal) * 2**14


def from_bits(pattern: Node, dtype: DType) -> Node:
    """The register value of a bit pattern, given in the low bits of an int32."""
    if dtype == BOOL:
        return pattern.compare("ne", 0)
    if not dtypes.is_float(dtype):
        return wrap(pattern, dtype)
    if dtype not in _MINIFLOATS:
        return cast(bitcast(pattern if dtype == F32 else cast(pattern, U16), dtype), F32)
    sign, (shift, factor) = 1 << dtypes.bits(dtype) - 1, _half_layout(dtype)
    magnitude = pattern & sign - 1
    half = magnitude << shift | (pattern & sign) << 16 - dtypes.bits(dtype)
    value = from_bits(half, F16) * factor
    return select(magnitude.compare("eq", 0x7F), math.nan, value) if dtype == E4M3 else value


def to_bits(x: Node, dtype: DType) -> Node:
    """The bit pattern of a register that holds a value of `dtype`, in the low bits of an int32."""
    if dtype == BOOL:
        return select(x, constant(1, I32), 0)
    if dtype == F32 or not dtypes.is_float(dtype):
        return bitcast(x, I32)
    if dtype not in _MINIFLOATS:
        return cast(bitcast(cast(x, dtype), U16), I32)
    sign, (shift, factor) = 1 << dtypes.bits(dtype) - 1, _half_layout(dtype)
    half = to_bits(x * (1 / factor), F16)
    magnitude = select(x.compare("ne", x), sign - 1, half >> shift & sign - 1)
    return magnitude | half >> 16 - dtypes.bits(dtype) & sign


def saturated(x: Node, dtype: DType) -> Node:
    """An f32 register as an integer: toward zero, held at the type's limits, and 0 for NaN."""
    lo, hi = dtypes.limits(dtype)
    top = (
        float(hi)
        if dtypes.holds(F32, dtype)
        else float(np.nextafter(np.float32(hi), np.float32(0)))
    )
    inside = select(x.compare("ne", x), 0.0, x).apply("max", lo).apply("min", top)
    whole = inside.apply("cast", dtype=register_type(dtype))
    return whole if top == hi else select(x.compare("gt", top), hi, whole)


def keeps_f32(interpret: bool) -> bool:
    """Whether a kernel multiplies f32 in full at the default precision. It follows XLA's lead."""
    return interpret and jax.default_backend() != "gpu"


def tf32(x: Node) -> Node:
    """Rounds to TF32. The tensor cores would truncate, which doubles the error and biases it."""
    nearest = bitcast(bitcast(x, U32) + 0x1000 & 0xFFFFE000, F32)
    return select(nearest.apply("abs").compare("lt", math.inf) & x.compare("eq", x), nearest, x)
