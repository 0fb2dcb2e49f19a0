"""Visits each product that could start a chain, and puts kernels in the place of its plane."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jax.extend.core import Primitive

from analysis.chains.concatenations import take_apart
from analysis.chains.mixtures import distribute
from analysis.chains.plane import Plane, is_inner
from analysis.chains.reading import Reading
from analysis.chains.row_sums import sum_by_rows
from analysis.chains.shaping import shaped
from analysis.chains.shared_biases import sum_each_layer
from analysis.chains.sweeps import Order, Sweeps
from analysis.dtypes import F32
from analysis.grow.observed import Observed
from analysis.ir.chain import MAX_WIDTH, Chain
from analysis.program.graph import Graph, Op, Value, release
from analysis.reasons import Refusal
from analysis.rules import products, support

# Stands for one chain in a graph. The `fusion` package says how it runs.
chain_p = Primitive("chain_fusion")
chain_p.multiple_results = True
# Fewer values than this fill a corner of one tile, and are not worth keeping out of memory.
_FEWEST_SCORES = 1024
_CHEAPER_TO_STORE = "its result is needed more than once, and is cheaper to store than to repeat"


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """One chain of a plane, and its place in the program.

    Attributes:
        ops: the operations that it computes, in order. Other links may compute some of them too.
        last: the last of its sinks.
    """

    chain: Chain
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    last: Op


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """The chains that together replace a plane: attention's one, or its gradient's three."""

    plane: Plane
    links: tuple[Link, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Chained[T]:
    """A link, and what was chosen for it. Equal layers are equal, so they are lowered once."""

    link: Link
    choice: T

    @property
    def _key(self) -> tuple[object, ...]:
        link = self.link
        return link.chain, self.choice, tuple(v.aval for v in (*link.inputs, *link.outputs))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chained) and self._key == other._key


@dataclasses.dataclass(frozen=True)
class Unchained:
    """Why a plane is no chain. It `has_scores` if it is normalised, or larger than its operands."""

    refusal: Refusal
    has_scores: bool


def _has_scores(plane: Plane) -> bool:
    is_large = plane.seed.output.size > sum(value.size for value in plane.seed.inputs)
    return is_large or any(sink.op.name == "reduce_max" for sink in plane.sinks)


def _is_needed(value: Value, replaced: Collection[Op], loaded: Collection[Value]) -> bool:
    """Whether anything still reads `value` once the operations in `replaced` are gone."""
    pending, seen = [value], {value}
    for v in pending:
        if v.returned or v in loaded:
            return True
        for op in (user for user in v.users if user not in replaced):
            if op.name not in support.RECOMPUTABLE or len(seen) > 512:
                return True
            pending += (output for output in op.outputs if output not in seen)
            seen.update(op.outputs)
    return False


def _upstream(ops: Sequence[Op], inside: Collection[Op], inputs: Collection[Value]) -> set[Op]:
    """`ops`, and the operations among `inside` that they need."""
    found = list(ops)
    for op in found:
        sources = (value.op for value in op.inputs if value.op and value not in inputs)
        found += [x for x in dict.fromkeys(sources) if x in inside and x not in found]
    return set(found)


def _is_worth_repeating(plane: Plane) -> bool:
    """Whether the scores go through a softmax, or are much larger than what they are made from."""
    maxima = [sink for sink in plane.sinks if sink.op.name == "reduce_max"]
    stores = [sink.value for sink in plane.sinks if sink.is_store]
    places = list(plane.at)
    if any(places.index(value) <= places.index(top.value) for value in stores for top in maxima):
        return False  # They are stored anyway.
    if any(top.over == sink.over for top in maxima for sink in plane.sinks if sink.matrix):
        return True
    return not stores and plane.is_expanding


def _is_only_summed(product: Op) -> bool:
    """Whether a product's other users can do without it in memory too, as a second softmax can."""
    plane = Plane(product)
    if any(sink.is_store for sink in plane.sinks):
        return False
    # Kernels that share a maximum must see the same scores, and one might round 16-bit ones.
    has_maximum = any(sink.op.name == "reduce_max" for sink in plane.sinks)
    summed = (sink.value for sink in plane.sinks if sink.is_statistic)
    return not has_maximum or all(value.dtype == F32 for value in (product.output, *summed))


