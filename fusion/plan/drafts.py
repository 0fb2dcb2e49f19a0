"""The passes over one jaxpr, in their order. A draft is the plan for what is known so far."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend import core

from analysis import idioms
from analysis.chains.driver import Chained, fuse_chains
from analysis.grow.driver import Fused, fuse_products, leave_products
from analysis.grow.observed import observe
from analysis.idioms.shortcuts import driver as shortcuts
from analysis.idioms.shortcuts.sharing import join_thin_products
from analysis.pieces.driver import run_in_pieces
from analysis.program.graph import REGION, Graph, transparent_body
from analysis.reasons import Reason, Refusal
from fusion import failures
from fusion.options import Options
from fusion.plan import layouts, loop_chains, overall, scans, short_steps
from fusion.plan.chains import ChainChoice, ChainChooser
from fusion.plan.chooser import Choice, Chooser
from fusion.plan.missed import Missed
from fusion.plan.referee import Referee
from fusion.primitives.grouped import grouped_dot
from pallas_kernels.device import Device

type Decisions = dict[Hashable, Any]

_SPARE_SHARE = 0.02  # Of its products' time, which a program may spend to avoid a much worse case.


@dataclasses.dataclass(frozen=True)
class Plan:
    """A graph with its fusions in place. Bodies of loops and branches have plans of their own."""

    graph: Graph
    fused: list[Fused[Choice]]
    declined: list[Reason]
    shortcuts: Sequence[Reason] = ()
    chains: Sequence[Chained[ChainChoice]] = ()
    has_pieces: bool = False

    @property
    def changes_program(self) -> bool:
        return bool(self.fused or self.chains or self.shortcuts)


def _inlined(options: Options, eqn: core.JaxprEqn) -> core.Jaxpr | None:
    if eqn.primitive.name == REGION:  # One with other options keeps them.
        return eqn.params["call_jaxpr"] if eqn.params["options"] == options else None
    return transparent_body(eqn)


def as_written(jaxpr: core.Jaxpr, options: Options) -> Graph:
    return Graph(jaxpr, functools.partial(_inlined, options))


class Drafter:
    """Drafts the plan of one jaxpr, and keeps its rankings from draft to draft."""

    def __init__(
        self, jaxpr: core.Jaxpr, options: Options, device: Device, referee: Referee
    ) -> None:
        self._jaxpr, self._options, self._donated = jaxpr, options, referee.donated
        self._device = device
        self._chooser = Chooser(options, device, referee)
        self._chain_chooser = ChainChooser(options, device, referee)
        # A back end that is asked for by name runs each product as it is written.
        self._is_auto = options.backend == "auto"
        spare = _SPARE_SHARE * overall.least_seconds(jaxpr, device) * device.bandwidth
        saving_waits = shortcuts.saving_waits(spare if math.isfinite(spare) else 0)
        self._saving_waits = saving_waits if self._is_auto else []

    def _with_loops_prepared(self, may_merge: bool) -> tuple[Graph, list[Reason]]:
        inline = functools.partial(_inlined, self._options)
        graph = Graph(self._jaxpr, inline)
        loop_chains.keep_scores_inside(graph, inline)
        merged = short_steps.merge_short_steps(graph, inline, self._device) if may_merge else []
        scans.use_stacks_in_place(graph, inline)
        return graph, merged

    def without_kernels(self, refusal: Refusal) -> Plan:
        """The jaxpr's own products go to XLA. Its loops may still have kernels in them."""
        graph, _ = self._with_loops_prepared(may_merge=False)
        return Plan(graph, [], leave_products(graph, refusal))

    def _shortened(self) -> tuple[Graph, list[Reason]]:
        graph, merged = self._with_loops_prepared(may_merge=self._is_auto)
        saving_work = shortcuts.saving_work(grouped_dot) if self._is_auto else ()
        return graph, merged + shortcuts.take(graph, saving_work)

    def draft(self, decisions: Decisions) -> Plan:
        """Where a trial is yet to run, it asks the referee and guesses."""
        options, saving_memory = self._options, shortcuts.SAVING_MEMORY if self._is_auto else ()
        graph, taken = self._shortened()
        observe(graph)  # Scores that are spelt twice must be one value before a chain takes either.
        idioms.restate(graph, idioms.before_chains)
        choose_chains = functools.partial(self._chain_chooser.choose, graph)
        chains, unchained = fuse_chains(
            graph, failures.refusing("planning a chain", options, choose_chains)
        )
        looped, whole = run_in_pieces(graph) if self._is_auto else ([], {})
        taken += join_thin_products(graph) if self._is_auto else []
        idioms.restate(graph, idioms.after_chains)
        taken += shortcuts.take(graph, saving_memory)
        layouts.sink_transpositions(graph)
        layouts.turn_operands(graph)
        choose = functools.partial(self._chooser.choose, graph)
        guarded = failures.refusing("planning a product", options, choose)
        given = [graph.inputs[i] for i in self._donated]
        fused, declined = fuse_products(graph, guarded, decisions, given)
        missed = Missed(unchained, whole)
        fused, declined = list(map(missed.of_kernel, fused)), missed.of_declined(declined)
        taken += shortcuts.take(graph, self._saving_waits)
        if taken and not (fused or chains or looped):  # The idioms only serve kernels.
            graph, taken = self._shortened()
            taken += join_thin_products(graph) + shortcuts.take(graph, saving_memory)
            taken += shortcuts.take(graph, self._saving_waits)
            return Plan(graph, [], declined, shortcuts=taken)
        return Plan(graph, fused, declined, taken + looped, chains, bool(looped))
