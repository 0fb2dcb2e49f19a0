"""Rules for the opcodes that work on each element alone."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.hlo.module import Instruction, Value

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": lax.abs,
    "acos": lax.acos,
    "acosh": lax.acosh,
    "add": lax.add,
    "and": lax.bitwise_and,
    "asin": lax.asin,
    "asinh": lax.asinh,
    "atan2": lax.atan2,
    "atanh": lax.atanh,
    "cbrt": lax.cbrt,
    "ceil": lax.ceil,
    "clamp": lax.clamp,
    "complex": lax.complex,
    "cosh": lax.cosh,
    "cosine": lax.cos,
    "count-leading-zeros": lax.clz,
    "divide": lax.div,
    "erf": lax.erf,
    "exp2": lax.exp2,
    "exponential": lax.exp,
    "exponential-minus-one": lax.expm1,
    "floor": lax.floor,
    "fma": lambda *operands: lax.fma(*operands),  # type: ignore[attr-defined]  # Since JAX 0.12.
    "imag": jnp.imag,
    "is-finite": lax.is_finite,
    "log": lax.log,
    "log-plus-one": lax.log1p,
    "log2": jnp.log2,
    "logistic": lax.logistic,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "popcnt": lax.population_count,
    "power": lambda x, y: lax.pow(x, y) if jnp.issubdtype(x.dtype, np.inexact) else jnp.pow(x, y),
    "real": jnp.real,
    "remainder": lax.rem,
    "round-nearest-afz": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round-nearest-even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "rsqrt": lax.rsqrt,
    "select": lambda which, on_true, on_false: lax.select_n(which, on_false, on_true),
    "shift-left": lax.shift_left,
    "shift-right-arithmetic": lax.shift_right_arithmetic,
    "shift-right-logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "sinh": lax.sinh,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "xor": lax.bitwise_xor,
}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}


def canonical_opcode(instruction: Instruction) -> str:
    """The opcode, with arithmetic on booleans named as the logic that lax requires."""
    if instruction.opcode in _ON_BOOLEANS and instruction.array.element == "pred":
        return _ON_BOOLEANS[instruction.opcode]
    return instruction.opcode


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, np.floating))


def unify_floats(instruction: Instruction, operands: Sequence[Value]) -> Sequence[Value]:
    """Gives floats one precision: HLO lets an instruction mix them, and lax does not."""
    dtypes = {x.dtype for x in (*operands, instruction.array) if is_float(x.dtype)}
    if len(dtypes) < 2:
        return operands
    widest = np.float64 if np.dtype(np.float64) in dtypes else np.float32
    return [lax.convert_element_type(x, widest) if is_float(x.dtype) else x for x in operands]


def _apply(instruction: Instruction, *operands: Value) -> Value:
    return _FUNCTIONS[canonical_opcode(instruction)](*unify_floats(instruction, operands))


def _compare(instruction: Instruction, *operands: Value) -> Value:
    attributes = instruction.attributes
    operands = tuple(unify_floats(instruction, operands))
    order = (attributes.comparison_type + attributes.comparison_order).upper()
    if "TOTAL" in order and is_float(operands[0].dtype):
        operands = tuple(map(total_order_key, operands))
    return _COMPARISONS[attributes.comparison_direction](*operands)


def total_order_key(x: Value) -> Value:
    """Integers that order floats as -NaN < -inf < ... < -0 < +0 < ... < inf < NaN."""
    width = jax.dtypes.itemsize_bits(x.dtype)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{width}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _convert(instruction: Instruction, x: Value) -> Value:
    return lax.convert_element_type(x, instruction.array.dtype)


def _bitcast_convert(instruction: Instruction, x: Value) -> Value:
    return lax.bitcast_convert_type(x, instruction.array.dtype)


def _reduce_precision(instruction: Instruction, x: Value) -> Value:
    attributes = instruction.attributes
    return lax.reduce_precision(x, attributes.exponent_bits, attributes.mantissa_bits)


RULES: dict[str, Callable[..., Value]] = {
    "bitcast-convert": _bitcast_convert,
    "compare": _compare,
    "convert": _convert,
    "reduce-precision": _reduce_precision,
    **dict.fromkeys(_FUNCTIONS, _apply),
}
