"""What each instruction without effects computes, on arrays of uint32 registers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from analysis.dtypes import BF16, E4M3, E5M2, F16, F32, I32, U8, U16, U32, DType
from pallas_kernels.scalar.host import MATH

type Function = Callable[..., np.ndarray]


def _typed(fn: Function, source: DType, result: DType | None = None) -> Function:
    def run(*args: np.ndarray) -> np.ndarray:
        value = fn(*(arg.view(source) for arg in args))
        return value if value.dtype == bool else value.astype(result or source).view(U32)

    return run


def _halves(x: np.ndarray, dtype: DType) -> list[np.ndarray]:
    return [(x >> shift).astype(U16).view(dtype).astype(F32) for shift in (0, 16)]


def _pair(low: np.ndarray, high: np.ndarray, dtype: DType) -> np.ndarray:
    first, second = (x.astype(dtype).view(U16).astype(U32) for x in (low, high))
    return first | second << 16


def _paired(fn: Function, dtype: DType) -> Function:
    with np.errstate(invalid="ignore"):  # In f64, as XLA's threads flush subnormal f32 numbers.
        values = np.arange(1 << 16, dtype=U16).view(dtype).astype(np.float64)

    def run(*args: np.ndarray) -> np.ndarray:
        low, high = (fn(*(values[arg >> shift & 0xFFFF] for arg in args)) for shift in (0, 16))
        return _pair(low, high, dtype)

    return run


def _from_fp8(dtype: DType) -> Function:
    return lambda x: _pair(x.astype(U8).view(dtype), (x >> 8).astype(U8).view(dtype), F16)


def _nearest_tf32(x: np.ndarray) -> np.ndarray:
    nearest = x + 0xFFF + (x >> 13 & 1) & 0xFFFFE000  # Ties go to even.
    return np.where(np.isnan(x.view(F32)), U32.type(0x7FFFE000), nearest)


def _permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
    source = a.astype(np.uint64) | b.astype(np.uint64) << 32
    picked = [(source >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4)]
    return np.bitwise_or.reduce(picked).astype(U32)


_ARITHMETIC: dict[str, Any] = {
    "add.rn": np.add,
    "sub.rn": np.subtract,
    "mul.rn": np.multiply,
    "fma.rn": MATH["fma"],
    "max.NaN": np.maximum,
    "min.NaN": np.minimum,
}
_KINDS = {"s32": I32, "u32": U32, "f32": F32}

OPS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr.u32": np.right_shift,
    "shr.s32": _typed(np.right_shift, I32),
    "div.u32": np.floor_divide,
    "rem.u32": np.remainder,
    "select": np.where,
    "lop3.and_xor": lambda a, b, c: a & b ^ c,
    "prmt.b32": _permute,
    "max.u32": np.maximum,
    "min.u32": np.minimum,
    "max.s32": _typed(np.maximum, I32),
    "min.s32": _typed(np.minimum, I32),
    "div.full.f32": _typed(np.divide, F32),
    "abs.f32": _typed(np.abs, F32),
    "ex2.approx.ftz.f32": _typed(np.exp2, F32),
    "tanh.approx.f32": _typed(np.tanh, F32),
    "rcp.approx.ftz.f32": _typed(np.reciprocal, F32),
    "cvt.rn.f32.s32": _typed(np.asarray, I32, F32),
    "cvt.rn.f32.u32": _typed(np.asarray, U32, F32),
    "cvt.rzi.s32.f32": _typed(np.asarray, F32, I32),
    "cvt.rzi.u32.f32": _typed(np.asarray, F32, U32),
    "cvt.rn.tf32.f32": _nearest_tf32,
    "cvt.f32.f16": lambda x: _halves(x, F16)[0].view(U32),
    "cvt.f32.f16.high": lambda x: _halves(x, F16)[1].view(U32),
    "cvt.rn.bf16x2.f32": lambda high, low: _pair(low.view(F32), high.view(F32), BF16),
    "cvt.rn.f16x2.f32": lambda high, low: _pair(low.view(F32), high.view(F32), F16),
    "cvt.rn.f16x2.e4m3x2": _from_fp8(E4M3),
    "cvt.rn.f16x2.e5m2x2": _from_fp8(E5M2),
    **{name: _typed(fn, F32) for name, fn in MATH.items()},
    **{f"{name}.f32": _typed(fn, F32) for name, fn in _ARITHMETIC.items()},
    **{f"{name}.bf16x2": _paired(fn, BF16) for name, fn in _ARITHMETIC.items()},
    **{f"{name}.f16x2": _paired(fn, F16) for name, fn in _ARITHMETIC.items()},
    **{
        f"setp.{test}.{kind}": _typed(getattr(operator, test), dtype)
        for test in ("eq", "ne", "lt", "le", "gt", "ge")
        for kind, dtype in _KINDS.items()
    },
}
