"""What happens to each whole program, just before JAX lowers it."""

from __future__ import annotations

import contextvars
import functools
import warnings
from collections.abc import Callable, Collection, Sequence

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from analysis.program.graph import Graph, Op
from analysis.program.walk import walk
from analysis.reasons import Refusal
from fusion import failures, targets
from fusion.hook import compat
from fusion.hook.compat import Lowered, Request
from fusion.hook.survey import Survey
from fusion.meshes import regions, runs
from fusion.options import ENABLED, KernelBuildWarning, Options, plain_jit
from fusion.plan import record
from fusion.plan.drafts import Plan
from fusion.plan.planner import collecting_later, make_plan, within
from fusion.region import primitive
from pallas_kernels import assembly
from pallas_kernels.device import H100

_TOO_SMALL = Refusal(
    "no product of this function is large enough to time", "wrap the function in fusion.fuse"
)


_INTERCEPTING = contextvars.ContextVar("intercepting", default=False)

LISTENERS: list[Callable[[str, Sequence[Plan]], None]] = []
"""Each is told the name and the plans of every function with a product, under `enable`."""


def _has_no_kernels(request: Request, options: Options) -> Refusal | None:
    """Why there can be no kernel in a module, whatever is in it."""
    if options.backend == "auto" and request.is_export:
        return targets.EXPORTED
    if options.interpret or "cuda" in request.platforms:
        return None
    # A named back end is an error if there is no GPU at all, but not for a program beside it.
    if options.backend == "auto" or targets.present():
        return Refusal(f"there are no kernels for {request.platforms[0]}", "pass interpret=True")
    return None


def _reason_to_skip(request: Request, survey: Survey, options: Options) -> Refusal | None:
    if refusal := _has_no_kernels(request, options):
        return refusal
    return _TOO_SMALL if options.backend == "auto" and not survey.has_large_product else None


def _declined(jaxpr: core.Jaxpr, options: Options, refusal: Refusal) -> list[Plan]:
    plans = []

    def visit(body: core.Jaxpr, around: tuple[Op, ...]) -> Graph:
        plans.append(make_plan(body, options, targets.Target(H100, refusal)))
        return plans[-1].graph

    walk(jaxpr, visit)
    return plans


def _lower_recorded(request: Request, jaxpr: core.Jaxpr) -> tuple[Lowered, list[Plan]]:
    def lower() -> tuple[Lowered, list[Plan]]:
        with record.recording() as plans, within(jaxpr):
            return request.lower(jaxpr), plans

    return assembly.in_parallel(lower)


def without_kernels(request: Request) -> Request:
    """The same request, under which a region is a plain call."""

    def rule(
        ctx: mlir.LoweringRuleContext, *args: ir.Value, call_jaxpr: core.Jaxpr, **_: object
    ) -> Sequence[ir.Value]:
        return mlir.lower_fun(runs.as_function(call_jaxpr))(ctx, *args)

    return request.overriding(primitive.region_p, rule)


@collecting_later()
def _lower_on_shards(request: Request, jaxpr: core.Jaxpr) -> tuple[Lowered, list[Plan]]:
    """Lowers a program for several devices. With no kernel in it, it is that of plain `jit`."""

    def as_written(_: Refusal | None = None) -> tuple[Lowered, list[Plan]]:
        return _lower_recorded(request, jaxpr)

    def on_shards() -> tuple[Lowered, list[Plan]]:
        with record.recording():
            program = regions.on_shards(jaxpr, without_kernels(request))
        if program is None:
            return as_written()
        lowered, plans = _lower_recorded(request, program.jaxpr)
        if not any(plan.changes_program for plan in plans):
            lowered = without_kernels(request).lower(request.jaxpr)
        return lowered, plans

    return failures.attempt("fusing a sharded function", Options(), on_shards, as_written)


def _lower_regions(
    request: Request, jaxpr: core.Jaxpr, asked: Collection[Options]
) -> tuple[Lowered, list[Plan]]:
    if not asked:
        return request.lower(jaxpr), []
    is_propagated = request.devices > 1 and jax.config.jax_use_shardy_partitioner
    if is_propagated and not all(_has_no_kernels(request, options) for options in asked):
        lowered, plans = _lower_on_shards(request, jaxpr)
    else:
        lowered, plans = _lower_recorded(request, jaxpr)
    for plan in plans:  # For a caller who records, and only those of the module that stands.
        record.note(plan)
    return lowered, plans


class _Intercepted(Exception):
    def __init__(self, request: Request) -> None:
        self.request = request


def request_of(lower: Callable[[], object]) -> Request | None:
    """What `lower` asks JAX to lower, without lowering it. It is None if JAX has no hook."""
    install()
    token = _INTERCEPTING.set(True)
    try:
        lower()
    except _Intercepted as intercepted:
        return intercepted.request
    finally:
        _INTERCEPTING.reset(token)
    return None


def _lower(request: Request) -> Lowered:
    jaxpr, options = request.jaxpr, ENABLED.value
    if _INTERCEPTING.get():
        raise _Intercepted(request)
    survey = Survey.of(jaxpr)
    if options is None or not survey.products:
        return _lower_regions(request, jaxpr, survey.asked)[0]
    if refusal := _reason_to_skip(request, survey, options):
        lowered, plans = _lower_regions(request, jaxpr, survey.asked)
        plans = plans or (_declined(jaxpr, options, refusal) if LISTENERS else [])
    else:
        # What the planner compiles on the way, to time XLA for example, is plain.
        with plain_jit():
            region = primitive.around(jaxpr, options)
            lowered, plans = _lower_regions(request, region, [options, *survey.asked])
    if any(plan.changes_program or plan.declined for plan in plans):
        for listener in LISTENERS:
            listener(request.name, plans)
    return lowered


@functools.cache
def install() -> None:
    """Starts to look at whole programs."""
    if not compat.wrap_lowering(_lower):
        message = (
            f"JAX {jax.__version__} has no {compat.HOOK}, so fusion.enable does nothing, and XLA "
            "runs the products on automatic meshes. Upgrade jax-gemm-fusion."
        )
        warnings.warn(message, KernelBuildWarning, stacklevel=3)
