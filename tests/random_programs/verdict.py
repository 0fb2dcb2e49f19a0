"""Holds a program's result to the contract."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fusion import oracle
from tests.random_programs.builder import Program


def compile_strictly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, but XLA keeps every narrowing cast, so that a dropped one is a kernel's fault."""
    options: dict[str, Any] = {
        "xla_allow_excess_precision": False,
        # With these fusions, the CPU back end of JAX 0.11.2 cannot run some bf16 products.
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    return jax.jit(fn, compiler_options=options)


def verify(program: Program, result: Any, *, tf32: bool = False, expected: Any = None) -> None:
    """Raises `ContractError` unless `result` is right. Nothing here runs on a GPU.

    An exact program must give the oracle's very value wherever its types can hold it.
    """
    if expected is None:
        expected = oracle.evaluate(program.fn, *program.args, tf32=tf32)
    try:
        oracle.compare(expected, result)
    except oracle.ContractError:
        # The baseline only widens the bound, so it is compiled only when that could matter.
        on_cpu = jax.device_put(program.args, jax.devices("cpu")[0])
        oracle.compare(expected, result, compile_strictly(program.fn)(*on_cpu))
    if not program.exact:
        return
    for i, (want, got) in enumerate(zip(*map(jax.tree.leaves, (expected, result)), strict=True)):
        want = want.nearest(got)
        value, got = want.value.astype(np.float64), np.asarray(got).astype(np.float64)
        wrong = (want.allowance == 0) & (got != value) & np.isfinite(value) & np.isfinite(got)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise oracle.ContractError(
                f"output {i} is not exact in {wrong.sum()} of {wrong.size}; "
                f"element {list(at)} is {got[at]}, not {value[at]}"
            )