def _family(
    plane: Plane, order: Order, witnessed: Mapping[Value, Value], observed: Observed
) -> Family:
    stored = {sink.value for sink in plane.sinks if sink.is_store}
    if stored and not _is_worth_repeating(plane):  # Most planes end here, before the costly part.
        raise Refusal(_CHEAPER_TO_STORE)
    reading = Reading(plane, observed)
    gathered = Sweeps(reading, order, witnessed)
    if apart := {v.op for v in reading.values if v.op and is_inner(v.op) and v.size >= plane.size}:
        reading = Reading(plane, observed, apart)  # Only reading shows which products do not join.
        gathered = Sweeps(reading, order, witnessed)
    if gathered.picks_by_maximum():
        raise Refusal("its result is compared with its own maximum, so it is computed once")
    if gathered.picks_by_element() or gathered.compares_statistics():
        raise Refusal("its result is compared with one of its own elements, so it is computed once")
    sweeps = gathered.all
    replaced = {op for sweep in sweeps for op in sweep.ops}
    loaded = set(reading.loaded([sweep.nodes for sweep in sweeps]))
    if not loaded.isdisjoint([*plane.at, *plane.before]):
        raise Refusal("its result is also used in another arrangement")
    if any(_is_needed(value, replaced, loaded) for value in plane.before):
        raise Refusal("the rest of its result is needed too")
    others = [op for op in reading.absorbed if op.name in products.NAMES and op is not plane.seed]
    others = [op for op in others if _is_needed(op.output, replaced, loaded)]
    if others and not (_is_worth_repeating(plane) and all(map(_is_only_summed, others))):
        raise Refusal("another product that it meets is needed in memory too")
    if len(sweeps) > 1 and not _is_worth_repeating(plane):
        raise Refusal(_CHEAPER_TO_STORE)
    links = []
    for sweep in sweeps:
        results = {
            value: result
            for value, result in sweep.results.items()
            if value in stored or _is_needed(value, replaced, loaded)
        }
        if results:
            chain, inputs = shaped(reading, sweep.over, results, is_alone=len(sweeps) == 1)
            own = _upstream(sweep.ops, reading.absorbed.keys() - replaced | {plane.seed}, inputs)
            ops = sorted(own if chain.is_kernel else sweep.ops, key=order.position.__getitem__)
            links.append(Link(chain, tuple(inputs), tuple(results), tuple(ops), sweep.ops[-1]))
    return Family(plane, tuple(links))


def _is_chain(plane: Plane) -> bool:
    """Whether a product consumes the plane, and a chain would save a pass over it."""
    saves = plane.size >= _FEWEST_SCORES or any(sink.is_statistic for sink in plane.sinks)
    return saves and any(sink.matrix for sink in plane.sinks)


def _plane(op: Op) -> Plane | None:
    try:
        plane = Plane(op) if not op.dead and is_inner(op) else None
    except Refusal:
        return None
    return plane if plane and _is_chain(plane) else None


def on_scores(ops: Iterable[Op]) -> set[Op]:
    """Those of `ops` that would work on the scores of a chain, between its products."""
    planes = filter(None, map(_plane, ops))
    return {v.op for plane in planes for v in plane.at if v.op and v.op is not plane.seed}


def _is_prologue(plane: Plane) -> bool:
    """Whether this is one narrow layer of several, which the chain of the last will hold."""
    sink, *others = plane.sinks
    if others or products.axes(sink.op).extent("k") > MAX_WIDTH or not sink.axis:
        return False
    later = _plane(sink.op)
    return later is not None and len(later.sinks) == 1


def _sort(graph: Graph, order: Order) -> None:
    """Puts each operation after its operands, and otherwise keeps the program's order."""
    ops = sorted((op for op in graph.ops if not op.dead), key=order.position.__getitem__)
    number = {op: i for i, op in enumerate(ops)}
    after: dict[Op, list[Op]] = {op: [] for op in ops}
    waiting, effect = {}, None
    for op in ops:
        needs = {value.op for value in op.inputs if value.op}
        if op.effects:
            needs, effect = needs | ({effect} if effect else set()), op
        waiting[op] = len(needs)
        for need in needs:
            after[need].append(op)
    ready, graph.ops = [number[op] for op in ops if not waiting[op]], []
    while ready:
        graph.ops.append(op := ops[heapq.heappop(ready)])
        for user in after[op]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, number[user])
    assert len(graph.ops) == len(ops), "a chain depends on its own result"


def fuse_chains[T](
    graph: Graph, choose: Callable[[Family], Sequence[T]]
) -> tuple[list[Chained[T]], dict[Op, Unchained]]:
    """Rewrites `graph`, and returns its chains, and the products whose chain was refused.

    `choose` decides how each link of a family runs, or raises `Refusal`.
    """
    take_apart(graph)
    distribute(graph)
    sum_each_layer(graph)
    sum_by_rows(graph)
    order, chained, refused = Order(graph.ops), list[Chained[T]](), dict[Op, Unchained]()
    observed = Observed(graph.ops)

    def attempt(plane: Plane) -> None:
        try:
            family = _family(plane, order, graph.witnessed, observed)
            choices = choose(family)
        except Refusal as refusal:
            refused[plane.seed] = Unchained(refusal.with_traceback(None), _has_scores(plane))
            return
        for link, choice in zip(family.links, choices, strict=True):
            chained.append(Chained(link, choice))
            params = {"chained": chained[-1]}
            graph.ops.append(link.last.derive(chain_p, params, list(link.inputs), *link.outputs))
            order.position[graph.ops[-1]] = order.position[link.last]
        release(op for link in family.links for op in link.ops)

    # The largest planes choose first: a projection must not take the product that makes scores.
    seeds = sorted(filter(is_inner, graph.ops), key=lambda op: -op.output.size)
    postponed = []
    for seed in seeds:
        if plane := _plane(seed):
            postponed.append(seed) if _is_prologue(plane) else attempt(plane)
    for seed in reversed(postponed):
        if plane := _plane(seed):
            attempt(plane)
    if chained:
        _sort(graph, order)
        graph.prune()
    kernels = [x for x in chained if x.link.chain.is_kernel]
    return sorted(kernels, key=lambda x: order.position[x.link.last]), refused
