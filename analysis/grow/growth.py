"""Grows a `GemmFusion` at a site."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from analysis.dtypes import DType
from analysis.grow import algebra, limits
from analysis.grow.cut import cheapest_stores
from analysis.grow.downstream import is_statistic
from analysis.grow.epilogue import Epilogue, Fold, Misaligned, first_elements
from analysis.grow.norms import SummingReader
from analysis.grow.piece import Piece
from analysis.grow.reader import Reader
from analysis.grow.site import Site
from analysis.grow.upstream import operands
from analysis.ir.gemm import Array, GemmFusion, Loop, Partition, Result, SummingLoop, Update, Write
from analysis.ir.guard import ALWAYS, within
from analysis.ir.index import ZERO, Index, coordinate, flatten, substitute
from analysis.ir.nodes import Accumulator, Apply, Load, Node
from analysis.ir.terms import Term, find, rewrite
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import products, reductions, updates
from analysis.rules.support import is_fusible_by_xla

# The parts of a fusion. The planner may leave any of them to XLA.
PARTS = frozenset({"lhs", "rhs", "epilogue"})
# Two more, at some sites: the statistic of a norm before the product, and the end of an epilogue,
# past a statistic or into an existing array.
HEAD, TAIL = "head", "tail"

_RENAMINGS = frozenset({"reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "name"})


@dataclasses.dataclass(frozen=True)
class Growth:
    """A fusion and its place in the program, by number in `Site.values` and `Site.ops`.

    Attributes:
        stops: operations of the site that turned out not to fit.
        operands, product: the arrays that XLA would pass to and get from the bare product.
        users: how many products read each of those operands.
        scaled: whether each operand had a scale, which has moved to the epilogue.
    """

    fusion: GemmFusion
    parts: frozenset[str]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    absorbed: tuple[int, ...]
    stops: tuple[tuple[int, Refusal], ...]
    operands: tuple[Array, Array]
    product: Array
    users: tuple[int, int]
    scaled: tuple[bool, ...]


def may_move_scales(product: Op) -> bool:
    """Rows of no component are zero whatever the scale, so a ragged product keeps it."""
    return not (products.axes(product).ragged or products.has_algorithm(product))


def _array(value: Value) -> Array:
    return Array(value.shape, value.dtype)


class _Grower:
    def __init__(self, site: Site, parts: frozenset[str]) -> None:
        self.site, self.parts = site, parts
        self.axes = products.axes(site.products[0])
        self.number = {value: i for i, value in enumerate(site.values)}
        self.through = Reader(set(site.upstream), self.number.__getitem__, site.rounded)
        self.bare = Reader((), self.number.__getitem__)
        self.downstream = site.downstream if "epilogue" in parts else []
        self.in_tile = set(filter(is_statistic, self.downstream)) if TAIL in parts else set()
        if TAIL not in parts:
            self.downstream = [op for op in self.downstream if op.name not in updates.NAMES]

    def start(self, folds: Mapping[str, Fold]) -> None:
        """Builds the operands, and the products' own pieces, under `folds`."""
        axes = self.axes
        self.extents = {name: fold.extent(axes.extent(name)) for name, fold in folds.items()}
        self.extents["g"] = axes.extent("g")
        kernel = {name: coordinate(name, extent) for name, extent in self.extents.items()}
        kernel["k"] = coordinate("k", axes.extent("k"))
        sides: tuple[list[Node], list[Node]] = [], []
        placed, self.scaled = [], [False, False]
        head = self._head_reader() if HEAD in self.parts else None
        choices = itertools.product(*(range(fold.count) for fold in folds.values()))
        for which, op in itertools.product(choices, self.site.products):
            at, guard, scales = dict(kernel), ALWAYS, []
            for (name, fold), choice in zip(folds.items(), which, strict=True):
                at[name] = fold.unfold(kernel[name], choice)
                guard &= within(at[name], 0, axes.extent(name))
            for i, (part, roles) in enumerate((("lhs", axes.lhs), ("rhs", axes.rhs))):
                read = self.through if part in self.parts else self.bare
                place, scale = axes.locate(roles, at), None
                if head and part == "lhs":
                    node, scale = head.factored(head(op.inputs[i], place))
                elif may_move_scales(op):
                    node, scale = algebra.factor_scale(read(op.inputs[i], place))
                else:
                    node = read(op.inputs[i], place)
                sides[i].append(algebra.widen_codes_first(node))
                scales += [scale] if scale else []
                self.scaled[i] |= scale is not None
            placed.append((op.output, guard, axes.locate(axes.result, at), scales))
        count = len(placed)
        factors, self.accumulator, self.exact = products.arithmetic(
            self.site.products[0], [*sides[0], *sides[1]], count
        )
        loop = axes.extent("k"), tuple(factors[:count]), tuple(factors[count:])
        self.loop = SummingLoop(*loop, tuple(head.terms)) if head else Loop(*loop)
        self.seeds: dict[Value, list[Piece]] = {}
        for number, (value, guard, where, scales) in enumerate(placed):
            node = _product(Accumulator(self.accumulator, number), scales, value.dtype)
            piece = Piece(guard, substitute(where, guard.narrowed()), node)
            self.seeds.setdefault(value, []).append(piece)

    def _head_reader(self) -> SummingReader:
        site, number = self.site, self.number.__getitem__
        absorb = {*site.upstream, *site.head}
        return SummingReader(absorb, number, site.rounded, site.head[-1], self.axes.extent("k"))

    def follow(self, stored: Collection[Value] = ()) -> Epilogue:
        exact, ragged = self.site.rounded.union(stored), self.axes.ragged
        return Epilogue(
            self.downstream, self.seeds, self.extents, self.through, exact, ragged, self.in_tile
        )

    def fold(self) -> Epilogue:
        """Folds the axes until every operation that can be absorbed finds its operands together."""
        folds = dict.fromkeys("bmn", Fold())
        self.start(folds)
        best = self.follow()
        groups: list[list[tuple[Index, ...]]] = []
        tried: set[Op] = set()
        while op := next(
            (
                op
                for op, why in best.stops.items()
                if isinstance(why, Misaligned) and op not in tried
            ),
            None,
        ):
            tried.add(op)
            wanted = [*groups, first_elements(self.site, op)]
            if (new := self._folds_for(wanted)) and new != folds:
                self.start(new)
                is_small = len(find(self.loop, Load)) <= limits.COPIED_LOADS
                if is_small and op in (attempt := self.follow()).absorbed:
                    folds, best, groups = new, attempt, wanted
                else:
                    self.start(folds)
        if self.in_tile == best.met:
            return best
        self.in_tile = best.met  # The others end the epilogue, which any tile can do.
        return self.follow()

    def _folds_for(self, groups: Sequence[Sequence[tuple[Index, ...]]]) -> dict[str, Fold] | None:
        folds = {}
        for name in "bmn":
            fold = Fold.joining([[self.axes.join(name, at).offset for at in g] for g in groups])
            if fold is None or (
                fold.count > 1 and self.axes.ragged and name in (self.axes.ragged, "b")
            ):
                return None
            folds[name] = fold
        count = math.prod(fold.count for fold in folds.values()) * len(self.site.products)
        return folds if count <= limits.ACCUMULATORS else None

    def choose_stores(self, epilogue: Epilogue) -> list[Value]:
        absorbed = set(epilogue.absorbed)
        for op in reversed(epilogue.absorbed):  # A broadcast that XLA wants is XLA's to make.
            value = op.output
            if value in epilogue.spread and (value.returned or not absorbed >= set(value.users)):
                if op in self.site.once:
                    raise Refusal("a broadcast of a statistic would be computed twice")
                absorbed.remove(op)
        stored, wanted = set(), set()
        for value in epilogue.pieces:
            others = [user for user in value.users if user not in absorbed]
            is_needed = value.returned or value in epilogue.finished
            if is_needed or not all(map(is_fusible_by_xla, others)):
                stored.add(value)
            elif others:
                wanted.add(value)
        for value in list(stored):  # Another name for a stored array is free to XLA.
            source = value
            while source.op in absorbed and source.op and source.op.name in _RENAMINGS:
                source = source.op.inputs[0]
                if source in stored:
                    stored.discard(value)
        sources = dict.fromkeys(self.seeds) | {op.output: op.inputs for op in epilogue.absorbed}
        statistics = [op for op in self.in_tile if op.output in sources]
        sources |= dict.fromkeys(op.output for op in statistics)
        once = {op.output for op in self.site.once}
        if not once.isdisjoint(epilogue.spread):  # Those can be neither stored nor repeated.
            stored |= wanted
        beyond = sum(value.nbytes + 1 for value in epilogue.pieces)

        def size(value: Value) -> int:
            return beyond if value in epilogue.spread else value.nbytes or 1

        reduced = [op.inputs[0] for op in statistics]
        stored = cheapest_stores(sources, size, wanted - stored, stored, once, reduced)
        return [value for value in epilogue.pieces if value in stored]

    def partition(self) -> Partition | None:
        op, axes = self.site.products[0], self.axes
        if axes.ragged is None:
            return None
        row = coordinate("b", axes.extent("b")) // axes.shared if axes.shared else ZERO
        cumulative = op.name == "grouped_dot"
        return Partition(axes.ragged, axes.extent("g"), self.number[op.inputs[2]], cumulative, row)


