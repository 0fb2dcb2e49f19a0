"""The plan for one jaxpr. `fuse` runs it and `explain` shows it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import gc
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from jax.extend import core

from analysis import idioms
from analysis.chains.driver import Chained, fuse_chains
from analysis.grow.driver import Fused, fuse_products, leave_products
from analysis.grow.observed import observe
from analysis.idioms.shortcuts import driver as shortcuts
from analysis.pieces.driver import run_in_pieces
from analysis.program.graph import REGION, Graph, transparent_body
from analysis.reasons import Reason, Refusal
from fusion import failures
from fusion.options import Options
from fusion.plan import layouts, loop_chains, overall, scans
from fusion.plan.chains import ChainChoice, ChainChooser
from fusion.plan.chooser import Choice, Chooser
from fusion.plan.missed import Missed
from fusion.plan.referee import Referee
from fusion.primitives.grouped import grouped_dot
from fusion.targets import Target

_PROGRAM: contextvars.ContextVar[core.Jaxpr] = contextvars.ContextVar("program")


@contextlib.contextmanager
def within(program: core.Jaxpr) -> Iterator[None]:
    """Says which whole program the jaxprs that are planned in the block are parts of."""
    token = _PROGRAM.set(program)
    try:
        yield
    finally:
        _PROGRAM.reset(token)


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


@contextlib.contextmanager
def collecting_later() -> Iterator[None]:
    """Pauses Python's cycle collector.

    Planning makes so many small objects that it would run several full passes, each over all that
    JAX has loaded, for a seventh of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collecting_later()
def make_plan(
    jaxpr: core.Jaxpr,
    options: Options,
    target: Target,
    decisions: dict[Hashable, Any] | None = None,
    donated: Collection[int] = (),
) -> Plan:
    """Plans a jaxpr, timing its choices if `options` and the GPU allow.

    Args:
        decisions: remembers the choices from one jaxpr of a program to the next.
        donated: the positions of the arguments whose buffers the results may take.
    """
    known = {} if decisions is None else decisions

    def inline(eqn: core.JaxprEqn) -> core.Jaxpr | None:
        if eqn.primitive.name == REGION:  # One with other options keeps them.
            return eqn.params["call_jaxpr"] if eqn.params["options"] == options else None
        return transparent_body(eqn)

    def left_to_xla(refusal: Refusal) -> Plan:
        graph = Graph(jaxpr, inline)
        return Plan(graph, [], leave_products(graph, refusal))

    # A back end that is asked for by name runs each product as it is written.
    is_auto = options.backend == "auto"
    saving_work = shortcuts.saving_work(grouped_dot) if is_auto else ()
    saving_memory = shortcuts.SAVING_MEMORY if is_auto else ()

    def shortened() -> tuple[Graph, list[Reason]]:
        graph = Graph(jaxpr, inline)
        loop_chains.keep_scores_inside(graph, inline)
        scans.read_in_place(graph, inline)
        return graph, shortcuts.take(graph, saving_work)

    def draft(chain_chooser: ChainChooser, chooser: Chooser, decided: dict[Hashable, Any]) -> Plan:
        graph, taken = shortened()
        observe(graph)  # Scores that are spelt twice must be one value before a chain takes either.
        idioms.restate(graph, idioms.BEFORE_CHAINS)
        choose_chains = functools.partial(chain_chooser.choose, graph)
        chains, unchained = fuse_chains(
            graph, failures.refusing("planning a chain", options, choose_chains)
        )
        looped, whole = run_in_pieces(graph) if is_auto else ([], {})
        idioms.restate(graph, idioms.AFTER_CHAINS)
        taken += shortcuts.take(graph, saving_memory)
        layouts.sink_transpositions(graph)
        choose = functools.partial(chooser.choose, graph)
        guarded = failures.refusing("planning a product", options, choose)
        given = [graph.inputs[i] for i in donated]
        fused, declined = fuse_products(graph, guarded, decided, given)
        missed = Missed(unchained, whole)
        fused, declined = list(map(missed.of_kernel, fused)), missed.of_declined(declined)
        plan = Plan(graph, fused, declined, taken + looped, chains, bool(looped))
        if taken and not (fused or chains or looped):  # The idioms only serve kernels.
            graph, taken = shortened()
            taken += shortcuts.take(graph, saving_memory)
            return Plan(graph, [], plan.declined, shortcuts=taken)
        return plan

    def planned() -> Plan:
        with contextlib.closing(Referee(options, target.device, donated)) as referee:
            return refereed(referee)

    def refereed(referee: Referee) -> Plan:
        chooser = Chooser(options, target.device, referee)
        chain_chooser = ChainChooser(options, target.device, referee)
        # A draft guesses where it has no times yet. What a trial then changes can leave a later
        # product with other work to absorb, and so with a new question.
        while True:
            decided = dict(known)
            plan = draft(chain_chooser, chooser, decided)
            objection = None
            is_settled = (
                options.strict or plan.has_pieces or referee.is_idle or referee.has_questions
            )
            if (plan.fused or plan.chains) and not is_settled:
                brief = overall.is_brief(_PROGRAM.get(jaxpr), target.device)
                plain = Graph(jaxpr, inline)
                objection = overall.objection(
                    referee, plain, plan.graph, plan.fused, plan.chains, brief
                )
            if not referee.has_questions:
                known.update(decided)
                return left_to_xla(objection) if objection else plan
            referee.measure()

    if refusal := failures.unsupported_jax(options) or target.refusal:
        return left_to_xla(refusal)
    return failures.attempt("planning a function", options, planned, left_to_xla)
