"""The tile program of a `Chain`. For attention it is

    top, sum, out = -inf, 0, 0
    for each edge tile, and then for each interior tile:
        s = q @ k                          # Contract
        grown = max(top, max(s))           # Assign ...
        sum, out = sum * exp(top - grown), out * exp(top - grown)
        sum += sum(exp(s - grown))
        out += exp(s - grown) @ v          # Contract
    store out / sum

The same statements with no `Decay` are its gradient, a kernel matrix times vectors, and an MLP.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Sequence

from analysis.dtypes import BOOL, F32, I32
from analysis.ir.chain import Chain, Decay, Inner, Total, is_short
from analysis.ir.gemm import Array, Write
from analysis.ir.index import ZERO, Index, coordinate, flatten
from analysis.ir.nodes import Apply, Constant, Load, Node, constant, holding, select
from analysis.ir.simplify import replaced
from analysis.ir.terms import Term, find, rewrite
from analysis.reasons import Refusal
from analysis.rules.elementwise import LOG2E
from pallas_kernels.chains import lowering
from pallas_kernels.chains.lowering import SHIFT_BOUND, ChainNumerics
from pallas_kernels.chains.prepass import Prepass
from pallas_kernels.chains.schedule import ChainSchedule, Visits
from pallas_kernels.chains.skipping import tile_table
from pallas_kernels.config import ChainConfig
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.program import (
    Assign,
    Bind,
    Contract,
    Loop,
    Reduce,
    Statement,
    Store,
    TileProgram,
    Variable,
)
from pallas_kernels.tiling.reductions import identity, safe_shift

_TABLE = -1  # Stands for the table's number until the prepass has all its arrays.


@functools.lru_cache(maxsize=64)
def lowered_writes(chain: Chain) -> tuple[Write, ...]:
    """Each result's write, in basic operations."""
    writes = tuple(result.writes[0] for result in chain.results)
    numerics = ChainNumerics(writes)
    lowered = tuple(Write(numerics.in_memory(w.value), w.address, w.guard) for w in writes)
    # A kernel that only looks for the greatest score must compute scores as the others do.
    exponents = [x for x in find(writes, Apply) if x.op in ("exp", "eq")] + find(writes, Decay)
    is_capped = any(x.op == "tanh" for x in find(exponents, Apply))
    return lowering.for_speed(lowered, is_capped and chain.is_kernel and chain.operand_type != F32)


def _exp(x: Node, slope: float) -> Node:
    return (x * (slope * LOG2E)).apply("quick_exp2")


