"""Makes a sweep a `Chain`: chooses its rows and columns, and how much of each prologue it holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from analysis.chains.plane import TILE_ROWS, is_inner
from analysis.chains.reading import ChainReader, Reading, as_type
from analysis.dtypes import BF16, F32
from analysis.grow.algebra import factor_scale
from analysis.ir.chain import MAX_NESTING, Chain, Inner, Total, along, extent_of, is_short
from analysis.ir.gemm import Array, Result, Write
from analysis.ir.guard import ALWAYS
from analysis.ir.index import Div, Index, Mod, Var, coordinate, flatten, substitute, unflatten
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import Term, find, rewrite
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise
from analysis.rules.movement import Coordinates

type Results = Mapping[Value, tuple[Node, Coordinates]]

_VIEWS = ("broadcast_in_dim", "reshape", "slice", "squeeze")


def _merged(digits: Mapping[str, int], names: Collection[str], operands: object) -> list[str]:
    """The digits that make one axis, major first: the longest, and those that continue it."""
    left = sorted(names, key=lambda name: (-digits[name], name))
    axis, left = left[:1], left[1:]

    def is_linear(order: Sequence[str]) -> bool:
        joined = substitute(operands, _as_one("joined", order, digits))
        return not any("joined" in x.names for x in (*find(joined, Div), *find(joined, Mod)))

    while left:
        orders = [order for name in left for order in ([*axis, name], [name, *axis])]
        # An axis that fills no tile takes in other digits, whatever that costs.
        is_short_axis = math.prod(digits[name] for name in axis) < TILE_ROWS
        order = next(filter(is_linear, orders), sorted(orders[0]) if is_short_axis else None)
        if order is None:
            break
        axis, left = order, [name for name in left if name not in order]
    return axis


def _as_one(name: str, order: Sequence[str], digits: Mapping[str, int]) -> dict[str, Index]:
    sizes = [digits[digit] for digit in order]
    return dict(zip(order, unflatten(coordinate(name, math.prod(sizes)), sizes), strict=True))


def _axes(
    digits: Mapping[str, int], over: frozenset[str], results: Results
) -> tuple[list[str], list[str]]:
    """The digits of the rows, and of the columns."""
    nodes = [node for node, _ in results.values()]
    inners, totals = find(nodes, Inner), find(nodes, Total)
    if not inners:
        raise Refusal("a sum beside it takes nothing from a product")
    sides = [inners[0].lhs.names, inners[0].rhs.names]
    own = [(side - other) & digits.keys() for side, other in (sides, sides[::-1])]

    def size(names: Collection[str]) -> int:
        return math.prod(digits[name] for name in names)

    columns = max((names & over for names in own), key=size)
    if size(columns) < TILE_ROWS and not any(total.values for total in totals):
        # A sum over the batch and heads, if any: rows and columns both stay in the result.
        kept = [names - over for names in own]
        if min(map(size, kept)) > size(columns):
            last = next(iter(results.values()))[1][-1].names
            columns = max(kept, key=lambda names: (bool(names & last), size(names)))
    if not columns:
        raise Refusal("the next product does not sum over its rows or its columns")
    streamed = [x for inner in inners for x in (inner.lhs, inner.rhs) if x.names & columns]
    streamed += [total.values for total in totals if total.values]
    resident = [x for inner in inners for x in (inner.lhs, inner.rhs) if not x.names & columns]
    rows = digits.keys() - over - frozenset().union(*(x.names for x in streamed)) - columns
    return _merged(digits, rows, tuple(resident)), _merged(digits, columns, tuple(streamed))


class _Prologues:
    """Looks further through the operands of a plane that has one sweep.

    The rows' operand is computed once for a tile, so it takes in elementwise work and narrow
    products. The columns' operands are computed again for every tile of rows, so they take in work
    only where there is one such tile, as in decoding.
    """

    def __init__(self, reading: Reading, few_rows: bool) -> None:
        self._reading, self._few_rows = reading, few_rows

    def __call__(self, term: Term) -> Term | None:
        if isinstance(term, Inner):
            lhs, rhs = self._resident(term.lhs, 1), self._streamed(term.rhs)
            codes, scale = _scale_apart(rhs, term.axis)
            inner = Inner(F32, lhs, codes, term.axis)
            return inner * scale if scale else inner
        if isinstance(term, Total) and term.values:
            weight, values = rewrite(term.weight, self), self._streamed(term.values)
            if values.dtype == BF16:  # It has the range of f32, so a weight can take the scale.
                values, scale = _scale_apart(values, term.axis)
                weight = weight * scale if scale else weight
            return Total(F32, term.op, weight, values, term.axis, term.over)
        return None

    def _deepened(self, operand: Node, read: ChainReader) -> Node:
        def rule(term: Term) -> Term | None:
            return read(*self._reading.source(term)) if isinstance(term, Load) else None

        return rewrite(operand, rule)

    def _streamed(self, operand: Node) -> Node:
        if not self._few_rows:
            return operand
        return self._deepened(operand, ChainReader(self._reading, _is_private))

    def _resident(self, operand: Node, nesting: int) -> Node:
        def narrow_product(value: Value, at: Coordinates) -> Node | None:
            op = value.op
            if op is None or nesting == MAX_NESTING or not (is_inner(op) and _is_private(op)):
                return None
            inner = self._reading.inner(op, at, self._reading.operand, nesting)
            lhs, rhs = (inner.rhs, inner.lhs) if "m" in inner.rhs.names else (inner.lhs, inner.rhs)
            across = [name for name in inner.names if is_short(name)]
            if "m" in rhs.names or len(across) != 1 or across[0] in lhs.names:
                return None
            return as_type(
                Inner(F32, self._resident(lhs, nesting + 1), rhs, inner.axis), value.dtype
            )

        def is_light(op: Op) -> bool:
            large = {value for value in op.inputs if value.size >= op.output.size}
            is_local = op.name in elementwise.NAMES or op.name in _VIEWS
            if op.name == "convert_element_type" and op.inputs[0].nbytes < op.output.nbytes:
                return True  # The narrow array is fewer bytes, whoever else wants the wide one.
            return is_local and _is_private(op) and (len(large) < 2 or op.output.size <= 1 << 24)

        return self._deepened(operand, ChainReader(self._reading, is_light, narrow_product))


def _is_private(op: Op) -> bool:
    """Whether nothing is gained by XLA's computing a value too."""
    is_view = op.name in ("broadcast_in_dim", "reshape", "iota")
    return is_view or (len(set(op.output.users)) == 1 and not op.output.returned)


