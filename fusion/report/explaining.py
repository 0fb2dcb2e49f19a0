"""`explain`, and the report that it returns."""

from __future__ import annotations

import collections
import dataclasses
import os
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend import core

from analysis import api
from analysis.api import Access, Fusion
from analysis.grow.driver import Fused
from analysis.ir.gemm import Array
from analysis.program import tracing
from analysis.program.graph import PARTITIONED, REGION, Graph, Op
from analysis.program.walk import walk
from analysis.reasons import Reason
from fusion import targets
from fusion.options import Options
from fusion.plan import baseline
from fusion.plan.chooser import Choice
from fusion.plan.planner import Plan, make_plan
from fusion.region.lowering import kernel_name
from fusion.report import markup, sharded
from pallas_kernels import backends
from pallas_kernels.config import Config
from pallas_kernels.device import H100, Device


@dataclasses.dataclass(frozen=True)
class PlannedFusion(Fusion):
    """A fusion, and the kernel that runs it.

    Attributes:
        name: the kernel's name in profiles.
        seconds, xla_seconds: what the cost model expects of the kernel, and of XLA alone.
        note: why the back end is not the one that was asked for.
        measured: the times of its trial, with its neighbours: its own, and XLA's if that was timed.
        unmeasured: without them, why the cost model decided.
    """

    name: str
    config: Config
    device: Device
    bytes_saved: int
    seconds: float
    xla_seconds: float
    note: str
    measured: tuple[float, float | None] | None = None
    unmeasured: str = ""

    @property
    def backend(self) -> str:
        return self.config.backend

    def emit(self) -> str:
        """The kernel as text."""
        return backends.build(self.gemm, self.config, self.device, self.name).source

    def advance(self, access: Access) -> str | None:
        return str(access.advance(self.config.block_k)) if "k" in access.extents else None

    def to_dict(self) -> dict[str, Any]:
        gemm = self.gemm
        return {
            **{
                name: getattr(self, name)
                for name in ("name", "product", "source", "scope", "backend", "note")
            },
            "extents": {"b": gemm.b, "m": gemm.m, "n": gemm.n, "k": gemm.k},
            "config": dataclasses.asdict(self.config),
            "absorbed": list(self.absorbed),
            "bytes_saved": self.bytes_saved,
            "expected_seconds": {"kernel": self.seconds, "xla": self.xla_seconds},
            "measured_seconds": self.measured
            and dict(zip(("kernel", "xla"), self.measured, strict=True)),
            "unmeasured": self.unmeasured,
            "accesses": [
                {
                    "role": access.role,
                    "array": str(access.array),
                    "argument": access.argument,
                    "address": str(access.address),
                    "strides": {
                        axis: parts and [dataclasses.asdict(part) for part in parts]
                        for axis, parts in access.strides.items()
                    },
                    "advance": self.advance(access),
                }
                for access in self.accesses
            ],
            "stops": [dataclasses.asdict(stop) for stop in self.stops],
        }

    def _times(self) -> str:
        kernel, xla = self.measured or (self.seconds, self.xla_seconds)
        against = f" against XLA's {spell_seconds(xla)}" if xla else ""
        why = f"; not measured, as {self.unmeasured}" if self.unmeasured else ""
        basis = "measured with its neighbours" if self.measured else f"estimated{why}"
        return f"{spell_seconds(kernel)}{against}, {basis}"

    def __str__(self) -> str:
        counts = collections.Counter(self.absorbed)
        absorbed = (name + f" ({count})" * (count > 1) for name, count in counts.items())
        lines = [
            f"{self.product} at {self.source}",
            f"  back end  {self.backend} ({self.config})"
            + (f", as {self.note}" if self.note else ""),
            f"  absorbed  {', '.join(absorbed)}",
            f"  saves     {spell_bytes(self.bytes_saved)}",
            f"  time      {self._times()}",
        ]
        for access in self.accesses:
            advance = self.advance(access)
            moves = f"; advance: {advance}" if advance else ""
            name = _name(access.array, access.argument)
            lines.append(f"  {access.role:<9} {name}: {spell_strides(access)}{moves}")
        return "\n".join(lines + [f"  outside   {stop}" for stop in self.stops])


def _name(array: Array, argument: int | None) -> str:
    return str(array) if argument is None else f"argument {argument} {array}"


