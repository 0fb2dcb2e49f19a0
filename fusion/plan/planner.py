"""The plan for one jaxpr. `fuse` runs it and `explain` shows it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend import core

from analysis import idioms
from analysis.grow.driver import Fused, fuse_products, leave_products
from analysis.program.graph import REGION, Graph, transparent_body
from analysis.reasons import Reason, Refusal
from fusion import failures
from fusion.options import Options
from fusion.plan import chooser, scans
from fusion.plan.chooser import Choice
from fusion.targets import Target


@dataclasses.dataclass(frozen=True)
class Plan:
    """A graph with its fusions in place. Bodies of loops and branches have plans of their own."""

    graph: Graph
    fused: list[Fused[Choice]]
    declined: list[Reason]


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
) -> Plan:
    def inline(eqn: core.JaxprEqn) -> core.Jaxpr | None:
        if eqn.primitive.name == REGION:  # One with other options keeps them.
            return eqn.params["call_jaxpr"] if eqn.params["options"] == options else None
        return transparent_body(eqn)

    def left_to_xla(refusal: Refusal) -> Plan:
        graph = Graph(jaxpr, inline)
        return Plan(graph, [], leave_products(graph, refusal))

    def planned() -> Plan:
        graph = Graph(jaxpr, inline)
        scans.read_in_place(graph, inline)
        idioms.restate(graph)
        choose = functools.partial(chooser.choose, options=options, device=target.device)
        guarded = failures.refusing("planning a product", options, choose)
        return Plan(graph, *fuse_products(graph, guarded, {} if decisions is None else decisions))

    if refusal := failures.unsupported_jax(options) or target.refusal:
        return left_to_xla(refusal)
    return failures.attempt("planning a function", options, planned, left_to_xla)
