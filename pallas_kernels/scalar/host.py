"""What both interpreters share: the math library in NumPy, and checked global memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from analysis import dtypes
from analysis.rules.elementwise import LIBRARY
from pallas_kernels.scalar.formats import memory_type


def _round_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_NOT_IN_NUMPY = {
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "round": _round_away,
    "fma": lambda x, y, z: (np.float64(x) * y + z).astype(np.float32),
}
MATH: dict[str, Callable[..., np.ndarray]] = {
    f: _NOT_IN_NUMPY.get(f) or getattr(np, f) for f in (*LIBRARY, "fma")
}


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` as the tensor cores give it: in f32, or exactly for integers.

    They give `b.T @ a.T` the same bits. BLAS in f32 does not, as its order depends on the layouts.
    """
    total = a.astype(np.float64) @ b.astype(np.float64)
    return total.astype(np.int32 if a.dtype == dtypes.I8 else np.float32)


class Buffer:
    """An array as a GPU holds it: flat, in its memory type, with the low nibble first."""

    def __init__(self, array: np.ndarray, writable: bool = False) -> None:
        self.array = array
        self.flat = np.ascontiguousarray(array).reshape(-1).view(memory_type(array.dtype))
        if dtypes.bits(array.dtype) < 8:
            nibbles = np.pad(self.flat & 15, (0, self.flat.size % 2))
            self.flat = nibbles[::2] | nibbles[1::2] << 4
        self.written = np.zeros(self.flat.size, bool) if writable else None

    def _check(self, places: np.ndarray) -> None:
        if places.size and not 0 <= places.min() <= places.max() < self.flat.size:
            reached = f"{places.min()} to {places.max()}"
            raise IndexError(f"a kernel reached elements {reached} of an array of {self.flat.size}")

    def read(self, places: ArrayLike, mask: ArrayLike) -> np.ndarray:
        """The elements at `places`, and zero where masked."""
        places, mask = np.broadcast_arrays(places, mask)
        self._check(chosen := places[mask])
        if self.written is not None and self.written[chosen].any():
            raise RuntimeError("a kernel read an element that it had already overwritten")
        result = np.zeros(mask.shape, self.flat.dtype)
        result[mask] = self.flat[chosen]
        return result

    def write(self, places: ArrayLike, values: np.ndarray, mask: ArrayLike) -> None:
        if self.written is None or values.dtype != self.flat.dtype:
            raise TypeError(f"a kernel stored {values.dtype} in an input, or in {self.flat.dtype}")
        places, values, mask = np.broadcast_arrays(places, values, mask)
        self._check(chosen := places[mask])
        self.flat[chosen], self.written[chosen] = values[mask], True

    def add(self, places: ArrayLike, values: np.ndarray, mask: ArrayLike) -> None:
        if self.written is None or values.dtype != self.flat.dtype:
            raise TypeError(f"a kernel added {values.dtype} to an input, or to {self.flat.dtype}")
        places, values, mask = np.broadcast_arrays(places, values, mask)
        self._check(chosen := places[mask])
        with np.errstate(all="ignore"):
            np.add.at(self.flat, chosen, values[mask])


def allocate(
    arguments: Sequence[ArrayLike],
    types: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> tuple[list[Buffer], list[Buffer]]:
    """A kernel's inputs and outputs. Each output in `aliases` is one buffer with its input."""
    inputs = [Buffer(np.asarray(argument)) for argument in arguments]
    outputs = [Buffer(np.zeros(out.shape, out.dtype), writable=True) for out in types]
    for output, base in aliases.items():
        copy = np.array(arguments[base], order="C").reshape(types[output].shape)
        inputs[base] = outputs[output] = Buffer(copy, writable=True)
    return inputs, outputs


def collect(outputs: Sequence[Buffer], aliases: Mapping[int, int]) -> list[np.ndarray]:
    """The arrays of a finished kernel, which must have written every element of a new one."""
    for number, output in enumerate(outputs):
        if number not in aliases and not np.all(output.written):
            raise RuntimeError(f"a kernel left elements of its output {number} unwritten")
    return [output.array for output in outputs]
