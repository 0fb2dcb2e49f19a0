"""`explain`, and the report that it returns."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from analysis.grow import reuse
from analysis.program import tracing
from analysis.program.graph import PARTITIONED, REGION, Graph, Op
from analysis.program.tracing import Function, PyTree
from analysis.program.walk import walk
from fusion import targets
from fusion.meshes import lone
from fusion.options import Options
from fusion.plan.drafts import Plan
from fusion.plan.planner import make_plan, within
from fusion.plan.scans import carried_positions
from fusion.report import diagram, markup, sharded, text
from fusion.report.entries import Findings, Totals
from fusion.report.ledger import Ledger
from pallas_kernels.device import H100, Device


class Report(Findings):
    """What `fuse` does with each matrix product, as text, JSON and HTML."""

    @property
    def summary(self) -> str:
        """The few lines that head the report: its totals, and what to look at first."""
        return text.summary(self)

    def details(self) -> str:
        """The whole report, however long. `str` gives this only if it fits in 80 lines."""
        return text.details(self)

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        return {
            "device": self.device.name,
            "assumed_device": self.assumed,
            "summary": self.summary,
            "fused_share": self.fused_share,
            "estimated_totals": self.totals and dataclasses.asdict(self.totals),
            "fusions": [fusion.to_dict() for fusion in self.fusions],
            "declined": [dataclasses.asdict(reason) for reason in self.declined],
            "outside": [dataclasses.asdict(reason) for reason in self.outside],
            "shortcuts": [dataclasses.asdict(reason) for reason in self.shortcuts],
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the notebook view as one file that needs no other."""
        page = markup.page(self.headline, self._repr_html_())
        pathlib.Path(path).write_text(page, encoding="utf-8", errors="replace")

    def _repr_html_(self) -> markup.Html:
        return diagram.view(self)

    def __repr__(self) -> str:
        return text.brief(self)


def _report(ledger: Ledger, assumed: bool, totals: Totals | None) -> Report:
    fusions, declined, outside = (
        tuple(ledger.fusions),
        tuple(ledger.declined),
        tuple(ledger.outside),
    )
    share, shortcuts = ledger.fused_share, tuple(ledger.shortcuts)
    return Report(fusions, declined, ledger.device, assumed, outside, share, totals, shortcuts)


def report_of(plans: Sequence[Plan]) -> Report:
    """The report on plans that were lowered."""
    gpu = targets.present()
    chosen = (fused.decision.choice.device for plan in plans for fused in plan.fused)
    ledger = Ledger(next(chosen, gpu or H100))
    for plan in plans:
        ledger.add(plan, ())
    return _report(ledger, gpu is None, None)


def _donated(top: core.Jaxpr, jaxpr: core.Jaxpr, around: Sequence[Op]) -> Sequence[int]:
    """A loop's carry, or what a jitted function donates. Lowering too knows that only by types."""
    if around and (carried := carried_positions(around[-1].name, around[-1].params, jaxpr)):
        return carried
    donations = [
        (str(var.aval), is_donated)
        for eqn in top.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
    ]
    return reuse.donated_positions(list(map(str, jaxpr.in_avals)), donations)


def explain(
    fn: Function,
    *args: PyTree,
    backend: str = "auto",
    device: jax.Device | Device | str | None = None,
    measure: bool | None = None,
    **kwargs: PyTree,
) -> Report:
    """The plan that `fuse(fn, backend=backend)` runs on `args` and `kwargs`. It needs no GPU.

    Args:
        args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees. An HLO program needs none.
        device: a GPU from `jax.devices()`, "h100" or "a100". By default this process's, or an H100.
        measure: as for `fuse`. The times are kept, so a later `fuse` need not take them again.
        kwargs: any other keywords, which go to `fn`.
    """
    gpu = targets.present() if device is None else targets.named(device)
    asked = Options(backend, measure=measure)
    whole, arrays = tracing.trace_with_arrays(fn, args, kwargs)
    top, spread = sharded.program_to_plan(whole, arrays, asked)
    ledger = Ledger(gpu or H100)
    decisions: dict[Options, dict[Hashable, Any]] = {}

    def visit(jaxpr: core.Jaxpr, around: tuple[Op, ...]) -> Graph:
        options, partitioned = asked, spread
        for op in around:
            if op.name == REGION:
                options = op.params["options"]
            elif op.name == PARTITIONED:
                partitioned = True
            elif op.name == "shard_map":
                partitioned = _is_partitioned(op, op.params["jaxpr"])
        target = targets.Target(gpu or H100, targets.AUTOMATIC_MESH if partitioned else None)
        # One device's program has the arguments of the whole, whose types its shards do not have.
        donated = _donated(whole, whole if jaxpr is top else jaxpr, around)
        jaxpr = lone.off_mesh(jaxpr, options)
        plan = make_plan(jaxpr, options, target, decisions.setdefault(options, {}), donated)
        ledger.add(plan, around, () if around else plan.graph.inputs)
        return plan.graph

    with within(top):
        walk(top, visit)
    return _report(ledger, gpu is None, ledger.totals(top, _donated(whole, whole, ())))


def _is_partitioned(shard_map: Op, body: core.Jaxpr) -> bool:
    """Whether a `shard_map` leaves some mesh axis to XLA."""
    sizes = shard_map.params["mesh"].shape
    automatic = {axis for aval in body.in_avals for axis in aval.sharding.mesh.auto_axes}
    return any(sizes[axis] > 1 for axis in automatic)
