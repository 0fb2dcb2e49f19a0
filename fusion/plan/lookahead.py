"""Asks the questions of a jaxpr's bodies along with its own, so that their trials share rounds.

A body is planned only when its turn comes to be lowered, and a round takes as long as its slowest
compilation. So each loop would add that wait to the first call. The drafts made here are thrown
away: a body's real plan finds its times in the tuning cache.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable

from jax.extend import core

from analysis.grow import reuse
from analysis.program.graph import PARTITIONED, REGION, Graph, Op
from analysis.program.walk import bodies, has_products
from fusion import failures
from fusion.options import Options
from fusion.plan.drafts import Decisions, Drafter
from fusion.plan.referee import Referee
from fusion.plan.scans import carried_positions
from pallas_kernels.device import Device

_APART = frozenset({PARTITIONED, REGION, "shard_map"})  # Their bodies have other meshes or options.


class Lookahead:
    """Drafts the bodies in one jaxpr, whose arguments are `donated` as the referee says."""

    def __init__(
        self, jaxpr: core.Jaxpr, options: Options, device: Device, referee: Referee
    ) -> None:
        self._options, self._device, self._referee = options, device, referee
        self._jaxpr = jaxpr
        self._drafters: dict[Hashable, Drafter] = {}

    def ask(self, graph: Graph, decisions: Decisions) -> None:
        """Drafts each body in `graph`, at any depth, unless it looks like an earlier one."""
        graphs, seen = [graph], set[Hashable]()
        for outer in graphs:
            for op in (op for op in outer.ops if op.name not in _APART):
                for body in filter(has_products, bodies(op.primitive, op.params)):
                    look = *body.in_avals, *(eqn.primitive for eqn in body.eqns)
                    if look not in seen:
                        seen.add(look)
                        graphs += self._drafted(op, body, look, decisions)

    def _drafted(
        self, op: Op, body: core.Jaxpr, look: Hashable, decisions: Decisions
    ) -> list[Graph]:
        if look not in self._drafters:
            referee = self._referee.for_body(self._donated(op, body))
            self._drafters[look] = Drafter(body, self._options, self._device, referee)
        draft = functools.partial(self._drafters[look].draft, decisions)
        plan = failures.attempt("planning a function", self._options, draft, lambda _: None)
        return [plan.graph] if plan else []

    def _donated(self, op: Op, body: core.Jaxpr) -> Collection[int]:
        if carried := carried_positions(op.name, op.params, body):
            return carried
        outer = [(str(x), i in self._referee.donated) for i, x in enumerate(self._jaxpr.in_avals)]
        return reuse.donated_positions(list(map(str, body.in_avals)), outer)