def _product(accumulator: Node, scales: Sequence[Node], dtype: DType) -> Node:
    for scale in scales:
        accumulator = accumulator * scale
    if accumulator.dtype == dtype:
        return accumulator
    # Not a cast that the program wrote, so a kernel may keep more bits of it.
    return Apply(dtype, "product", (accumulator,), ())


def _result(value: Value, epilogue: Epilogue, number: Mapping[Value, int]) -> Result:
    op, rank, pieces = value.op, len(value.shape), epilogue.pieces[value]
    once = epilogue.rows.get(value, ALWAYS)
    writes = tuple(Write(p.node, flatten(p.at[:rank], value.shape), p.guard & once) for p in pieces)
    if op is None or value not in epilogue.finished:
        return Result(_array(value), writes)
    if op.name in reductions.KINDS:
        position = pieces[0].at[rank] if op.name.startswith("arg") else None
        return Result(_array(value), writes, op.name, position)
    base, size, adds = number[op.inputs[0]], updates.update(op).size, op.name == updates.ADDING
    return Update(_array(value), writes, base=base, elements=size, adds=adds)


def _with_bases(
    results: Sequence[Result], inputs: tuple[int, ...]
) -> tuple[tuple[Result, ...], tuple[int, ...]]:
    """Gives each update an input of its own, so that no load can see what it writes."""
    placed = []
    for result in results:
        if isinstance(result, Update):
            inputs += (result.base,)
            result = dataclasses.replace(result, base=len(inputs) - 1)
        placed.append(result)
    return tuple(placed), inputs


