"""Gathers a plane's sinks into sweeps. A sweep computes every score once, and is one kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from analysis import dtypes
from analysis.chains import online, ties
from analysis.chains.plane import REDUCTIONS, REGROUPINGS, Sink, follow
from analysis.chains.reading import Reading, as_type, widened
from analysis.dtypes import F32
from analysis.grow.observed import meet_in_a_tie
from analysis.grow.reader import apply, operand_coordinates
from analysis.ir.chain import MAX_WIDTH, Decay, Inner, Total, extent_of
from analysis.ir.nodes import Apply, Constant, Load, Node
from analysis.ir.simplify import is_constant, replaced, simplified
from analysis.ir.terms import find
from analysis.program.graph import Op, Value, descendants
from analysis.rules import elementwise, products, support
from analysis.rules.movement import Coordinates

_MAX_EPILOGUE = 32
_MAX_SPAN = 1000  # Operations between two sinks of a sweep. It keeps planning linear.


class Order:
    """Where each operation stands in the program, and which stretches have become one kernel."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.position = {op: i for i, op in enumerate(ops)}
        self.spans: list[tuple[int, int]] = []

    def horizon(self, position: int) -> int:
        """Nothing before this can depend on the operation at `position`."""
        for first, last in sorted(self.spans, reverse=True):
            if first < position <= last:
                position = first
        return position


@dataclasses.dataclass(eq=False)
class Sweep:
    """Sinks that sum over the digits `over`.

    Attributes:
        results: each value that it can make, with its coordinates.
        statistics: what it puts in the place of a load of one of its own statistics.
        maxima: the values whose maximum it finds.
        ops: its sinks, and the operations of their epilogues.
    """

    over: frozenset[str]
    first: int
    results: dict[Value, tuple[Node, Coordinates]] = dataclasses.field(default_factory=dict)
    statistics: dict[Node, Node] = dataclasses.field(default_factory=dict)
    maxima: dict[Node, Total] = dataclasses.field(default_factory=dict)
    ops: list[Op] = dataclasses.field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [node for node, _ in self.results.values()]

    def is_pending(self, node: Node) -> bool:
        return any(load in self.statistics for load in find(node, Load))


def _onward(value: Value, at: Coordinates) -> Iterator[tuple[Op, Coordinates]]:
    """The operations after `value`, for as long as each is the only user of the one before."""
    for _ in range(_MAX_EPILOGUE):
        if value.returned or len(set(value.users)) != 1:
            return
        op = value.users[0]
        place = follow(op, value, at)
        if place is None or dtypes.bits(op.output.dtype) < 8:
            return
        yield op, place
        value, at = op.output, place


def _sides(comparison: Apply) -> tuple[Node, ...]:
    """The two values that a comparison tells apart. They are `a` and `b` for `a - b >= 0` too."""
    match [x for x in comparison.args if not is_constant(x, 0)]:
        case [Apply(_, "sub", (a, b))] | [Apply(_, "abs", (Apply(_, "sub", (a, b)),))]:
            return a, b
    return comparison.args


def _following(ops: Collection[Op], order: Order) -> set[Value]:
    """The values that depend on the products among `ops`, as far as the last of `ops`."""
    last = max(order.position[op] for op in ops)
    results = (op.output for op in ops if op.name in products.NAMES)
    return descendants(results, lambda op: order.position[op] <= last)


