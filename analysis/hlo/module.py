"""A parsed module as plain Python values: types, instructions and computations."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from analysis.hlo import proto
from analysis.hlo.errors import HloError

MAX_INSTRUCTIONS = 2_000_000
"""The most instructions accepted once calls are inlined, which can multiply them."""

type Value = Any
"""An array or a nested tuple of arrays. Constants stay NumPy arrays, so rules can read them."""


@dataclasses.dataclass(frozen=True)
class ArrayType:
    element: str
    dtype: np.dtype
    shape: tuple[int, ...]
    major_to_minor: tuple[int, ...]
    is_tiled: bool

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


type Type = ArrayType | tuple[Type, ...]
"""A pytree of arrays. A token carries no data, so it is the empty tuple."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Instruction:
    name: str
    file: str
    line: int | None
    opcode: str
    type: Type
    operands: tuple["Instruction", ...]
    called: tuple["Computation", ...]
    attributes: proto.Message

    @property
    def array(self) -> ArrayType:
        """The type of an instruction that must yield one array."""
        if not isinstance(self.type, ArrayType):
            raise TypeError(f"the result must be an array, not {describe(self.type)}")
        return self.type

    def error(self, cause: str) -> HloError:
        return HloError(f"{self.opcode} `{self.name}`: {cause}", self.line)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Computation:
    name: str
    instructions: tuple[Instruction, ...]  # Operands come before their users.
    parameters: tuple[Instruction, ...]
    root: Instruction
    inlined_size: int


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    entry: Computation
    has_64_bit_types: bool


def read_module(data: bytes, definitions: Sequence[tuple[str, int]], file: str) -> Module:
    """Decodes an `HloModuleProto`, given the name and line of each instruction in its text."""
    message = proto.Message(proto.MODULE, data)
    bodies = [(computation, computation.instructions) for computation in message.computations]
    written = _as_written(bodies, definitions)
    computations: dict[int, Computation] = {}
    types: set[Type] = set()
    for header, body in bodies:  # Callees come before their callers.
        instructions: dict[int, Instruction] = {}
        for fields in body:
            name, line = written.get(fields) or (fields.name, None)
            try:
                result_type = _read_type(fields.shape)
            except TypeError as error:
                raise HloError(f"`{name}` {error}", line) from None
            types.add(result_type)
            instructions[fields.id] = Instruction(
                name,
                file,
                line,
                fields.opcode,
                result_type,
                tuple(instructions[i] for i in fields.operand_ids),
                tuple(computations[i] for i in fields.called_computation_ids),
                fields,
            )
        ordered = tuple(instructions.values())
        parameters = [i for i in ordered if i.opcode == "parameter"]
        computations[header.id] = Computation(
            header.name,
            ordered,
            tuple(sorted(parameters, key=lambda i: i.attributes.parameter_number)),
            instructions[header.root_id],
            len(ordered) + sum(callee.inlined_size for i in ordered for callee in i.called),
        )
    entry = computations[message.entry_computation_id]
    if entry.inlined_size > MAX_INSTRUCTIONS:
        raise HloError(
            f"with its calls inlined, `{entry.name}` is over the limit of "
            f"{MAX_INSTRUCTIONS:,} instructions"
        )
    elements = {array.element for array in jax.tree.leaves(list(types))}
    return Module(message.name, entry, not elements.isdisjoint({"s64", "u64", "f64", "c128"}))


def _as_written(
    bodies: Sequence[tuple[proto.Message, list[proto.Message]]],
    definitions: Sequence[tuple[str, int]],
) -> dict[proto.Message, tuple[str, int]]:
    """Finds instructions in the text: XLA keeps no lines, and renumbers names that repeat."""
    by_id = [
        fields
        for _, body in sorted(bodies, key=lambda pair: pair[0].id)
        for fields in sorted(body, key=lambda fields: fields.id)
    ]
    if len(by_id) == len(definitions):
        pairs = dict(zip(by_id, definitions, strict=True))
        if all(_stem(fields.name) == _stem(name) for fields, (name, _) in pairs.items()):
            return pairs
    # The scan of the text missed some instructions, so only a name that appears once can be placed.
    lines: dict[str, int | None] = {}
    for name, number in definitions:
        lines[name] = None if name in lines else number
    return {fields: (fields.name, line) for fields in by_id if (line := lines.get(fields.name))}


def _stem(name: str) -> str:
    return name.rstrip("0123456789.")


@functools.lru_cache(maxsize=4096)
def _read_type(data: bytes) -> Type:
    message = proto.Message(proto.SHAPE, data)
    if message.element_type in (proto.TUPLE, proto.TOKEN, proto.OPAQUE):
        return tuple(_read_type(element) for element in message.tuple_shapes)
    if message.element_type not in proto.ELEMENT_TYPES:
        raise TypeError(f"has an element type that JAX lacks (number {message.element_type})")
    if any(message.is_dynamic_dimension):
        raise TypeError("has a dynamic dimension; only static shapes can be read")
    shape = message.dimensions
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise TypeError(f"has the impossible shape {list(shape)}")
    axes = tuple(range(len(shape)))
    order = message.layout.minor_to_major[::-1] or axes
    if tuple(sorted(order)) != axes:
        raise TypeError(f"has the layout {list(order[::-1])}, which must list each axis once")
    element, dtype, _ = proto.ELEMENT_TYPES[message.element_type]
    return ArrayType(element, jnp.dtype(dtype), shape, order, bool(message.layout.tiles))


def read_literal(data: bytes) -> Value:
    """Decodes a `LiteralProto`, whose elements are in the order of its layout."""
    message = proto.Message(proto.LITERAL, data)
    array = _read_type(message.shape)
    if not isinstance(array, ArrayType):
        return tuple(read_literal(element) for element in message.tuple_literals)
    elements = getattr(message, array.element)
    if isinstance(elements, bytes):
        if jax.dtypes.itemsize_bits(array.dtype) < 8:  # XLA sign-extends; NumPy wants zeros.
            mask = 2 ** jax.dtypes.itemsize_bits(array.dtype) - 1
            elements = (np.frombuffer(elements, np.uint8) & mask).tobytes()
        flat = np.frombuffer(elements, array.dtype)
    else:
        flat = np.array(elements, np.int64).astype(array.dtype)
    physical = flat.reshape([array.shape[axis] for axis in array.major_to_minor])
    return physical.transpose(np.argsort(array.major_to_minor).tolist())


_ELEMENT_NAMES = {dtype: element for element, dtype, _ in proto.ELEMENT_TYPES.values()}


def describe(value: Value | Type) -> str:
    """Writes a type, or the type of a value, as HLO does."""
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    element = _ELEMENT_NAMES.get(value.dtype.name, value.dtype.name)
    return f"{element}[{','.join(map(str, value.shape))}]"
