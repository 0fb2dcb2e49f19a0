"""Reads the fields of XLA's `HloModuleProto` that the reader needs.

jaxlib's Python classes hide attributes such as dimension numbers and layouts. The serialised module
has them all, under field numbers that XLA never changes, and protobuf's wire format is too small to
be worth a dependency. The names are those of `xla/service/hlo.proto` and `xla/xla_data.proto`.
"""

from collections.abc import Callable
from typing import Any

type _Occurrences = list[Any]  # An int for each varint, bytes for everything else.
type _Decoder = Callable[[_Occurrences], Any]
type Schema = dict[str, tuple[int, _Decoder]]

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Message:
    """A message whose fields are attributes, decoded when read. Absent fields are zero or empty."""

    __slots__ = ("_fields", "_schema")

    def __init__(self, schema: Schema, data: bytes) -> None:
        self._schema = schema
        self._fields = _split(data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._schema:
            raise AttributeError(name)
        number, decode = self._schema[name]
        return decode(self._fields.get(number, []))


def _varint(data: bytes, position: int) -> tuple[int, int]:
    byte = data[position]
    value, shift = byte & 0x7F, 7
    while byte & 0x80:
        position += 1
        byte = data[position]
        value |= (byte & 0x7F) << shift
        shift += 7
    return value - (value >> 63 << 64), position + 1  # Two's complement in 64 bits.


def _split(data: bytes) -> dict[int, _Occurrences]:
    fields: dict[int, _Occurrences] = {}
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        wire_type = key & 7
        value: int | bytes
        if wire_type == _VARINT:
            value, position = _varint(data, position)
        else:
            if wire_type == _DELIMITED:
                length, position = _varint(data, position)
            else:
                length = {_FIXED32: 4, _FIXED64: 8}[wire_type]
            value = data[position : position + length]
            position += length
        fields.setdefault(key >> 3, []).append(value)
    return fields


def _int(occurrences: _Occurrences) -> int:
    return occurrences[-1] if occurrences else 0


def _ints(occurrences: _Occurrences) -> tuple[int, ...]:
    data, position, values = b"".join(occurrences), 0, []
    while position < len(data):
        value, position = _varint(data, position)
        values.append(value)
    return tuple(values)


def _str(occurrences: _Occurrences) -> str:
    return b"".join(occurrences).decode(errors="replace")


_bytes = b"".join


def _one(schema: Schema) -> _Decoder:
    return lambda occurrences: Message(schema, b"".join(occurrences))


def _many(schema: Schema) -> _Decoder:
    return lambda occurrences: [Message(schema, data) for data in occurrences]


def _in_order(**decoders: _Decoder) -> Schema:
    """The schema of a message whose fields are numbered 1, 2, 3 and so on."""
    return {name: (number, decode) for number, (name, decode) in enumerate(decoders.items(), 1)}


# Nested shapes and literals stay as bytes, which serve as a cache key and end the recursion.
SHAPE: Schema = {
    "element_type": (2, _int),
    "dimensions": (3, _ints),
    "tuple_shapes": (4, list),
    "layout": (5, _one({"minor_to_major": (1, _ints), "tiles": (6, tuple)})),
    "is_dynamic_dimension": (6, _ints),
}

# XLA's `PrimitiveType`: its name in HLO, in NumPy, and the field of `LiteralProto` that holds it.
ELEMENT_TYPES = {
    1: ("pred", "bool", 2),
    2: ("s8", "int8", 15),
    3: ("s16", "int16", 17),
    4: ("s32", "int32", 4),
    5: ("s64", "int64", 5),
    6: ("u8", "uint8", 3),
    7: ("u16", "uint16", 16),
    8: ("u32", "uint32", 6),
    9: ("u64", "uint64", 7),
    10: ("f16", "float16", 11),
    11: ("f32", "float32", 8),
    12: ("f64", "float64", 9),
    15: ("c64", "complex64", 12),
    16: ("bf16", "bfloat16", 13),
    18: ("c128", "complex128", 18),
    19: ("f8e5m2", "float8_e5m2", 19),
    20: ("f8e4m3fn", "float8_e4m3fn", 20),
    21: ("s4", "int4", 21),
    22: ("u4", "uint4", 22),
    23: ("f8e4m3b11fnuz", "float8_e4m3b11fnuz", 23),
    24: ("f8e5m2fnuz", "float8_e5m2fnuz", 24),
    25: ("f8e4m3fnuz", "float8_e4m3fnuz", 25),
    26: ("s2", "int2", 26),
    27: ("u2", "uint2", 27),
    28: ("f8e4m3", "float8_e4m3", 28),
    29: ("f8e3m4", "float8_e3m4", 29),
    32: ("f4e2m1fn", "float4_e2m1fn", 32),
    33: ("f8e8m0fnu", "float8_e8m0fnu", 33),
}
TUPLE, OPAQUE, TOKEN = 13, 14, 17

LITERAL: Schema = {
    "shape": (1, _bytes),
    "tuple_literals": (10, list),
    **{
        name: (field, _ints if name in ("s32", "s64", "u32", "u64") else _bytes)
        for name, _, field in ELEMENT_TYPES.values()
    },
}

_DOT = _in_order(
    lhs_contracting_dimensions=_ints,
    rhs_contracting_dimensions=_ints,
    lhs_batch_dimensions=_ints,
    rhs_batch_dimensions=_ints,
)
_RAGGED_DOT = _in_order(
    dot_dimension_numbers=_one(_DOT), lhs_ragged_dimensions=_ints, rhs_group_dimensions=_ints
)
_WINDOW_DIMENSION = _in_order(
    size=_int,
    stride=_int,
    padding_low=_int,
    padding_high=_int,
    window_dilation=_int,
    base_dilation=_int,
    window_reversal=_int,
)
_CONVOLUTION: Schema = {
    "kernel_input_feature_dimension": (3, _int),
    "kernel_output_feature_dimension": (4, _int),
    "kernel_spatial_dimensions": (6, _ints),
    "input_batch_dimension": (7, _int),
    "input_feature_dimension": (8, _int),
    "output_batch_dimension": (9, _int),
    "output_feature_dimension": (10, _int),
    "input_spatial_dimensions": (11, _ints),
    "output_spatial_dimensions": (12, _ints),
}
_GATHER = _in_order(
    offset_dims=_ints,
    collapsed_slice_dims=_ints,
    start_index_map=_ints,
    index_vector_dim=_int,
    operand_batching_dims=_ints,
    start_indices_batching_dims=_ints,
)
_SCATTER = _in_order(
    update_window_dims=_ints,
    inserted_window_dims=_ints,
    scatter_dims_to_operand_dims=_ints,
    index_vector_dim=_int,
    input_batching_dims=_ints,
    scatter_indices_batching_dims=_ints,
)
_PADDING = _in_order(edge_padding_low=_int, edge_padding_high=_int, interior_padding=_int)
_TRIANGULAR_SOLVE = _in_order(left_side=_int, lower=_int, unit_diagonal=_int, transpose_a=_int)

_INSTRUCTION: Schema = {
    "name": (1, _str),
    "opcode": (2, _str),
    "shape": (3, _bytes),
    "literal": (8, _bytes),
    "parameter_number": (9, _int),
    "tuple_index": (13, _int),
    "dimensions": (14, _ints),
    "window": (15, _one(_in_order(dimensions=_many(_WINDOW_DIMENSION)))),
    "convolution_dimension_numbers": (16, _one(_CONVOLUTION)),
    "slice_dimensions": (17, _many(_in_order(start=_int, limit=_int, stride=_int))),
    "exponent_bits": (18, _int),
    "mantissa_bits": (19, _int),
    "dynamic_slice_sizes": (20, _ints),
    "padding_config": (21, _one(_in_order(dimensions=_many(_PADDING)))),
    "custom_call_target": (28, _str),
    "dot_dimension_numbers": (30, _one(_DOT)),
    "fft_type": (31, _int),
    "fft_length": (32, _ints),
    "gather_dimension_numbers": (33, _one(_GATHER)),
    "gather_slice_sizes": (34, _ints),
    "id": (35, _int),
    "operand_ids": (36, _ints),
    "called_computation_ids": (38, _ints),
    "scatter_dimension_numbers": (48, _one(_SCATTER)),
    "feature_group_count": (50, _int),
    "precision_config": (51, _one(_in_order(operand_precision=_ints, algorithm=_int))),
    "batch_group_count": (58, _int),
    "triangular_solve_options": (59, _one(_TRIANGULAR_SOLVE)),
    "cholesky_options": (62, _one(_in_order(lower=_int))),
    "comparison_direction": (63, _str),
    "indices_are_sorted": (67, _int),
    "unique_indices": (69, _int),
    "comparison_type": (72, _str),
    "k": (81, _int),
    "largest": (85, _int),
    "ragged_dot_dimension_numbers": (90, _one(_RAGGED_DOT)),
    "comparison_order": (102, _str),
}
_COMPUTATION: Schema = {
    "name": (1, _str),
    "instructions": (2, _many(_INSTRUCTION)),
    "id": (5, _int),
    "root_id": (6, _int),
}
MODULE: Schema = {
    "name": (1, _str),
    "computations": (3, _many(_COMPUTATION)),
    "entry_computation_id": (6, _int),
}
