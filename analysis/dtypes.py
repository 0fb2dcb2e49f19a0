"""What the analysis and the kernels need to know about element types."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

type DType = np.dtype


def _each(*types: jax.typing.DTypeLike) -> list[DType]:
    return [jnp.dtype(x) for x in types]


BOOL, I4, U4 = _each(bool, jnp.int4, jnp.uint4)
I8, U8, I16, U16, I32, U32 = _each("i1", "u1", "i2", "u2", "i4", "u4")
F4, E4M3, E5M2 = _each(jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e5m2)
BF16, F16, F32 = _each(jnp.bfloat16, "f2", "f4")
FP8 = (E4M3, E5M2)

# The types that a kernel can hold, by their names in HLO.
NAMES: dict[DType, str] = {
    BOOL: "pred", I4: "s4", U4: "u4", I8: "s8", U8: "u8", I16: "s16", U16: "u16", I32: "s32",
    U32: "u32", F4: "f4e2m1fn", E4M3: "f8e4m3fn", E5M2: "f8e5m2", BF16: "bf16", F16: "f16",
    F32: "f32",
}  # fmt: skip


def is_float(dtype: DType) -> bool:
    return dtype in (F32, BF16, F16, E4M3, E5M2, F4)


def is_signed(dtype: DType) -> bool:
    return dtype in (I32, I16, I8, I4)


@functools.cache
def bits(dtype: DType) -> int:
    """Bits that one element takes in memory."""
    if dtype == BOOL or not isinstance(dtype, np.dtype):
        return 8 * dtype.itemsize
    return jax.dtypes.itemsize_bits(dtype)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean type."""
    return (0, 1) if dtype == BOOL else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


@functools.cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide == narrow:
        return True
    if is_float(narrow):
        if wide not in (F32, BF16, F16):
            return False
        outer, inner = jnp.finfo(wide), jnp.finfo(narrow)
        return outer.nmant >= inner.nmant and outer.nexp >= inner.nexp
    lo, hi = limits(narrow)
    if is_float(wide):
        return wide != F4 and max(-lo, hi) <= 2 ** (jnp.finfo(wide).nmant + 1)
    return limits(wide)[0] <= lo and hi <= limits(wide)[1]


def spell(shape: tuple[int, ...], dtype: DType) -> str:
    """An array's type as HLO writes it, such as `bf16[8,128]`."""
    return f"{NAMES.get(dtype, dtype)}[{','.join(map(str, shape))}]"
