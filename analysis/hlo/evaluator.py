"""Evaluates a computation with lax, one instruction at a time.

A rule takes the instruction, then a function for each computation that the instruction calls, then
the values of its operands. XLA's parser checks only syntax, so this is also where a module is
verified: lax checks the operands, and each result must have the type that the text declares.
"""

import functools
import types
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np
from jax import lax

from analysis.hlo import elementwise, linear_algebra, movement, reductions, sorting
from analysis.hlo.errors import HloError
from analysis.hlo.module import ArrayType, Computation, Instruction, Type, Value, describe
from analysis.hlo.opaque import opaque

# Custom calls that say where a value lives, and leave it as it is.
_ANNOTATIONS = frozenset(
    {"LayoutConstraint", "Sharding", "annotate_device_placement", "xla.sdy.FuncResultSharding"}
)
# What lax raises for operands or attributes that make no sense, or a rule for a misplaced tuple.
_MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, AssertionError)
_CALL = compile("function(*args)", "", "eval")

type _Frame = Generator[tuple[Computation, Sequence[Value]], Value, Value]


def evaluate(computation: Computation, *arguments: Value) -> Value:
    """Applies a computation. Calls are inlined on a stack of our own, so they nest to any depth."""
    _check_arguments(computation, arguments)
    stack, result = [_frame(computation, arguments)], None
    while stack:
        try:
            stack.append(_frame(*stack[-1].send(result)))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return result


def _frame(computation: Computation, arguments: Sequence[Value]) -> _Frame:
    """Yields each call to inline, is sent its result, and returns the value of the root."""
    values: dict[Instruction, Value] = {}
    for instruction in computation.instructions:
        operands = [values[operand] for operand in instruction.operands]
        try:
            if instruction.opcode == "parameter":
                result = arguments[instruction.attributes.parameter_number]
            elif _is_call(instruction):
                (callee,) = instruction.called
                _check_arguments(callee, operands)
                result = yield callee, operands
            else:
                result = None
            with jax.named_scope(instruction.name):
                values[instruction] = _at(instruction, _finish, instruction, operands, result)
        except HloError:
            raise
        except (*_MALFORMED, NotImplementedError) as error:
            raise instruction.error(
                str(error) or "its operands or attributes are invalid"
            ) from error
    return values[computation.root]


def _at(instruction: Instruction, function: Callable[..., Value], *args: Value) -> Value:
    """Calls `function` from a frame that has the instruction's file, line and name.

    JAX takes each equation's source from the innermost frame outside its libraries, so reports and
    errors then point into the module, and not at whoever loaded it.
    """
    code = _CALL.replace(
        co_filename=instruction.file,
        co_firstlineno=instruction.line or 0,
        co_name=instruction.name,
        co_qualname=instruction.name,
    )
    return types.FunctionType(code, {"function": function, "args": args})()


def _finish(instruction: Instruction, operands: Sequence[Value], result: Value | None) -> Value:
    return _conform(_apply(instruction, operands) if result is None else result, instruction.type)


def _is_call(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return instruction.attributes.custom_call_target == "__triton" and bool(instruction.called)
    return instruction.opcode in ("call", "fusion")


def _apply(instruction: Instruction, operands: Sequence[Value]) -> Value:
    if instruction.opcode in _RULES:
        bodies = [functools.partial(evaluate, callee) for callee in instruction.called]
        return _RULES[instruction.opcode](instruction, *bodies, *operands)
    target = instruction.attributes.custom_call_target
    if target in _ANNOTATIONS and len(operands) == 1:
        return operands[0]
    if target == "TopK" and len(operands) == 1:
        return sorting.top_k_call(instruction, *operands)
    return opaque(instruction, operands)


def _check_arguments(callee: Computation, arguments: Sequence[Value]) -> None:
    expected = tuple(parameter.type for parameter in callee.parameters)
    if not _fits(tuple(arguments), expected):
        raise TypeError(
            f"`{callee.name}` takes {describe(expected)}, but is given {describe(tuple(arguments))}"
        )


def _fits(value: Value, declared: Type) -> bool:
    """Whether a value has a type, up to the precision of floats, which HLO leaves free."""
    if isinstance(declared, ArrayType):
        return (
            not isinstance(value, tuple)
            and value.shape == declared.shape
            and (
                value.dtype == declared.dtype
                or (elementwise.is_float(value.dtype) and elementwise.is_float(declared.dtype))
            )
        )
    return (
        isinstance(value, tuple)
        and len(value) == len(declared)
        and all(map(_fits, value, declared))
    )


def _conform(value: Value, declared: Type) -> Value:
    if not _fits(value, declared):
        raise TypeError(f"it is declared as {describe(declared)}, but yields {describe(value)}")
    return _cast(value, declared)


def _cast(value: Value, declared: Type) -> Value:
    if isinstance(declared, tuple):
        return tuple(map(_cast, value, declared))
    if value.dtype == declared.dtype:
        return value
    return lax.convert_element_type(value, declared.dtype)


def _while(
    _: Instruction, body: Callable[..., Value], condition: Callable[..., Value], init: Value
) -> Value:
    return lax.while_loop(condition, body, init)


def _conditional(instruction: Instruction, *rest: Value) -> Value:
    count = len(instruction.called)
    bodies, (selector, *operands) = rest[:count], rest[count:]
    branches = [functools.partial(body, x) for body, x in zip(bodies, operands, strict=True)]
    if selector.dtype == np.bool_:
        return lax.cond(selector, *branches)
    # XLA takes the last branch for a negative index, where lax would take the first.
    return lax.switch(lax.select(selector < 0, np.int32(count - 1), selector), branches)


def _async_start(instruction: Instruction, body: Callable[..., Value], *operands: Value) -> Value:
    """Runs at once. The result is the operands, the output and some state that nothing reads."""
    if not isinstance(instruction.type, tuple):
        raise TypeError(f"the result must be a tuple, not {describe(instruction.type)}")
    state = jax.tree.map(lambda t: lax.full(t.shape, 0, t.dtype), instruction.type[2:])
    return (operands, body(*operands), *state)


_RULES: dict[str, Callable[..., Value]] = {
    "async-done": lambda _, *rest: rest[-1][1],
    "async-start": _async_start,
    "conditional": _conditional,
    "while": _while,
}
for _family in (elementwise, linear_algebra, movement, reductions, sorting):
    _RULES.update(_family.RULES)
