"""Reads the values around a plane as expressions, and decides how far to look through them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from analysis import dtypes
from analysis.chains.plane import Plane, Sink, is_inner
from analysis.dtypes import BF16, F16, F32, FP8, DType
from analysis.grow.observed import Observed
from analysis.grow.reader import Reader, rounded
from analysis.idioms.matching import cone
from analysis.ir.chain import Inner, along, short_axis
from analysis.ir.guard import ALWAYS
from analysis.ir.index import flatten, unflatten
from analysis.ir.nodes import Apply, Load, Node, convert, unwidened
from analysis.ir.simplify import simplified
from analysis.ir.terms import find
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise, products, support
from analysis.rules.movement import Coordinates

# Movements that leave an array's rows as runs in memory.
_VIEWS = elementwise.IDENTITIES | {
    "reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "tile",
}  # fmt: skip
# What is worth repeating for every score, though XLA could compute a smaller array of it once.
_CHEAP = _VIEWS | {
    "iota", "convert_element_type", "select_n", "and", "or", "not", "add", "sub", "mul", "neg",
    "abs", "max", "min", "div", "integer_pow", *elementwise.COMPARISONS,
}  # fmt: skip
_MAX_DEPTH, _MAX_READS = 64, 2000

type Special = Callable[[Value, Coordinates], Node | None]


def as_type(node: Node, dtype: DType) -> Node:
    """An f32 `node` as a value of `dtype` that has not been rounded yet."""
    return node if node.dtype == dtype else Apply(dtype, "product", (node,), ())


def widened(node: Node) -> Node:
    return simplified(convert(node, F32))


def _row_length(value: Value) -> int:
    return next((extent for extent in reversed(value.shape) if extent > 1), 1)


def _turns_product(op: Op) -> bool:
    """Whether `op` makes a shorter axis of a product innermost, as an `einsum` does with a head's.

    Chains read that order best, and the product's own kernel can write it for nothing.
    """
    source = op.inputs[0].op if op.name == "transpose" else None
    if source is None or source.name != "dot_general":
        return False
    return _row_length(op.output) < _row_length(source.output)


def _is_view(op: Op) -> bool:
    return op.name in _VIEWS and not _turns_product(op)


class _Accepted:
    def __init__(self, test: Callable[[Op], bool]) -> None:
        self._test = test

    def __contains__(self, op: object) -> bool:
        fits = isinstance(op, Op) and op.name in support.RECOMPUTABLE and not support.obstacle(op)
        return fits and isinstance(op, Op) and self._test(op)


class ChainReader(Reader):
    """Looks through the operations that pass `test`. `special` may read any value itself."""

    def __init__(
        self, reading: Reading, test: Callable[[Op], bool], special: Special = lambda *_: None
    ) -> None:
        super().__init__(_Accepted(lambda op: test(op) and reading.may_compute(op)), reading.number)
        self._reading, self._special = reading, special
        self._depth = self._reads = 0

    def _define(self, value: Value, at: Coordinates) -> Node:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise Refusal("the work between its products is too much for one kernel")
        if self._depth > _MAX_DEPTH and value.scalar is None:
            return self._reading.load(value, at)
        self._depth += 1
        node = self._special(value, at) or simplified(super()._define(value, at))
        self._depth -= 1
        if value.op is not None and node is not self._reading.load(value, at, numbered=False):
            self._reading.absorbed[value.op] = None
            if self._reading.must_round(value.op):
                return rounded(node)
        return node


class Reading:
    """The expressions of one plane's sinks. A `Load` names an array by its place in `values`.

    Products in `apart` are known to be loaded, so what follows them is no part of the scores.

    Attributes:
        absorbed: the operations that were looked through.
        wide: for each 16-bit statistic, its unrounded twin. Scores are never rounded, so kernels
            pass the twin between them: the greatest score of a row then still equals it.
        exact: whether a product asked for full f32.
    """

    def __init__(self, plane: Plane, observed: Observed, apart: Container[Op] = ()) -> None:
        self.plane, self.values, self.exact = plane, list[Value](), False
        self._observed, self._apart = observed, apart
        self.absorbed: dict[Op, None] = {}
        self._numbers: dict[Value, int] = {}
        statistics = [sink.op.output for sink in plane.sinks if sink.is_statistic]
        self.wide = {
            value: value if value.dtype == F32 else Value(value.aval.update(dtype=F32), value.shape)
            for value in statistics
        }
        self._row_values = self._following(statistics)
        self._sides: tuple[frozenset[str], ...] = ()
        self.operand = ChainReader(self, _is_view)
        self.score = ChainReader(self, self._is_repeated, self._special)
        self.score(*next(iter(plane.at.items())))

    def number(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self.values)
            self.values.append(value)
        return self._numbers[value]

    def load(self, value: Value, at: Coordinates, numbered: bool = True) -> Load:
        number = self.number(value) if numbered else self._numbers.get(value, -1)
        return Load(value.dtype, number, flatten(at, value.shape), ALWAYS)

    def loaded(self, roots: object) -> list[Value]:
        return list(dict.fromkeys(self.values[load.array] for load in find(roots, Load)))

    def source(self, load: Load) -> tuple[Value, Coordinates]:
        value = self.values[load.array]
        return value, unflatten(load.address, value.shape)

    def _following(self, statistics: Iterable[Value]) -> set[Op]:
        """The elementwise work on a row's statistics."""
        found: set[Op] = set()
        pending = list(statistics)
        for value in pending:
            for op in value.users:
                is_new = op.name in support.RECOMPUTABLE and op not in found
                if is_new and op.output not in self.plane.at and len(found) < _MAX_DEPTH:
                    found.add(op)
                    pending.append(op.output)
        return found

    def _is_foreign(self, op: Op) -> bool:
        """Whether `op` owes nothing to the plane's products, so that XLA may compute it too."""
        found = [op]
        for each in found:
            if each.output in self.plane.at or each in self._row_values or len(found) > _MAX_DEPTH:
                return False
            if is_inner(each) and each.output.size >= self.plane.size and each not in self._apart:
                return False
            if each.name in support.RECOMPUTABLE:
                found += {v.op for v in each.inputs if v.op and v.op not in found}
        return True

    def _serves_only_scores(self, op: Op) -> bool:
        """Whether `op` is as large as the scores, and nothing but they can see its result."""
        found = [op]
        for each in found:
            is_own = each.name in support.RECOMPUTABLE and each.output.size == self.plane.size
            if not is_own or each.output.returned or len(found) > _MAX_DEPTH:
                return False
            outside = (x for x in each.output.users if self.plane.at.keys().isdisjoint(x.outputs))
            found += [x for x in dict.fromkeys(outside) if x not in found]
        return True

    def may_compute(self, op: Op) -> bool:
        is_safe = self._observed.may_repeat(op) or self._serves_only_scores(op)
        return is_safe or not self._is_foreign(op)

    def must_round(self, op: Op) -> bool:
        is_cast = op.name == "convert_element_type"
        return not is_cast and self._observed.must_round(op) and self._is_foreign(op)

    def _is_repeated(self, op: Op) -> bool:
        if op.name in elementwise.COMPARISONS and self._ends_work_of_xla(op):
            return False
        return op.output.size >= self.plane.size or op.name in _CHEAP or op in self._row_values

    def _ends_work_of_xla(self, op: Op) -> bool:
        """Whether XLA computes what `op` starts from for every score, as it does random bits.

        A comparison then runs there too, as its result is the least to store and to read.
        """
        _, leaves = cone(op.output)
        return any(x.op and x.size >= self.plane.size for x in leaves) and self._is_foreign(op)

    def beside_result(self, made: Container[Value]) -> ChainReader:
        """A reader for an epilogue's other operands. Kernels make the values in `made`."""
        return ChainReader(
            self, lambda op: op.output not in made and self._is_in_epilogue(op), self._statistic
        )

    def _is_in_epilogue(self, op: Op) -> bool:
        is_private = len(op.output.users) == 1 and not op.output.returned
        is_unary = sum(value.size > 1 for value in op.inputs) == 1
        is_own = op.name in elementwise.NAMES and is_private and is_unary
        return _is_view(op) or op in self._row_values or is_own

    def _statistic(self, value: Value, at: Coordinates) -> Node | None:
        return as_type(self.load(self.wide[value], at), value.dtype) if value in self.wide else None

    def _special(self, value: Value, at: Coordinates) -> Node | None:
        op, is_seed = value.op, value is self.plane.seed.output
        if op is None or not is_inner(op) or (value.size != self.plane.size and not is_seed):
            return self._statistic(value, at)
        inner = self.inner(op, at, self.operand)
        sides = inner.lhs.names - {inner.axis}, inner.rhs.names - {inner.axis}
        self._sides = self._sides or sides
        # Another product joins in if its operands are a tile's rows and columns too.
        if not any(a <= self._sides[0] and b <= self._sides[1] for a, b in (sides, sides[::-1])):
            return None
        return as_type(inner, value.dtype)

    def inner(self, op: Op, at: Coordinates, read: Reader, nesting: int = 0) -> Inner:
        axes = products.axes(op)
        axis = short_axis(axes.extent("k"), nesting)
        place = {name: axes.join(name, at) for name in "bmn"} | {"k": along(axis)}
        lhs = self._matrix(read, op.inputs[0], axes.locate(axes.lhs, place), axis, place["m"].names)
        rhs = self._matrix(read, op.inputs[1], axes.locate(axes.rhs, place), axis, place["n"].names)
        lhs, rhs = self._operands(op, lhs, rhs)
        return Inner(F32, lhs, rhs, axis)

    def _matrix(
        self, read: Reader, value: Value, at: Coordinates, axis: str, rows: frozenset[str]
    ) -> Node:
        """An operand for the tensor cores, which must vary along its short `axis` and its `rows`.

        One that is a broadcast along either, as the cotangent of a sum is, comes from memory.
        """
        node = read(value, at)
        longest = max(sorted(rows), key=lambda name: self.plane.digits.get(name, 0), default=axis)
        return node if {axis, longest} <= node.names else self.load(value, at)

    def _operands(self, op: Op, lhs: Node, rhs: Node) -> list[Node]:
        operands, _, exact = products.arithmetic(op, [lhs, rhs], 1)
        self.exact |= exact
        return [convert(x, F16) if x.dtype in FP8 else x for x in operands]

    def terms(self, sink: Sink) -> tuple[Node, Node | None]:
        """What a sink sums: a weight, and for a product the values that it weighs."""
        weight = self.score(sink.value, sink.at)
        if sink.matrix is None:
            return weight, None
        if not sink.axis:
            return widened(weight) * widened(self.operand(*sink.matrix)), None
        values = self._matrix(self.operand, *sink.matrix, sink.axis, sink.over)
        operand = self._operands(sink.op, weight, values)[1]
        narrow = unwidened(values)
        if operand.dtype == F32 and narrow.dtype == BF16 and ends_in_16_bits(sink.op.output):
            # The contract lets an f32 cotangent enter as bf16, unless the program forbids it.
            return weight, operand if self.exact else narrow
        return weight, operand


def ends_in_16_bits(value: Value, depth: int = 8) -> bool:
    """Whether every use of `value` is soon rounded to 16 bits."""
    if dtypes.bits(value.dtype) <= 16:
        return dtypes.is_float(value.dtype)
    passes_on = all(
        op.name in support.RECOMPUTABLE or op.name == "reduce_sum" for op in value.users
    )
    if value.returned or not depth or not passes_on:
        return False
    return all(ends_in_16_bits(op.output, depth - 1) for op in value.users)
