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
    check: Callable[[list[ir.OpView]], None] | None = None,
) -> Sequence[ir.Value]:
    """Lowers `ours`, and has `check` look at what that emitted. A failure takes it all back."""
    operations = ir.InsertionPoint.current.block.operations
    count = len(operations)

    def emit() -> Sequence[ir.Value]:
        trial = ctx.replace()  # A context takes its resulting tokens only once.
        results = mlir.lower_fun(ours)(trial, *args)
        if check:
            check(list(operations)[count:])
        ctx.set_tokens_out(trial.tokens_out)
        return results

    def start_again(_: Refusal) -> Sequence[ir.Value]:
        for operation in reversed(list(operations)[count:]):
            operation.erase()
        return mlir.lower_fun(plain)(ctx, *args)

    return failures.attempt(what, options, emit, start_again)


def lower_kernel(
    what: str,
    options: Options,
    ctx: mlir.LoweringRuleContext,
    args: Sequence[ir.Value],
    kernel: Function,
    plain: Function,
) -> Sequence[ir.Value]:
    """`lower`, for a kernel that must also get through ptxas."""
    gpu = targets.compiled_for(ctx.module_context)

    def check(operations: list[ir.OpView]) -> None:
        if gpu and failures.is_forgiving(options):
            assemble(operations, ctx.module_context.symbol_table, gpu)

    return lower(what, options, ctx, args, kernel, plain, check)