def spell_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def spell_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def spell_strides(access: Access) -> str:
    """Such as `strides k (128x0, 4x96), n 1`: each factor's count and stride, minor first."""
    if None in access.strides.values():
        return f"address {access.address}"

    def spell(parts: Any) -> str:
        return (
            str(parts[0].stride)
            if len(parts) == 1
            else f"({', '.join(f'{p.count}x{p.stride}' for p in parts)})"
        )

    return "strides " + (
        ", ".join(f"{axis} {spell(parts)}" for axis, parts in access.strides.items()) or "none"
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` does with each matrix product. `assumed` says there was no GPU to plan for."""

    fusions: tuple[PlannedFusion, ...]
    declined: tuple[Reason, ...]
    device: Device
    assumed: bool

    @property
    def bytes_saved(self) -> int:
        return sum(fusion.bytes_saved for fusion in self.fusions)

    @property
    def gpu(self) -> str:
        return f"{self.device.name}{' (assumed: no GPU is present)' if self.assumed else ''}"

    @property
    def headline(self) -> str:
        if not self.fusions and not self.declined:
            return f"No matrix product to fuse. Planned for {self.gpu}."
        return (
            f"{len(self.fusions)} fused, {len(self.declined)} left to XLA. Planned for {self.gpu}."
        )

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        return {
            "device": self.device.name,
            "assumed_device": self.assumed,
            "fusions": [fusion.to_dict() for fusion in self.fusions],
            "declined": [dataclasses.asdict(reason) for reason in self.declined],
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the notebook view as one file that needs no other."""
        page = markup.page(self.headline, self._repr_html_())
        pathlib.Path(path).write_text(page, encoding="utf-8", errors="replace")

    def _repr_html_(self) -> markup.Html:
        from fusion.report.diagram import view  # It imports this module.

        return view(self)

    def __repr__(self) -> str:
        """Equal layers appear once, with their number."""
        layers: dict[Hashable, list[PlannedFusion]] = {}
        for f in self.fusions:
            layers.setdefault((f.source, f.gemm, f.config, f.absorbed, f.stops), []).append(f)
        blocks = [(str(same[0]), len(same)) for same in layers.values()]
        blocks += collections.Counter(f"Left to XLA: {reason}" for reason in self.declined).items()
        return "\n\n".join(
            [self.headline, *(text + f"\n  repeats   {n} times" * (n > 1) for text, n in blocks)]
        )


def _planned(fused: Fused[Choice], arguments: Any) -> PlannedFusion:
    decision, choice = fused.decision, fused.decision.choice
    return PlannedFusion(
        **api.describe(fused, arguments),
        name=kernel_name(decision),
        config=choice.config,
        device=choice.device,
        bytes_saved=baseline.bytes_saved(decision.growth),
        seconds=choice.seconds,
        xla_seconds=choice.xla_seconds,
        note=choice.note,
        measured=choice.measured,
        unmeasured=choice.unmeasured,
    )


def report_of(plans: Sequence[Plan]) -> Report:
    """The report on plans that were lowered."""
    fusions = tuple(_planned(fused, ()) for plan in plans for fused in plan.fused)
    declined = tuple(reason for plan in plans for reason in plan.declined)
    gpu = targets.present()
    return Report(fusions, declined, fusions[0].device if fusions else gpu or H100, gpu is None)


def _donated_types(top: core.Jaxpr) -> set[str]:
    """What a jitted function donates. Lowering too knows these arguments only by their types."""
    return {
        str(var.aval)
        for eqn in top.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if is_donated
    }


def explain(
    fn: Callable[..., Any],
    *args: Any,
    backend: str = "auto",
    device: Any = None,
    measure: bool | None = None,
    **kwargs: Any,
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
    top, spread = sharded.program_to_plan(*tracing.trace_with_arrays(fn, args, kwargs), asked)
    given_up = _donated_types(top)
    fusions: list[PlannedFusion] = []
    declined: list[Reason] = []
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
        donated = [i for i, aval in enumerate(jaxpr.in_avals) if str(aval) in given_up]
        plan = make_plan(jaxpr, options, target, decisions.setdefault(options, {}), donated)
        fusions.extend(_planned(fused, () if around else plan.graph.inputs) for fused in plan.fused)
        declined.extend(plan.declined)
        return plan.graph

    walk(top, visit)
    return Report(tuple(fusions), tuple(declined), gpu or H100, gpu is None)


def _is_partitioned(shard_map: Any, body: core.Jaxpr) -> bool:
    """Whether a `shard_map` leaves some mesh axis to XLA."""
    sizes = shard_map.params["mesh"].shape
    automatic = {axis for aval in body.in_avals for axis in aval.sharding.mesh.auto_axes}
    return any(sizes[axis] > 1 for axis in automatic)
