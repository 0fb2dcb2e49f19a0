"""The primitives that are matrix products: their axes, and the arithmetic that they ask for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax import lax

from analysis import dtypes
from analysis.dtypes import BF16, F16, F32, FP8, I8, I32, DType, holds, is_float
from analysis.ir.index import Index, flatten, unflatten
from analysis.ir.nodes import Node, convert, unwidened
from analysis.program.graph import PRODUCTS, Op
from analysis.reasons import Refusal

NAMES = PRODUCTS

# The role of one axis of an array: a coordinate, and which of its digits.
type Role = tuple[str, int]


@dataclasses.dataclass(frozen=True)
class Axes:
    """Which digit of which coordinate each axis of a product's operands and result is.

    Attributes:
        ragged: the coordinate that is cut into components, if one is.
        shared: how many consecutive batch coordinates share a row of extents (0 for all).
    """

    lhs: tuple[Role, ...]
    rhs: tuple[Role, ...]
    result: tuple[Role, ...]
    digits: Mapping[str, Sequence[int]]
    ragged: str | None
    shared: int

    def extent(self, name: str) -> int:
        return math.prod(self.digits[name])

    def locate(self, roles: Sequence[Role], at: Mapping[str, Index]) -> tuple[Index, ...]:
        """The coordinates in an operand or the result of the product's coordinates `at`."""
        return tuple(unflatten(at[name], self.digits[name])[digit] for name, digit in roles)

    def join(self, name: str, in_result: Sequence[Index]) -> Index:
        """One coordinate of the product, from coordinates in its result."""
        found = dict(zip(self.result, in_result, strict=True))
        sizes = self.digits[name]
        return flatten([found[name, digit] for digit in range(len(sizes))], sizes)


def _dimensions(op: Op) -> tuple[lax.DotDimensionNumbers, int | None, int | None]:
    """Dimension numbers, the ragged axis of the left operand, and the group axis of the right."""
    if op.name == "dot_general":
        return op.params["dimension_numbers"], None, None
    if op.name == "grouped_dot":
        inner = {"rows": (1, 1), "rows_transposed": (1, 2), "contraction": (0, 0)}[
            op.params["mode"]
        ]
        return (((inner[0],), (inner[1],)), ((), ())), 0, 0 if inner[0] else None
    numbers = op.params["ragged_dot_dimension_numbers"]
    if op.params.get("group_offset") is not None:
        raise Refusal("JAX does not define group_offset", "use fusion.partition")
    (ragged,), (_, (batch, _)) = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers
    group = next(iter(numbers.rhs_group_dimensions), None)
    # Batch elements are independent, so grouping them changes nothing.
    return numbers.dot_dimension_numbers, None if ragged in batch else ragged, group


def axes(op: Op) -> Axes:
    ((lhs_k, rhs_k), (lhs_b, rhs_b)), ragged, group = _dimensions(op)
    x, y = op.inputs[0].shape, op.inputs[1].shape
    digits: dict[str, list[int]] = {name: [] for name in "bgmnk"}
    lhs: dict[int, Role] = {}
    rhs: dict[int, Role] = {}

    def add(name: str, size: int) -> Role:
        digits[name].append(size)
        return name, len(digits[name]) - 1

    for name, left, right in (("b", lhs_b, rhs_b), ("k", lhs_k, rhs_k)):
        for i, j in zip(left, right, strict=True):
            lhs[i] = rhs[j] = add(name, x[i])
    result = [lhs[i] for i in lhs_b]
    cut = None if ragged is None else "k" if ragged in lhs_k else "m"
    if cut == "k":
        if len(lhs_k) > 1:
            raise Refusal("a ragged contraction has other contracted axes beside it")
        result.insert(0, add("g", op.output.shape[0]))
    elif group is not None:
        rhs[group] = add("g", y[group])
    for i in range(len(x)):
        if i not in lhs:
            lhs[i] = add("b" if cut == "m" and i != ragged else "m", x[i])
            result.append(lhs[i])
    for j in range(len(y)):
        if j not in rhs:
            rhs[j] = add("n", y[j])
            result.append(rhs[j])
    rows = math.prod(op.inputs[2].shape[:-1]) if cut else 1
    return Axes(
        tuple(lhs[i] for i in range(len(x))),
        tuple(rhs[j] for j in range(len(y))),
        tuple(result),
        digits,
        cut,
        0 if rows <= 1 else math.prod(digits["b"]) // rows,
    )


_Preset = lax.DotAlgorithmPreset
_ALGORITHMS: dict[object, tuple[DType, bool]] = {
    _Preset.BF16_BF16_F32: (BF16, False),
    _Preset.F16_F16_F32: (F16, False),
    _Preset.TF32_TF32_F32: (F32, False),
    # Full f32 is at least as accurate as the algorithms that build it from several passes.
    _Preset.F32_F32_F32: (F32, True),
    _Preset.TF32_TF32_F32_X3: (F32, True),
    _Preset.BF16_BF16_F32_X3: (F32, True),
    _Preset.BF16_BF16_F32_X6: (F32, True),
    _Preset.BF16_BF16_F32_X9: (F32, True),
}


def has_algorithm(op: Op) -> bool:
    """Whether its `precision` names a dot algorithm, and is not a level for each operand."""
    # A `DotAlgorithm` is a tuple too.
    return isinstance(op.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)


def arithmetic(op: Op, operands: Sequence[Node], left: int) -> tuple[list[Node], DType, bool]:
    """`operands` in a type of the tensor cores, the accumulator's type, and whether f32 is exact.

    The first `left` of `operands` are left operands.
    """
    precision, out = op.params["precision"], op.output.dtype
    declared = {value.dtype for value in op.inputs[:2]}
    exact = False
    if not has_algorithm(op):
        exact = lax.Precision.HIGHEST in (precision or ())
    elif precision is not _Preset.DEFAULT:
        if precision not in _ALGORITHMS or not all(map(is_float, (*declared, out))):
            raise Refusal(f"no kernel follows the dot algorithm {precision}", "use BF16_BF16_F32")
        dtype, exact = _ALGORITHMS[precision]
        return [convert(node, dtype) for node in operands], F32, exact
    if len(declared) > 1 and not declared <= set(FP8):
        operands = [convert(node, out) for node in operands]  # As JAX lowers mixed operands.
    narrow = [unwidened(node) for node in operands]
    sources = {node.dtype for node in narrow}
    if not is_float(out):
        if out == dtypes.BOOL or not all(holds(I8, source) for source in sources):
            found = " and ".join(sorted(dtypes.NAMES[source] for source in sources))
            raise Refusal(
                f"the tensor cores have no integer product of {found}",
                "use int8 operands, or floating point",
            )
        return [convert(node, I8) for node in narrow], I32, False
    sides = ({node.dtype for node in side} for side in (operands[:left], operands[left:]))
    if declared <= set(FP8) and all(len(side) == 1 for side in sides):
        return list(operands), F32, False
    for dtype in (F16, BF16) if F16 in declared | sources else (BF16,):
        # A computed 16-bit value may be wider in a kernel, but never needs to be.
        if all(holds(dtype, source) for source in sources):
            return [convert(node, dtype) for node in narrow], F32, False
    return [convert(node, F32) for node in narrow], F32, exact or not any(map(is_float, declared))
