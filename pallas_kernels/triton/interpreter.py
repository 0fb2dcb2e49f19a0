"""Runs Triton source on NumPy arrays, one block after another.

Triton's own interpreter computes bf16 wrongly, misrounds narrowing casts, and must be switched on
for a whole process before Triton is imported. This one covers only what the emitter writes. It also
raises on any access outside an array, and on any output element that no block wrote.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from analysis import dtypes
from pallas_kernels.scalar import host


@dataclasses.dataclass(frozen=True)
class Pointer:
    buffer: host.Buffer
    offsets: np.ndarray | int = 0

    def __add__(self, offsets: np.ndarray | int) -> Pointer:
        return Pointer(self.buffer, np.add(self.offsets, offsets, dtype=np.int64))

    def to(self, dtype: dtypes.DType) -> Pointer:
        self.buffer.flat = self.buffer.flat.view(dtype)
        return self


def _load(
    pointer: Pointer, mask: np.ndarray | bool = True, other: np.ndarray | float = 0
) -> np.ndarray:
    return pointer.buffer.read(pointer.offsets, mask)


def _store(pointer: Pointer, value: np.ndarray, mask: np.ndarray | bool = True) -> None:
    pointer.buffer.write(pointer.offsets, value, mask)


def _atomic_add(
    pointer: Pointer, value: np.ndarray, mask: np.ndarray | bool = True, sem: str = ""
) -> None:
    pointer.buffer.add(pointer.offsets, value, mask)


def _cast(x: np.ndarray, dtype: dtypes.DType, bitcast: bool = False) -> np.ndarray:
    return np.asarray(x).view(dtype) if bitcast else np.asarray(x).astype(dtype)


def _dot(a: np.ndarray, b: np.ndarray, total: np.ndarray | None, **options: object) -> np.ndarray:
    return host.product(a, b) if total is None else total + host.product(a, b)


def _assembly(
    code: str, constraints: str, args: Sequence[np.ndarray], dtype: dtypes.DType, **_: object
) -> np.ndarray:
    return {"ex2": np.exp2, "tanh": np.tanh, "rcp": np.reciprocal}[code.split(".")[0]](*args)


_LANGUAGE = {
    **{dtype.name: dtype for dtype in dtypes.NAMES},
    "int1": dtypes.BOOL,
    "int64": np.dtype(np.int64),
    "uint64": np.dtype(np.uint64),
    "float8e4nv": dtypes.E4M3,
    "float8e5": dtypes.E5M2,
    **{
        f: getattr(np, f) for f in ("abs", "where", "broadcast_to", "reshape", "maximum", "minimum")
    },
    "arange": functools.partial(np.arange, dtype=np.int32),
    "full": np.full,
    "pointer_type": lambda dtype: dtype,
    "fma": host.MATH["fma"],
    "reduce": lambda x, axis, op, keep_dims: op.reduce(x, axis, x.dtype, keepdims=keep_dims),
    "dot": _dot,
    "max": np.max,
    "load": _load,
    "store": _store,
    "atomic_add": _atomic_add,
    "debug_barrier": lambda: None,
    "cast": _cast,
    "inline_asm_elementwise": _assembly,
}


def run(
    source: str,
    name: str,
    grid: int,
    out_types: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    *arguments: np.ndarray,
) -> list[np.ndarray]:
    """The outputs of `grid` blocks of the function `name` in `source`."""
    language = types.SimpleNamespace(**_LANGUAGE)
    scope: dict[str, Any] = {"tl": language, "libdevice": types.SimpleNamespace(**host.MATH)}
    scope |= {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}
    exec(source, scope)
    inputs, outputs = host.allocate(arguments, out_types, aliases)
    buffers = [*inputs, *(x for number, x in enumerate(outputs) if number not in aliases)]
    with np.errstate(all="ignore"):
        for block in range(grid):
            language.program_id = lambda axis, block=block: np.int32(block)
            scope[name](*map(Pointer, buffers))
    return host.collect(outputs, aliases)
