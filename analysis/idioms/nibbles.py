"""Nibbles that shifts and masks take out of words, in order, are 4-bit codes.

Along the last axis they are a view of the words, which XLA passes for nothing. Along another they
get one spelling, a shift and a cast. Either way a kernel can widen several at a time. The rule
follows each bit through the integer operations, so how the program spells them does not matter.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import BOOL, I4, U4, U32, DType
from analysis.idioms.matching import CAST, DEPTH, Replacement, cone, feeds_product, tabulate
from analysis.ir.index import Index
from analysis.ir.nodes import Apply, Constant, Load, Position
from analysis.ir.terms import Term
from analysis.program.graph import Op, Value

_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_JOINS = ("stack", "concatenate")
_EXPANSIONS = ("reshape", "broadcast_in_dim")
ENDINGS = ("and", *_SHIFTS[1:], *_JOINS)
_WIDEST = 32

# For each bit of a number, from the lowest, the bit of a word that it copies, or None for a zero.
type _Bits = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A value with one number for each of `words`, or with several along a new `axis`."""

    words: Value
    numbers: tuple[_Bits, ...]
    axis: int | None = None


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


def _constants(value: Value, axis: int | None) -> list[int] | None:
    """The numbers of a constant that varies at most along `axis`."""
    if value.scalar is not None:
        return [int(value.scalar)]
    ops, leaves = cone(value)
    length = value.shape[axis] if axis is not None and axis < len(value.shape) else 1
    if value.size > _WIDEST or value.size != length:
        return None
    if not all(isinstance(leaf.constant, np.ndarray) for leaf in leaves):
        return None
    return tabulate(ops, {leaf: np.asarray(leaf.constant) for leaf in leaves}, value).tolist()


def _joined(op: Op, first: _Fields, depth: int) -> _Fields | None:
    parts = [first, *(_fields(value, depth) for value in op.inputs[1:])]
    axis = op.params["axis" if op.name == "stack" else "dimension"]
    wanted = None if op.name == "stack" else axis
    if not all(part and part.words is first.words and part.axis == wanted for part in parts):
        return None
    return _Fields(first.words, tuple(bits for x in parts if x for bits in x.numbers), axis)


def _expanded(op: Op, found: _Fields) -> _Fields | None:
    """With the new axis that `op` adds, if that is all it does."""
    shape, old = op.output.shape, found.words.shape
    if found.axis is not None or op.params.get("dimensions"):
        return None
    for axis in reversed(range(len(shape))):
        others = tuple(d for d in range(len(shape)) if d != axis)
        keeps_order = tuple(op.params.get("broadcast_dimensions", others)) == others
        if shape == (*old[:axis], 1, *old[axis:]) and keeps_order:
            return dataclasses.replace(found, axis=axis)
    return None


def _cast(op: Op, found: _Fields) -> _Fields | None:
    source, target = op.inputs[0].dtype, op.output.dtype
    # A float of 16 bits holds any nibble, but would read a u32's top bit as no sign.
    is_exact = dtypes.bits(target) >= 16 and source != U32
    return found if _is_integer(source) and (_is_integer(target) or is_exact) else None


def _masked_or_shifted(op: Op, found: _Fields, other: Value) -> _Fields | None:
    if not (constants := _constants(other, found.axis)):
        return None
    count = max(len(found.numbers), len(constants))
    pairs = zip(itertools.cycle(found.numbers), itertools.cycle(constants))
    numbers = tuple(_applied(op, *pair) for pair in itertools.islice(pairs, count))
    return dataclasses.replace(found, numbers=numbers)


def _through(op: Op, depth: int) -> _Fields | None:
    """The fields of an operation's result, from those of its operands."""
    operands = sorted(op.inputs, key=lambda v: v.size, reverse=True)
    first, *others = operands if op.name == "and" else op.inputs
    if (found := _fields(first, depth)) is None:
        return None
    if op.name in _JOINS:
        found = _joined(op, found, depth)
    elif op.name in _EXPANSIONS:
        found = _expanded(op, found)
    elif op.name == CAST:
        found = _cast(op, found)
    else:
        found = _masked_or_shifted(op, found, *others)
    if found is None or not _is_integer(dtype := op.output.dtype):
        return found
    return dataclasses.replace(found, numbers=tuple(_extended(x, dtype) for x in found.numbers))


def _fields(value: Value, depth: int = DEPTH) -> _Fields | None:
    op = value.op
    if value.dtype not in dtypes.NAMES:
        return None
    if op and op.name in (*ENDINGS, "shift_left", CAST, *_EXPANSIONS):
        return _through(op, depth - 1) if depth else None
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


def _shifted(codes: DType, axis: int, result: Value, words: jax.Array) -> jax.Array:
    """The spelling that `as_nibble` reads back."""
    repeated = jnp.broadcast_to(jnp.expand_dims(words, axis), result.shape)
    places = lax.broadcasted_iota(np.int32, result.shape, axis)
    amounts = lax.mul(places, np.int32(4)).astype(words.dtype)
    return lax.shift_right_logical(repeated, amounts).astype(codes).astype(result.dtype)


def as_nibble(codes: Term) -> tuple[Load, Index] | None:
    """The word that a kernel takes a 4-bit code from, and which of its nibbles that is."""
    match codes:
        case Apply(kind, "convert", (Apply(_, "shift_right_logical", (Load() as word, amount)),)):
            if isinstance(amount, Apply) and amount.op == "convert":
                amount = amount.args[0]
        case _:
            return None
    match amount:
        case Apply(_, "mul", (Position(_, place), Constant(value=4))) if kind in (U4, I4):
            return word, place
    return None


def unpacked(op: Op) -> Replacement:
    result = op.output
    if not feeds_product(result) or not (found := _fields(result)) or found.axis is None:
        return None
    starts = range(0, dtypes.bits(found.words.dtype), 4)
    for codes in (U4, I4):
        if found.numbers != tuple(_extended(range(start, start + 4), codes) for start in starts):
            continue
        if found.axis == len(found.words.shape) and (layer := _layer_of(found.words)):
            words, steps = layer
            indices = [value for step in steps for value in step.inputs[1:]]
            return functools.partial(_viewed, codes, steps, result), [words, *indices]
        return functools.partial(_shifted, codes, found.axis, result), [found.words]
    return None
