"""Lowers our form of a computation, and under "auto" the plain one if that fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from analysis.reasons import Refusal
from fusion import failures, targets
from fusion.options import Options
from pallas_kernels.assembly import assemble

type Function = Callable[..., Sequence[jax.Array]]


def lower(
    what: str,
    options: Options,
    ctx: mlir.LoweringRuleContext,
    args: Sequence[ir.Value],
    ours: Function,
    plain: Function,
    is_kernel: bool = False,
) -> Sequence[ir.Value]:
    """Lowers `ours`. A failure takes back all that it emitted."""
    operations = ir.InsertionPoint.current.block.operations
    count = len(operations)

    def emit() -> Sequence[ir.Value]:
        trial = ctx.replace()  # A context takes its resulting tokens only once.
        if is_kernel:
            results = lower_assembled(options, trial, args, ours)
        else:
            results = mlir.lower_fun(ours)(trial, *args)
        ctx.set_tokens_out(trial.tokens_out)
        return results

    def start_again(_: Refusal) -> Sequence[ir.Value]:
        for operation in reversed(list(operations)[count:]):
            operation.erase()
        return mlir.lower_fun(plain)(ctx, *args)

    return failures.attempt(what, options, emit, start_again)


def lower_assembled(
    options: Options, ctx: mlir.LoweringRuleContext, args: Sequence[ir.Value], kernel: Function
) -> Sequence[ir.Value]:
    """Lowers a kernel. Under "auto" it must get through ptxas now, while XLA can take its place."""
    operations = ir.InsertionPoint.current.block.operations
    count, gpu = len(operations), targets.compiled_for(ctx.module_context)
    results = mlir.lower_fun(kernel)(ctx, *args)
    if gpu and failures.is_forgiving(options):
        assemble(list(operations)[count:], ctx.module_context.symbol_table, gpu)
    return results
