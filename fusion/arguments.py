"""Reads the axes and integers that the split and partition functions take."""

from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(value: object) -> bool:
    """Whether `value`, or anything in a nested sequence, is unknown while tracing."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def canonical_axis(name: str, axis: int, shape: tuple[int, ...]) -> int:
    """`axis` counted from the front."""
    if not _is_integer(axis) or is_traced(axis):
        raise TypeError(f"{name} needs an axis that is a static integer, but got {axis!r}.")
    if not -len(shape) <= int(axis) < len(shape):
        raise ValueError(f"{name} got axis {axis}, which is out of range for shape {shape}.")
    return int(axis) % len(shape)


def static_integers(name: str, what: str, value: object) -> np.ndarray:
    """`value` as an array of Python integers, which neither wrap nor narrow to 32 bits."""
    entries = np.array(np.asarray(value) if isinstance(value, jax.Array) else value, dtype=object)
    if not all(_is_integer(entry) for entry in entries.flat):
        raise TypeError(f"{name} needs {what} of an integer type, but got {value!r}.")
    return np.array([int(entry) for entry in entries.flat], dtype=object).reshape(entries.shape)


def _is_integer(value: object) -> bool:
    if hasattr(value, "dtype"):
        return getattr(value, "ndim", 0) == 0 and jnp.issubdtype(value.dtype, jnp.integer)
    return isinstance(value, Integral) and not isinstance(value, bool)