class ChainProgram(abc.ABC):
    """Builds `program`. A back end says how it takes operands, in the abstract methods.

    Attributes:
        writes, totals: the chain's, lowered.
        table: the kernel's last input, after the chain's own and those of `prepass`.
    """

    def __init__(self, chain: Chain, config: ChainConfig, persistent_blocks: int = 0) -> None:
        self.chain, self.config = chain, config
        self.writes = lowered_writes(chain)
        self.totals = find(self.writes, Total)
        self.prepass = Prepass(chain)
        self._sweeps = not chain.keeps_n and chain.n > config.block_n
        if config.split > 1 and not self._sweeps:
            raise Refusal(f"{config.split} blocks cannot share one tile of columns")
        table = tile_table(chain, self.totals, config) if self._sweeps else None
        self.table = table if table and table.is_needed else None
        self.schedule = ChainSchedule(
            chain, config, self.table, self.lane_extent, persistent_blocks
        )
        self.padded: dict[int, str] = {}
        self._numbers = itertools.count()
        self._held: dict[Node, Node] = {}
        # What is computed once for a tile, and once for each value of the digits it loops over.
        self._for_tile: list[Statement] = []
        self._for_outer: list[Statement] = []
        self._slopes = {decay.value: decay.slope for decay in find(self.totals, Decay)}
        if len(self._slopes) < len(find(self.totals, Decay)):
            raise Refusal("it takes exponentials of one score at two temperatures")
        self._sums = {total: self._variable(self._lanes(total), "total") for total in self.totals}
        self.program = self._build()

    @abc.abstractmethod
    def lane_extent(self, extent: int) -> int:
        """The extent of the lane that holds a short axis."""

    @abc.abstractmethod
    def left_operand(self, node: Node) -> Node:
        """A contraction's left operand as the tensor cores take it."""

    @abc.abstractmethod
    def multiplies_in_place(self, load: Load) -> bool:
        """Whether a left operand that is a plain load need not go through registers."""

    @abc.abstractmethod
    def right_operand(self, node: Node, depth: str, across: str) -> Node:
        """A right operand as the tensor cores take it, which varies along those two coordinates."""

    @abc.abstractmethod
    def reads_in_place(self, column: Node) -> bool:
        """Whether the kernel computes a value of each column itself, with no prepass."""

    def tiled[T](self, roots: T) -> T:
        return self.schedule.tiled(roots, (*self.chain.inputs, *self.prepass.arrays), self.padded)

    def _variable(self, lanes: tuple[str, ...], prefix: str, like: Node | None = None) -> Variable:
        return Variable(like.dtype if like else F32, f"{prefix}{next(self._numbers)}", lanes)

    def _lanes(self, node: Node) -> tuple[str, ...]:
        return ("i", *("j" * ("n" in node.names) or filter(is_short, node.names)))

    def _build(self) -> TileProgram:
        chain, schedule = self.chain, self.schedule
        streamed = [inner.rhs for inner in chain.inners] + [total.values for total in chain.totals]
        varying = frozenset().union(*(x.names for x in streamed if x))
        shared = [name for name in chain.batch_digits if name not in varying]
        schedule.place(shared, chain.bytes_read(streamed), _TABLE)

        retry = self._retry() if self._sweeps else None
        sweep = self._sweep(retries=retry is not None) if self.totals else []
        sweep = _nested(chain.outer_digits, [*self._for_outer, *sweep])
        starts = [
            Assign(held, identity("max" if total.op == "max" else "add", F32))
            for total, held in self._sums.items()
        ]
        outputs, ending = self._partial_totals() if self.config.split > 1 else self._results()
        entry = _nested(schedule.looped, [*starts, *sweep, *ending])
        body = rewrite((*schedule.binds, *self._for_tile, *entry), self.prepass.turned)
        inputs = (*chain.inputs, *self.prepass.arrays, *([self.table.array] if self.table else []))

        def numbered(term: Term) -> Term | None:
            is_entry = isinstance(term, Load) and term.array == _TABLE
            return Load(I32, len(inputs) - 1, *term.fields[2:]) if is_entry else None

        body = schedule.tiled(rewrite(body, numbered), inputs, self.padded)
        tiles = schedule.tiles
        return TileProgram(inputs, outputs, schedule.lanes, tiles, Index.of(tiles), body, retry)

    def _retry(self) -> Node | None:
        """Whether a row's maximum has left the bound on which skipping and interior tiles rely."""
        outside = [
            held.apply("abs").compare("le", SHIFT_BOUND / self._slopes.get(total.weight, 1))
            for total, held in self._sums.items()
            if total.op == "max"
        ]
        if not outside:
            return None
        failed = functools.reduce(Node.__and__, outside).apply("xor", True)
        return failed & holding(self.schedule.valid["m"])

    def _sweep(self, retries: bool) -> list[Statement]:
        if not self._sweeps:
            return self._step(interior=False)

        def loop(visits: Visits, interior: bool) -> list[Statement]:
            if visits.count is ZERO:
                return []
            body = (Bind("tile_n", visits.tile), *self._step(interior))
            return [Loop("step", ZERO, visits.count, body)]

        edges, interiors = self.schedule.visits(retries)
        return [*loop(edges, interior=False), *loop(interiors, interior=True)]

    def _weights(self, interior: bool) -> dict[Total, Node]:
        weights = tuple(total.weight for total in self.totals)
        if interior and self.table:
            found = lowering.shifts(weights)
            known = {c: constant(value, BOOL) for c, value in self.table.assumed.items()}
            fused = {
                exp: lowering.shifted_exp(replaced(value, known), shift, slope)
                for exp, (value, shift, slope) in found.items()
            }
            # Each names its own maximum. Two may have equal scores here, but not equal values.
            decays: dict[Node, Node] = {decay: decay for decay in find(weights, Decay)}
            weights = replaced(weights, known | fused | decays)
        return dict(zip(self.totals, weights, strict=True))

    def _step(self, interior: bool) -> list[Statement]:
        """What one tile of scores adds to the totals."""
        body: list[Statement] = []
        weights, products = self._weights(interior), dict[Node, Node]()
        counted = holding(self.schedule.valid["n"]) if not interior else constant(True, BOOL)
        for inner in sorted(_outermost(list(weights.values())), key=self._is_late):
            is_column = "n" in inner.names
            products[inner] = self._contract(inner, body if is_column else self._before(inner))

        def over_columns(op: str, value: Node) -> Node:
            if self.chain.keeps_n:
                return value
            value = select(counted, value, identity(op, F32))
            is_uniform = op == "max" and isinstance(value, Constant)
            return value if is_uniform else Reduce(F32, op, value, "j", self.config.block_n, True)

        def held(value: Node, prefix: str) -> Variable:
            body.append(Assign(variable := self._variable(("i",), prefix), value))
            return variable

        decays: dict[Decay, Node] = {}  # What the sums so far must be scaled by.
        for total in (total for total in self.totals if total.op != "add"):
            top, weight = self._sums[total], weights[total]
            value = self._in_tile(weight, products)
            plain, scales = lowering.scales(value)
            # One at a time, as for a score, so that the greatest score still equals the result.
            greatest = functools.reduce(Node.__mul__, scales, over_columns("max", plain))
            grown = top.apply("max", greatest)
            if slope := self._slopes.get(total.weight):
                grown, decay = held(grown, "grown"), Decay(F32, total.weight, slope)
                if interior:
                    shift = held(grown.apply("max", -2 * SHIFT_BOUND / slope), "shift")
                    products[decay] = lowering.shifted_exp(value, shift, slope)
                else:
                    shift = held(safe_shift(grown), "shift")
                    products[decay] = _exp(value - shift, slope)
                decays[decay] = held(_exp(top - shift, slope), "fading")
            body.append(Assign(top, grown))

        contractions = []
        for total in (total for total in self.totals if total.op == "add"):
            earlier, weight = self._sums[total], self._in_tile(weights[total], products)
            faded: Node = earlier
            for decay in find(weights[total], Decay):
                faded = faded * decays[decay]
            if total.values is None:
                body.append(Assign(earlier, faded + over_columns("add", weight)))
                continue
            body += [Assign(earlier, faded)] if faded is not earlier else []
            lhs = self.left_operand(formats.cast(select(counted, weight, 0), total.values.dtype))
            rhs = self.right_operand(total.values, "n", total.axis)
            contractions.append(Contract(earlier, lhs, rhs, "j"))
        return [*body, *sorted(contractions, key=lambda product: len(find(product.lhs, Variable)))]

    def _is_late(self, inner: Inner) -> bool:
        """A product under an exponential comes first, so that the others run meanwhile."""
        return not any(
            inner in find(term, Inner)
            for term in (*find(self.totals, Apply), *find(self.totals, Decay))
            if not isinstance(term, Apply) or term.op == "quick_exp2"
        )

    def _contract(self, inner: Inner, body: list[Statement]) -> Variable:
        """Appends a product to `body`. A left operand that is computed is held in registers."""
        target = self._variable(self._lanes(inner), "product")
        if len(target.lanes) != 2:
            raise Refusal("an operand of one of its products is the same for every column")
        across = "n" if target.lanes[1] == "j" else target.lanes[1]
        if inner.lhs not in self._held:
            before = self._before(inner.lhs)
            nested = {x: self._contract(x, before) for x in _outermost(inner.lhs)}
            lhs = self.left_operand(rewrite(inner.lhs, nested.get))
            if not (
                isinstance(lhs, Load) and inner.axis in lhs.names and self.multiplies_in_place(lhs)
            ):
                operand = self._variable(("i", inner.axis), "rows", like=lhs)
                before.append(Assign(operand, self._zero_padding(lhs, inner.axis)))
                lhs = operand
            self._held[inner.lhs] = lhs
        rhs = self.right_operand(inner.rhs, inner.axis, across)
        body.append(Contract(target, self._held[inner.lhs], rhs, inner.axis, accumulate=False))
        return target

    def _zero_padding(self, operand: Node, axis: str) -> Node:
        match operand:  # In f32, where a select is one instruction.
            case Apply(dtype, "cast", (wide,)) if wide.dtype == F32:
                return formats.cast(self._zero_padding(wide, axis), dtype)
        return select(holding(self.schedule.valid[axis]), operand, 0)

    def _before(self, node: Node) -> list[Statement]:
        counters = self.chain.outer_digits | self.schedule.looped
        return self._for_tile if node.names.isdisjoint(counters) else self._for_outer

    def _in_tile(self, value: Node, known: dict[Node, Node]) -> Node:
        """A value of the scores, with what is the same for a row or a column computed once."""

        def rule(term: Term) -> Term | None:
            assert isinstance(term, Node)
            if term in known:
                return known[term]
            if find(term, Inner) or lowering.is_score(term) or not find(term, Load):
                return None if isinstance(term, Apply) else term
            if "n" in term.names:
                return self._column(term)
            if term not in self._held:
                self._held[term] = variable = self._variable(("i",), "row", like=term)
                self._before(term).append(Assign(variable, term))
            return self._held[term]

        return rewrite(value, rule)

    def _column(self, value: Node) -> Node:
        if self.reads_in_place(value):
            return value
        wide = select(value, constant(1, I32), 0) if value.dtype == BOOL else value
        load = self.prepass.load(wide, {"n": self.config.block_n})
        self.padded[load.array] = "n"
        return load.compare("ne", 0) if value.dtype == BOOL else load

    def _results(self) -> tuple[tuple[Array, ...], list[Statement]]:
        ending: list[Statement] = []
        known: dict[Node, Node] = dict(self._sums.items())
        for inner in _outermost(rewrite(self.writes, known.get)):
            known[inner] = self._contract(inner, ending)
        for number, write in enumerate(self.writes):
            guard = self.schedule.inside(write.address.names | {"m"})
            ending.append(Store(number, write.address, rewrite(write.value, known.get), guard))
        return tuple(result.array for result in self.chain.results), ending

    def partial_axes(self, total: Total) -> list[str]:
        """The axes of the array of one block's total, after that of the blocks."""
        return [*self.chain.batch_digits, "m", *([total.axis] if total.values else [])]

    def _partial_totals(self) -> tuple[tuple[Array, ...], list[Statement]]:
        arrays, stores, extents = [], list[Statement](), self.chain.extents
        for number, (total, held) in enumerate(self._sums.items()):
            sizes = {"share": self.config.split} | {x: extents[x] for x in self.partial_axes(total)}
            at = list(itertools.starmap(coordinate, sizes.items()))
            arrays.append(Array(tuple(sizes.values()), F32))
            address = flatten(at, arrays[-1].shape)
            stores.append(Store(number, address, held, self.schedule.inside(frozenset(sizes))))
        return tuple(arrays), stores


def _nested(digits: dict[str, int], body: list[Statement]) -> list[Statement]:
    for name, size in reversed(digits.items()):
        body = [Loop(name, ZERO, Index.of(size), tuple(body))]
    return body


def _outermost(roots: object) -> Sequence[Inner]:
    inners = find(roots, Inner)
    nested = {x for inner in inners for x in find(inner.lhs, Inner)}
    return [inner for inner in inners if inner not in nested]
