"""The producer of a chain: it interprets the tile program's loops, for their loads alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pallas_kernels.mosaic.chains.feeds import Feed
from pallas_kernels.mosaic.chains.rings import Rings
from pallas_kernels.mosaic.machine.instructions import Reg
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.tiling.program import Loop, Statement


def _fetch(rings: Rings, scope: Scope, feed: Feed, count: Reg) -> None:
    m, plan, box, layout = rings.machine, rings.plan, feed.box, feed.layout
    *outer, left = map(scope, box.corner)
    if feed.loops:
        # A barrier that is new counts as having passed the phase before its first.
        m.wait(rings.empty(feed, count), rings.parity(feed, count) ^ 1)
        if plan.read_by_threads(feed):
            m.fence_proxies()
    full, view = rings.full(feed, count), plan.first_view + plan.views.index((box.array, box.view))
    m.expect(full, layout.rows * layout.width)
    columns = layout.swizzle // box.itemsize
    for chunk in range(layout.width // layout.swizzle):
        to = rings.stage(feed, count) + layout.offset + chunk * layout.chunk
        m.fetch(
            to, view, (*outer, left + chunk * columns), (1, layout.rows, 1, columns), full, False
        )


def _follow(
    rings: Rings, body: Sequence[Statement], loop: Loop | None, scope: Scope, counts: list[Reg]
) -> list[Reg]:
    """Loads each tile just before the statement that first uses it."""
    scope, spans = scope.define(body), rings.plan.spans(body, loop)

    def step(inner: Loop, number: Reg, counts: list[Reg]) -> list[Reg]:
        return _follow(rings, inner.body, inner, scope.nested(**{inner.counter: number}), counts)

    for place, statement in enumerate(body):
        for feed in (feed for feed, (first, _) in spans.items() if first == place):
            _fetch(rings, scope, feed, rings.count(feed, counts))
        if isinstance(statement, Loop):
            counts = rings.machine.loop(
                scope(statement.count), counts, functools.partial(step, statement)
            )
    return rings.advanced(counts, loop)


def produce(rings: Rings) -> None:
    m, plan = rings.machine, rings.plan

    def work() -> None:
        for feed in (feed for feed in plan.feeds.values() if not feed.loops):
            _fetch(rings, Scope(m, {}), feed, m.constant(0))
        rings.over_tiles(
            [m.constant(0)] * len(plan.rings),
            lambda scope, bit, counts: _follow(rings, plan.program.body, None, scope, counts),
            report=lambda state: None,
        )

    m.when(m.thread.op("setp.lt.u32", 32), work)
