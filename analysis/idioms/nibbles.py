"""Nibbles that shifts and masks take out of words, in order, are those words seen as 4-bit codes.

XLA passes that view for nothing, and a kernel widens such codes several at a time. The rule follows
each bit through the integer operations, so their spelling does not matter.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import BOOL, I4, U4, U32, DType
from analysis.idioms.matching import CAST, DEPTH, Replacement, cone, feeds_product, tabulate
from analysis.program.graph import Op, Value

_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_JOINS = ("stack", "concatenate")
ENDINGS = ("and", *_SHIFTS[1:], *_JOINS)
_WIDEST = 32

# For each bit of a number, from the lowest, the bit of a word that it copies, or None for a zero.
type _Bits = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A value with one number for each of `words`, or with several along a new last axis."""

    words: Value
    numbers: tuple[_Bits, ...]


def _is_integer(dtype: DType) -> bool:
    return dtype in dtypes.NAMES and dtype != BOOL and not dtypes.is_float(dtype)


def _extended(bits: Sequence[int | None], dtype: DType) -> _Bits:
    """The low bits that an integer type holds, with its sign or with zeros above them."""
    low = tuple(bits[: dtypes.bits(dtype)])
    return low + (low[-1] if dtypes.is_signed(dtype) else None,) * (_WIDEST - len(low))


def _applied(op: Op, bits: _Bits, constant: int) -> _Bits:
    """A mask or a shift by `constant`."""
    own = bits[: dtypes.bits(op.output.dtype)]
    if op.name == "and":
        return tuple(bit if constant >> i & 1 else None for i, bit in enumerate(own))
    amount = constant if 0 <= constant < len(own) else len(own)
    if op.name == "shift_left":
        return (None,) * amount + own
    return own[amount:] + (own[-1] if op.name == "shift_right_arithmetic" else None,) * amount


def _constants(value: Value) -> list[int] | None:
    """The numbers of a constant that varies at most along its last axis."""
    if value.scalar is not None:
        return [int(value.scalar)]
    ops, leaves = cone(value)
    if value.size > _WIDEST or value.shape[-1:] not in ((), (value.size,)):
        return None
    if not all(isinstance(leaf.constant, np.ndarray) for leaf in leaves):
        return None
    return tabulate(ops, {leaf: np.asarray(leaf.constant) for leaf in leaves}, value).tolist()


def _through(op: Op, depth: int) -> _Fields | None:
    """The fields of an operation's result, from those of its operands."""
    first, *others = op.inputs
    if op.name == "and" and _constants(first):
        first, others = others[0], [first]
    if (found := _fields(first, depth - 1)) is None:
        return None
    shape, dtype, numbers = found.words.shape, op.output.dtype, found.numbers
    if op.output.shape not in (shape, (*shape, *op.output.shape[-1:])):
        return None
    if op.name in _JOINS:
        parts = [found, *(_fields(value, depth - 1) for value in others)]
        axis = op.params["axis" if op.name == "stack" else "dimension"]
        if axis != len(shape) or not all(part and part.words is found.words for part in parts):
            return None
        numbers = tuple(bits for part in parts if part for bits in part.numbers)
    elif op.name == "reshape" or op.name == "broadcast_in_dim":
        kept = op.params.get("broadcast_dimensions") or op.params.get("dimensions")
        if op.output.size != first.size or tuple(kept or ()) not in ((), tuple(range(len(shape)))):
            return None
    elif op.name == CAST:
        # A float of 16 bits holds any nibble, but would read a u32's top bit as no sign.
        is_exact = dtypes.bits(dtype) >= 16 and first.dtype != U32
        if not _is_integer(first.dtype) or not (_is_integer(dtype) or is_exact):
            return None
    elif not (constants := _constants(others[0])):
        return None
    elif len(constants) > 1 and len(op.output.shape) == len(shape):
        return None  # They vary from word to word.
    else:
        places = range(max(len(numbers), len(constants)))
        numbers = tuple(
            _applied(op, numbers[i % len(numbers)], constants[i % len(constants)]) for i in places
        )
    if _is_integer(dtype):
        numbers = tuple(_extended(bits, dtype) for bits in numbers)
    return _Fields(found.words, numbers)


def _fields(value: Value, depth: int = DEPTH) -> _Fields | None:
    op = value.op
    if value.dtype not in dtypes.NAMES:
        return None
    if op and op.name in (*ENDINGS, "shift_left", CAST, "reshape", "broadcast_in_dim"):
        return _through(op, depth) if depth else None
    if not _is_integer(value.dtype) or not value.shape or dtypes.bits(value.dtype) < 8:
        return None
    return _Fields(value, (_extended(range(_WIDEST), value.dtype),))


def _layer_of(words: Value) -> tuple[Value, list[Op]] | None:
    """The array in memory that holds `words`, and the steps that cut them from it."""
    steps: list[Op] = []
    while (op := words.op) and op.name in ("squeeze", "slice", "dynamic_slice"):
        source = op.inputs[0]
        if source.shape[-1] != words.shape[-1] or op.params.get("strides") or words.shape[-1] == 1:
            return None
        steps.insert(0, op)
        words = source
    # XLA would have to store anything else before it could give a view of it.
    return (words, steps) if words.op is None else None


def _viewed(
    codes: DType, steps: Sequence[Op], result: Value, words: jax.Array, *starts: jax.Array
) -> jax.Array:
    view, given = lax.bitcast_convert_type(words, codes), iter(starts)
    for op in steps:
        shape = *op.output.shape, view.shape[-1]
        if op.name == "squeeze":
            view = view.reshape(shape)
        elif op.name == "slice":
            limits = *op.params["limit_indices"], shape[-1]
            view = lax.slice(view, (*op.params["start_indices"], 0), limits)
        else:
            at = [next(given) for _ in op.inputs[1:]]
            at = [*at, lax.full_like(at[0], 0)]
            view = lax.dynamic_slice(view, at, shape, allow_negative_indices=False)
    return view.astype(result.dtype)


def unpacked(op: Op) -> Replacement:
    result = op.output
    if not feeds_product(result) or not (found := _fields(result)):
        return None
    starts = range(0, dtypes.bits(found.words.dtype), 4)
    for codes in (U4, I4):
        in_order = tuple(_extended(range(start, start + 4), codes) for start in starts)
        if found.numbers == in_order and (layer := _layer_of(found.words)):
            words, steps = layer
            indices = [value for step in steps for value in step.inputs[1:]]
            return functools.partial(_viewed, codes, steps, result), [words, *indices]
    return None