class Sweeps:
    """The sweeps of one plane, in an order in which they can run."""

    def __init__(self, reading: Reading, order: Order, witnessed: Mapping[Value, Value]) -> None:
        self._reading, self._order = reading, order
        self.all: list[Sweep] = []
        self._owner: dict[Value, Sweep] = {}
        sinks = sorted(reading.plane.sinks, key=lambda sink: order.position[sink.op])
        totals = {sink: self._total(sink) for sink in sinks}
        products = list(self._finished_products(totals, witnessed))
        # For the load of a statistic, the load of its estimate.
        self._estimates: dict[Node, Node] = {}
        for sink in sinks:
            if node := self._estimated(sink, totals[sink], products):
                self._add_estimate(sink, node)
            self._place(sink, totals[sink])
        self._drop_unread_estimates()
        for sink in sinks:
            if sink.matrix:
                self._follow_result(sink.op.output)

    def picks_by_maximum(self) -> bool:
        """Whether one kernel compares its scores with a maximum that another kernel found.

        Each computes the scores itself, so no score need equal it. A softmax's own shift does not
        count in reverse mode, which compares with that too, but only for a cotangent that cancels.
        Forward mode sums the tangents at the maximum and divides by their number, which may be 0.
        """
        nodes = [sweep.nodes for sweep in self.all]
        if any(map(self._is_tie, self._comparisons(nodes))):
            return True
        sums = {total: total.weight for total in find(nodes, Total) if total.values is None}
        shifted = {(decay.value, total.over) for total in sums for decay in find(total, Decay)}
        return bool(self._comparisons(nodes, unless=shifted)) or any(
            not set(find(weight, Inner)) <= set(find(comparisons, Inner))
            for weight in sums.values()
            if (comparisons := self._comparisons(weight))
        )

    def picks_by_element(self) -> bool:
        """Whether scores are compared with what may be one of themselves, other than a maximum.

        That may be a minimum, the k-th greatest, a diagonal, or what a one-hot sum has picked.
        """
        reading = self._reading
        jumps = ties.possible_ties([sweep.nodes for sweep in self.all])
        pairs = map(_sides, jumps)
        tests = [pair for pair in pairs if not any(isinstance(x, Constant) for x in pair)]
        near = (tie for tie in jumps if not ties.is_clear_of_edge(tie))
        tests += [(x,) for tie in near for x in ties.subtracted_from_scores(tie)]
        if not tests:
            return False
        derived = _following(reading.absorbed, self._order) | set(reading.wide.values())
        maxima = reading.loaded(
            [
                load
                for sweep in self.all
                for load, node in sweep.statistics.items()
                if node in sweep.maxima.values()
            ]
        )
        return any(
            derived.intersection(reading.loaded(pair)).difference(maxima)
            for pair in tests
            if all(find(x, Inner) or not derived.isdisjoint(reading.loaded(x)) for x in pair)
        )

    def compares_statistics(self) -> bool:
        """Whether statistics of two sweeps are compared, as a label's score is with the maximum."""
        statistics = self._reading.wide.keys()
        groups = (statistics & sweep.results.keys() for sweep in self.all)
        return meet_in_a_tie(groups, past=self._reading.plane.at)

    def _is_tie(self, jump: Apply) -> bool:
        """Whether the greatest score may lie on the edge of a `jump` that reads a maximum.

        It does not once a sum has normalised it. `score == maximum`, which the derivative of every
        maximum has, is no tie if all kernels take the same steps.
        """
        is_plain = jump.op == "eq" and all(find(x, Inner) or find(x, Load) for x in jump.args)
        is_plain = is_plain and ties.has_same_steps(jump, [sweep.nodes for sweep in self.all])
        found = [sweep.statistics.get(x) for sweep in self.all for x in find(jump, Load)]
        is_normalised = any(total.op == "add" for total in find(found, Total))
        return not (is_plain or is_normalised or ties.is_clear_of_edge(jump))

    def _comparisons(self, roots: object, unless: Collection[object] = ()) -> list[Apply]:
        """Those of scores with another sweep's maximum, but not with the maxima of `unless`."""
        maxima = {
            load.array
            for sweep in self.all
            for load, node in sweep.statistics.items()
            if isinstance(load, Load)
            and any(x.op == "max" and (x.weight, x.over) not in unless for x in find(node, Total))
        }
        return [
            node
            for node in ties.possible_ties(roots)
            if any(load.array in maxima for load in find(node, Load))
        ]

    def _total(self, sink: Sink) -> Node:
        weight, values = self._reading.terms(sink)
        if sink.is_store:
            return weight
        op, over = REDUCTIONS.get(sink.op.name, "add"), tuple(sorted(sink.over))
        return Total(F32, op, widened(weight), values, sink.axis, over)

    def _finished_products(
        self, totals: Mapping[Sink, Node], witnessed: Mapping[Value, Value]
    ) -> Iterator[tuple[int, Node, Load]]:
        """Each product of the plane that is in memory: from where on, its total, and its load."""
        reading = self._reading
        for recomputed, saved in witnessed.items():
            if not (saved.op and saved.op.dead) and (found := reading.plane.recalled(recomputed)):
                yield -1, self._total(found[0]), reading.load(saved, found[1])
        for sink in (sink for sink in totals if sink.axis):
            value, at = sink.op.output, sink.place
            for op, place in _onward(value, at):
                if op.name not in REGROUPINGS | elementwise.IDENTITIES:
                    break
                value, at = op.output, place
            yield self._order.position[sink.op], totals[sink], reading.load(value, at)

    def _estimated(
        self, sink: Sink, total: Node, products: Iterable[tuple[int, Node, Load]]
    ) -> Node | None:
        """A sum as the rounded result of an earlier product gives it, with no sweep."""
        if not (sink.is_statistic and isinstance(total, Total) and total.op == "add"):
            return None
        for position, product, result in products:
            is_earlier = position < self._order.position[sink.op]
            if not (is_earlier and isinstance(product, Total) and product.over == total.over):
                continue
            if node := online.through_product(total.weight, product, result):
                return node
        return None

    def _add_estimate(self, sink: Sink, node: Node) -> None:
        reading, sweep = self._reading, self._start(sink, frozenset())
        exact = reading.wide[sink.op.output]
        estimate = Value(exact.aval, exact.shape)
        sweep.ops.append(sink.op)
        sweep.results[estimate], self._owner[estimate] = (node, sink.place), sweep
        self._estimates[reading.load(exact, sink.place)] = reading.load(estimate, sink.place)

    def _drop_unread_estimates(self) -> None:
        """They would keep a product's result from going on through its epilogue."""
        loaded = self._reading.loaded
        unread = set(loaded(list(self._estimates.values())))
        unread -= set(loaded([sweep.nodes for sweep in self.all]))
        self.all = [sweep for sweep in self.all if unread.isdisjoint(sweep.results)]

    def _start(self, sink: Sink, over: frozenset[str]) -> Sweep:
        self.all.append(Sweep(over, self._order.position[sink.op]))
        return self.all[-1]

    def _place(self, sink: Sink, total: Node) -> None:
        """Adds a sink to the first sweep that can take it."""
        for sweep in self.all:
            if not isinstance(total, Total) or sweep.over != sink.over:
                continue
            if self._order.position[sink.op] - sweep.first >= _MAX_SPAN:
                continue
            node = self._freed(sweep, total) if sweep.is_pending(total) else total
            widths = [t.axis for t in find([node, *sweep.nodes], Total) if t.values]
            fits = sum(map(extent_of, widths)) <= MAX_WIDTH
            if node and fits and (node := self._within(sweep, node)):
                return self._add(sweep, sink, node)
        return self._add(self._start(sink, sink.over), sink, total)

    def _freed(self, sweep: Sweep, total: Total) -> Node | None:
        """`total`, with the statistics that `sweep` is still finding moved out of its weight."""
        if total.op == "max":
            return online.moved_maximum(total, sweep.maxima)
        if total.values and sweep.is_pending(total.values):
            return None
        if node := online.carried(total, sweep.is_pending, sweep.maxima):
            return node
        match [load for load in find(total, Load) if load in sweep.statistics]:
            case [statistic] if statistic in self._estimates:
                return online.corrected(total, statistic, self._estimates[statistic])
        return None

    def _within(self, sweep: Sweep, node: Node) -> Node | None:
        """`node` in terms of the sweep's own totals, unless it needs the sweep to have finished."""
        node = replaced(node, sweep.statistics)
        position, horizon = self._order.position, self._order.horizon(sweep.first)
        pending = self._reading.loaded(node)
        seen = set(pending)
        for value in pending:
            if owner := self._owner.get(value):
                if owner is sweep:
                    return None
                sources = self._reading.loaded(owner.nodes)
            else:
                sources = value.op.inputs if value.op and position[value.op] >= horizon else []
            pending += (source for source in dict.fromkeys(sources) if source not in seen)
            seen.update(sources)
        return node

    def _add(self, sweep: Sweep, sink: Sink, node: Node) -> None:
        reading, value, at = self._reading, sink.op.output, sink.place
        sweep.ops.append(sink.op)
        self._order.spans.append((sweep.first, self._order.position[sink.op]))
        if sink.is_statistic:
            twin = reading.wide[value]
            sweep.results[twin], self._owner[twin] = (node, at), sweep
            sweep.statistics[reading.load(twin, at)] = node
            if isinstance(node, Total) and node.op == "max":
                sweep.maxima[node.weight] = node
        node = node if sink.is_store else as_type(node, value.dtype)
        sweep.results[value], self._owner[value] = (node, at), sweep

    def _follow_result(self, value: Value) -> None:
        """Takes a product's result as far as it goes by regrouping and elementwise work."""
        sweep = self._owner[value]
        path = {value: sweep.results[value], **dict(self._epilogue(sweep, value))}
        last = next(reversed(path))
        if not last.returned and all(map(support.is_fusible_by_xla, last.users)):
            last = min(reversed(path), key=lambda v: v.nbytes)  # Its users can widen it themselves.
        del sweep.results[value]
        while value is not last:
            sweep.ops.append(op := value.users[0])
            self._order.spans.append((sweep.first, self._order.position[op]))
            value = op.output
            self._owner[value] = sweep
        sweep.results[last] = path[last]

    def _epilogue(
        self, sweep: Sweep, value: Value
    ) -> Iterator[tuple[Value, tuple[Node, Coordinates]]]:
        """The values after one of its results that `sweep` could store in the place of that."""
        reading = self._reading
        loaded = reading.loaded([other.nodes for other in self.all])
        node, at = sweep.results[value]
        for op, place in _onward(value, at):
            if value in loaded or op.output in reading.plane.at or op.output in self._owner:
                return
            if op.name in elementwise.NAMES:
                read = reading.beside_result(self._owner)
                others = {
                    v: read(v, operand_coordinates(v, at)) for v in op.inputs if v is not value
                }
                args = {v: self._within(sweep, other) for v, other in others.items()}
                if not all(args.values()):
                    return
                node = simplified(apply(op, [args.get(v) or node for v in op.inputs]))
            value, at = op.output, place
            yield value, (node, at)
