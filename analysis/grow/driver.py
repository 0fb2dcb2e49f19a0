"""The pass: visits each product of a graph in order, and puts a fusion in its place."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, MutableMapping

from jax.extend.core import Primitive

from analysis.grow import reuse
from analysis.grow.downstream import LATE, is_statistic
from analysis.grow.endings import with_early_endings
from analysis.grow.growth import HEAD, PARTS, TAIL, Growth, grow, may_move_scales
from analysis.grow.observed import KERNELS, observe
from analysis.grow.site import Site
from analysis.grow.withdrawal import withdraw
from analysis.program.graph import Graph, Op, Value, release
from analysis.program.walk import out_of_reach
from analysis.reasons import Reason, Refusal
from analysis.rules import products, support, updates

# Stands for one kernel in a graph. The `fusion` package says how it runs.
gemm_fusion_p = Primitive("gemm_fusion")
gemm_fusion_p.multiple_results = True


class Grow:
    """Grows the named parts of the fusion at a site, each choice of parts once."""

    def __init__(self, site: Site, signature: Hashable) -> None:
        self.site, self.signature = site, signature
        self.grown: dict[frozenset[str], Growth] = {}  # These hold for any site of the signature.

    def __call__(self, parts: frozenset[str]) -> Growth:
        if parts not in self.grown:
            self.grown[parts] = grow(self.site, parts)
        return self.grown[parts]

    @functools.cached_property
    def whole(self) -> Growth:
        """All that can be absorbed, with the head and the tail if there are any."""
        short = self(PARTS)
        if self.site.head and all(map(may_move_scales, self.site.products)):
            with contextlib.suppress(Refusal):
                short = self(PARTS | {HEAD})
        if any(op.name in updates.NAMES or is_statistic(op) for op in self.site.downstream):
            with contextlib.suppress(Refusal):
                long = self(short.parts | {TAIL})
                return long if long.fusion.updates or long.fusion.runs else short
        return short


@dataclasses.dataclass(frozen=True, eq=False)
class Decision[T]:
    """What was chosen for all sites of one signature. `ops` are those it replaced at the first."""

    growth: Growth
    choice: T
    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    summed_axes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Fused[T]:
    """One fusion of a graph, and the results of it that are written over its inputs."""

    decision: Decision[T]
    product: Op
    inputs: tuple[Value, ...]
    absorbed: tuple[Op, ...]
    stops: tuple[tuple[Op, Refusal], ...]
    reuses: reuse.Reuses = ()


def reason(op: Op, refusal: Refusal) -> Reason:
    return Reason(op.name, str(op), op.line, refusal.why, refusal.remedy)


def _stops(site: Site, growth: Growth) -> tuple[tuple[Op, Refusal], ...]:
    """The operations just outside a fusion, each with why it is outside."""
    known = site.blocked | {site.ops[i]: why for i, why in growth.stops}
    absorbed = {site.ops[i] for i in growth.absorbed}
    before = [site.values[i].op for i in growth.inputs]
    after = [user for i in growth.outputs for user in site.values[i].users]
    cheaper = Refusal("it is expected to be faster outside this kernel")
    far = Refusal("it runs much later, or after an effect or a sum over devices")
    results = zip(growth.outputs, growth.fusion.results, strict=True)
    reduced = (site.values[i] for i, result in results if result.reduction)
    known |= {user: Refusal(LATE) for value in reduced for user in value.users}
    return tuple(
        (op, known.get(op, cheaper if op in site.ops else far))
        for op in dict.fromkeys([*before, *after])
        if op is not None and op not in absorbed
    )


def _decide[T](
    site: Site, key: Hashable, choose: Callable[[Grow], tuple[Growth, T]]
) -> Decision[T] | Refusal:
    try:
        growth, choice = choose(Grow(site, key))
    except Refusal as refusal:
        return refusal.with_traceback(None)
    return Decision(
        growth,
        choice,
        tuple(site.ops[i] for i in growth.absorbed),
        tuple(site.values[i] for i in growth.inputs),
        tuple(site.values[i] for i in growth.outputs),
        support.summed_axes(site.products[0]),
    )


def fuse_products[T](
    graph: Graph,
    choose: Callable[[Grow], tuple[Growth, T]],
    decisions: MutableMapping[Hashable, Decision[T] | Refusal],
    donated: Collection[Value] = (),
) -> tuple[list[Fused[T]], list[Reason]]:
    """Rewrites `graph`, and returns its fusions and the products that were left.

    `choose` is given a function that grows the named parts of a fusion. It returns the growth to
    use and anything else that it decided, or raises `Refusal`. `decisions` remembers its answers.
    The graph's results may take the buffers of its `donated` inputs.
    """
    fused: list[Fused[T]] = []
    declined: dict[Op, Reason] = {}
    observed = observe(graph)
    takers = reuse.takers(graph, donated)
    alone: set[Op] = set()  # Products that made no kernel with their siblings.
    graph.ops = ops = with_early_endings(graph.ops)
    position = 0
    while position < len(ops):
        op = ops[position]
        if op.name not in products.NAMES or op.dead or op in declined:
            position += 1
            continue
        if refusal := support.obstacle(op):
            declined[op] = reason(op, refusal)
            continue
        site = Site(ops, position, observed, op in alone)
        if (key := site.signature) not in decisions:
            decisions[key] = _decide(site, key, choose)
        if isinstance(decision := decisions[key], Refusal):
            if len(site.products) > 1:
                alone.update(site.products)
            else:
                declined[op] = reason(op, decision)
            continue
        growth = decision.growth
        inputs = [site.values[i] for i in growth.inputs]
        absorbed = tuple(site.ops[i] for i in growth.absorbed)
        outputs = [site.values[i] for i in growth.outputs]
        reuses = reuse.reuses(growth.fusion, inputs, outputs, takers)
        fused.append(Fused(decision, op, tuple(inputs), absorbed, _stops(site, growth), reuses))
        kernel = op.derive(
            gemm_fusion_p, {"decision": decision, "reuses": reuses}, inputs, *outputs
        )
        release(reversed(absorbed))
        # What the kernel reads moves before it, and is visited next.
        window = ops[position + 1 : site.end]
        ops[position : site.end] = [
            *(other for other in window if other not in site.waiting),
            kernel,
            *(other for other in window if other in site.waiting),
        ]
    withdraw(graph)
    read = (value for op in graph.ops if op.name in KERNELS for value in op.inputs)
    repeated = (op.output for each in fused for op in each.absorbed if not op.dead)
    observed.pin(graph, [*read, *repeated])
    return fused, [*declined.values(), *(reason(*hidden) for hidden in out_of_reach(graph))]


def leave_products(graph: Graph, refusal: Refusal) -> list[Reason]:
    """What `fuse_products` would say if every choice were `refusal`."""
    own = ((op, support.obstacle(op) or refusal) for op in graph.ops if op.name in products.NAMES)
    return [reason(op, why) for op, why in (*own, *out_of_reach(graph))]