def _scale_apart(operand: Node, axis: str) -> tuple[Node, Node | None]:
    """Quantised codes, and their scale if it is the same along the short axis."""
    as_k = {axis: coordinate("k", extent_of(axis))}
    codes, scale = factor_scale(substitute(operand, as_k))
    return substitute(codes, {"k": along(axis)}), scale


def shaped(
    reading: Reading, over: frozenset[str], results: Results, is_alone: bool
) -> tuple[Chain, list[Value]]:
    """The chain that makes `results`, and its inputs. `is_alone` if it is its plane's only one."""
    digits = reading.plane.digits
    has_scores = bool(over) or any(v.size == reading.plane.size for v in results)
    rows, columns = _axes(digits, over, results) if has_scores else ([], [])
    placed = frozenset().union(*(c.names for _, at in results.values() for c in at))
    batch = [name for name in digits if name in placed and name not in (*rows, *columns)]
    outer = [name for name in digits if name in over and name not in columns]
    renamed = _as_one("m", rows, digits) | _as_one("n", columns, digits)
    for prefix, names in (("b", batch), ("r", outer)):
        renamed |= {name: coordinate(f"{prefix}{i}", digits[name]) for i, name in enumerate(names)}
    summed = (*(f"r{i}" for i in range(len(outer))), *"n" * bool(over & set(columns)))

    def oriented(term: Term) -> Term | None:
        if isinstance(term, Total):
            weight, values = rewrite(substitute((term.weight, term.values), renamed), oriented)
            return Total(F32, term.op, weight, values, term.axis, summed)
        if isinstance(term, Inner):
            lhs, rhs = substitute((term.lhs, term.rhs), renamed)
            return Inner(F32, *((rhs, lhs) if "n" in lhs.names else (lhs, rhs)), term.axis)
        return None

    writes = [Write(node, flatten(at, v.shape), ALWAYS) for v, (node, at) in results.items()]
    written = substitute(rewrite(tuple(writes), oriented), renamed)
    m, n = (math.prod(digits[name] for name in axis) for axis in (rows, columns))
    if is_alone:
        written = rewrite(written, _Prologues(reading, few_rows=m <= TILE_ROWS))
    # A piece of a concatenation was read with narrowed coordinates. Kernels load it at all of them,
    # and guard only the addresses whose bounds show that they can leave the array.
    whole = {x.name: Index.of(x) for x in find(tuple(renamed.values()), Var)}
    whole |= {x.name: along(x.name) for x in find(written, Var) if is_short(x.name)}
    # `substitute` would pass over a total that sums every coordinate, as that of one row does.
    written = rewrite(written, lambda term: whole.get(term.name) if isinstance(term, Var) else None)

    inputs = reading.loaded(written)
    numbers = {reading.number(value): i for i, value in enumerate(inputs)}

    def renumber(term: Term) -> Term | None:
        if not isinstance(term, Load):
            return None
        return Load(term.dtype, numbers[term.array], rewrite(term.address, renumber), ALWAYS)

    arrays = (Array(value.shape, value.dtype) for value in results)
    chain = Chain(
        tuple(Array(value.shape, value.dtype) for value in inputs),
        tuple(digits[name] for name in batch),
        tuple(digits[name] for name in outer),
        m,
        n,
        tuple(Result(a, (w,)) for a, w in zip(arrays, rewrite(written, renumber), strict=True)),
        reading.exact,
    )
    return chain, inputs