def _absorbed(site: Site, parts: frozenset[str], outputs: Sequence[Value]) -> list[Op]:
    wanted, ops = set(outputs), []
    for op in reversed(site.ops):
        if op.output in wanted and (HEAD in parts or op not in site.head):
            ops.append(op)
            if op in site.products:
                wanted.update(
                    v for part, v in zip(("lhs", "rhs"), op.inputs, strict=False) if part in parts
                )
            else:
                wanted.update(operands(op))
    return ops[::-1]


def grow(site: Site, parts: frozenset[str] = PARTS) -> Growth:
    """The fusion that absorbs all it can of `parts`. Raises `Refusal` if there can be none."""
    grower = _Grower(site, parts)
    outputs = grower.choose_stores(grower.fold())
    epilogue = grower.follow(outputs)
    extents, partition = grower.extents, grower.partition()
    wide = {name: coordinate(name, n) for name, n in {**extents, "k": grower.loop.extent}.items()}
    loop, results = substitute(
        (grower.loop, tuple(_result(value, epilogue, grower.number) for value in outputs)), wide
    )
    loops = (loop,) if partition and partition.axis == "k" else algebra.split_loop(loop)

    used = [load.array for load in find((loops, results), Load)]
    inputs = tuple(dict.fromkeys([*used, *([partition.array] if partition else [])]))

    def renumber(term: Term) -> Term | None:
        if not isinstance(term, Load):
            return None
        return Load(term.dtype, inputs.index(term.array), rewrite(term.address, renumber), ALWAYS)

    loops, results = rewrite((loops, results), renumber)
    results, inputs = _with_bases(results, inputs)
    if partition:
        partition = dataclasses.replace(partition, array=inputs.index(partition.array))
    fusion = GemmFusion(
        tuple(_array(site.values[i]) for i in inputs),
        b=extents["b"],
        m=extents["m"],
        n=extents["n"],
        loops=loops,
        results=results,
        accumulator=grower.accumulator,
        exact=grower.exact,
        partition=partition,
    )
    lhs, rhs = site.products[0].inputs[:2]

    def readers(value: Value) -> int:
        return sum(not is_fusible_by_xla(u) for u in limits.other_users(value, site.products)) + 1

    return Growth(
        algebra.improved(fusion),
        parts,
        inputs,
        tuple(grower.number[value] for value in outputs),
        tuple(site.ops.index(op) for op in _absorbed(site, parts, outputs)),
        tuple((site.ops.index(op), why) for op, why in epilogue.stops.items()),
        (_array(lhs), Array((len(site.products), *rhs.shape), rhs.dtype)),
        Array((len(site.products), *site.products[0].output.shape), site.products[0].output.dtype),
        (readers(lhs), readers(rhs)),
        tuple(grower.scaled),
    )
