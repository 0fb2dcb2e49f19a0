"""Lowers a region: plans it for the platform, and puts kernels in place of the fusions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from analysis import compat
from analysis.chains.driver import Chained, chain_p
from analysis.grow import reuse
from analysis.grow.driver import Decision, gemm_fusion_p
from analysis.program.graph import Op, Value, evaluate
from analysis.reasons import Refusal
from fusion import compat as fusion_compat
from fusion import fallback, targets
from fusion.meshes import lone, runs
from fusion.options import NotFusedError, Options
from fusion.plan import candidates, chains, record
from fusion.plan.chains import ChainChoice
from fusion.plan.chooser import Choice
from fusion.plan.overwriting import overwriting_last
from fusion.plan.planner import collecting_later, make_plan, whole_program
from fusion.plan.views import on_whole_buffers, with_shared_results
from fusion.primitives.grouped import grouped_dot_p, grouped_dot_reference
from fusion.region import primitive
from pallas_kernels import backends
from pallas_kernels.triton import launch


def kernel_name(decision: Decision[Choice]) -> str:
    return candidates.kernel_name(decision.growth.fusion, decision.ops)


def _reference(decision: Decision[Choice], *inputs: jax.Array) -> list[jax.Array]:
    """The operations that a kernel replaced. Arrays that it never reads cannot matter."""
    known = dict(zip(decision.inputs, inputs, strict=True))
    made = {value for op in decision.ops for value in op.outputs}
    for value in (v for op in decision.ops for v in op.inputs):
        if value not in known and value not in made and value.scalar is None:
            known[value] = ad.zeros_like_aval(value.aval)
    return evaluate(decision.ops, known, decision.outputs)


def _on_each_shard(
    kernel: fallback.Function,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    summed_axes: tuple[str, ...] = (),
) -> fallback.Function:
    """`kernel` for arrays on an explicit mesh."""
    avals = [value.aval for value in (*inputs, *outputs)]
    if (mesh := targets.explicit_mesh(avals)) is None:
        return kernel

    def local(*shards: jax.Array) -> list[jax.Array]:
        results = list(kernel(*shards))
        return jax.lax.psum(results, summed_axes) if summed_axes else results

    specs, count = [aval.sharding.spec for aval in avals], len(inputs)
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(specs[:count]),
        out_specs=specs[count:],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )


def _lower_kernel(
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    decision: Decision[Choice],
    reuses: reuse.Reuses,
    shared: tuple[int, ...] = (),
) -> Sequence[mlir.ir.Value]:
    choice, name = decision.choice, kernel_name(decision)

    def launch_kernel(*inputs: jax.Array) -> Sequence[jax.Array]:
        gemm = reuse.in_place(decision.growth.fusion, reuses)
        kernel = backends.build(gemm, choice.config, choice.device, name, choice.options.interpret)
        named = jax.named_call(on_whole_buffers(kernel, decision.inputs, shared), name=name)
        return _on_each_shard(named, decision.inputs, decision.outputs, decision.summed_axes)(
            *inputs
        )

    what, plain = f"building {name} ({choice.config})", functools.partial(_reference, decision)
    return fallback.lower(what, choice.options, ctx, args, launch_kernel, plain, is_kernel=True)


def _lower_chain(
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    chained: Chained[ChainChoice],
    shared: tuple[int, ...] = (),
) -> Sequence[mlir.ir.Value]:
    """Chains pass unrounded statistics to each other, so none can fall back to XLA by itself.

    A failure here makes the whole region fall back.
    """
    link, choice = chained.link, chained.choice
    run = chains.runner(link.chain, choice.config, choice.device, choice.options.interpret)
    if choice.config:
        name = chains.kernel_name(link.chain)
        run = jax.named_call(on_whole_buffers(run, link.inputs, shared), name=name)
    return fallback.lower_assembled(
        choice.options, ctx, args, _on_each_shard(run, link.inputs, link.outputs)
    )


chain_p.def_abstract_eval(lambda *_, chained, **__: [v.aval for v in chained.link.outputs])
mlir.register_lowering(chain_p, _lower_chain)
gemm_fusion_p.def_abstract_eval(lambda *_, decision, **__: [v.aval for v in decision.outputs])
mlir.register_lowering(gemm_fusion_p, _lower_kernel)


def _entered(op: Op, options: Options) -> Op:
    """A loop, a branch or the like, with each body in a region, lowered in its own context."""
    params = primitive.enter(op.primitive, op.params, options, is_final=True)
    return op if params is op.params else dataclasses.replace(op, params=params)


def _target(
    ctx: mlir.LoweringRuleContext, jaxpr: core.Jaxpr, options: Options, is_cuda: bool
) -> targets.Target:
    device = targets.of_module(ctx.module_context)
    if not is_cuda and not options.interpret:
        platform = (ctx.platforms or ctx.module_context.platforms)[0]
        if options.backend != "auto":
            raise RuntimeError(
                f"backend={options.backend!r} needs an NVIDIA GPU, but this program is compiled "
                f"for {platform}. Pass interpret=True to run the kernels on a CPU, or use "
                'backend="auto".'
            )
        return targets.Target(
            device, Refusal(f"there are no kernels for {platform}", "pass interpret=True")
        )
    if options.backend == "triton" and not options.interpret and not launch.available():
        raise ImportError(
            'backend="triton" needs Triton. Run `pip install jax-triton`, or use backend="auto".'
        )
    if options.backend == "auto" and ctx.module_context.lowering_parameters.for_export:
        return targets.Target(device, targets.EXPORTED)
    avals = [var.aval for var in (*jaxpr.invars, *jaxpr.outvars)]
    if targets.is_per_device(ctx.module_context.axis_context) or targets.is_explicit(avals):
        return targets.Target(device)
    return targets.Target(device, None if runs.grid_of(jaxpr) else targets.AUTOMATIC_MESH)


@collecting_later()
def _lower_region(
    is_cuda: bool,
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    call_jaxpr: core.Jaxpr,
    options: Options,
    carried: tuple[int, ...] = (),
) -> Sequence[mlir.ir.Value]:
    jaxpr = lone.off_mesh(call_jaxpr, options)
    if jaxpr is call_jaxpr:
        return _lower_planned(is_cuda, ctx, args, jaxpr, options, carried)
    retyped = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    results = _lower_planned(is_cuda, retyped, args, jaxpr, options, carried)
    ctx.set_tokens_out(retyped.tokens_out)
    return results


def _lower_planned(
    is_cuda: bool,
    ctx: mlir.LoweringRuleContext,
    args: Sequence[mlir.ir.Value],
    call_jaxpr: core.Jaxpr,
    options: Options,
    carried: tuple[int, ...],
) -> Sequence[mlir.ir.Value]:
    target = _target(ctx, call_jaxpr, options, is_cuda)
    # JAX lowers a primitive once for equal parameters. So with one table of decisions for a whole
    # module, equal layers share a kernel even if each is in a loop or a checkpoint of its own.
    decisions = ctx.module_context.cached_primitive_lowerings.setdefault((options, target), {})
    types = [str(getattr(arg, "type", None)) for arg in args]
    donated = carried or reuse.donated_positions(types, fusion_compat.donations(ctx))
    plan = make_plan(call_jaxpr, options, target, decisions, donated)
    record.note(plan)
    if options.strict and plan.declined:
        raise NotFusedError(
            "\n  ".join(
                ["With strict=True, these products were left to XLA:", *map(str, plan.declined)]
            )
        )
    graph, plain = plan.graph, runs.as_function(call_jaxpr)
    ops = with_shared_results(graph, whole_program(call_jaxpr))
    ops = [_entered(op, options) for op in ops]
    if not plan.changes_program and all(
        new is old for new, old in zip(ops, graph.ops, strict=True)
    ):
        return mlir.lower_fun(plain)(ctx, *args)

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        known = dict(zip(graph.inputs, arrays, strict=True))
        ordered, grid = overwriting_last(ops), runs.grid_of(call_jaxpr)
        return runs.evaluate_in_runs(ordered, known, graph.outputs, grid)

    return fallback.lower("lowering a function", options, ctx, args, run, plain)


def _lower_grouped(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, **params: object
) -> Sequence[mlir.ir.Value]:
    """A grouped product gets a kernel outside `fuse` too."""
    jaxpr = compat.trace(functools.partial(grouped_dot_p.bind, **params), ctx.avals_in)
    if make_plan(jaxpr, Options(), _target(ctx, jaxpr, Options(), is_cuda=True)).fused:
        return _lower_region(True, ctx, *args, call_jaxpr=jaxpr, options=Options())
    return mlir.lower_fun(grouped_dot_reference, multiple_results=False)(ctx, *args, **params)


mlir.register_lowering(primitive.region_p, functools.partial(_lower_region, False))
mlir.register_lowering(primitive.region_p, functools.partial(_lower_region, True), platform="cuda")
mlir.register_lowering(grouped_dot_p, _lower_grouped, platform="cuda")
