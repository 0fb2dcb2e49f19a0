"""What the rules ask about the operations that made a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from analysis.program.graph import Op, Value, evaluate
from analysis.rules import products, support

type Replacement = tuple[Callable[..., Any], Sequence[Value]] | None

DEPTH = 24


def made_by(value: Value, *names: str) -> Op | None:
    return value.op if value.op is not None and value.op.name in names else None


def cone(value: Value) -> tuple[list[Op], list[Value]]:
    """The cheap operations that make `value`, in order, and the arrays that they start from."""
    ops: dict[Op, None] = {}
    leaves: dict[Value, None] = {}

    def visit(v: Value, depth: int) -> None:
        if v.op is None or v.op.name not in support.RECOMPUTABLE or depth > DEPTH:
            if v.scalar is None:
                leaves[v] = None
        elif v.op not in ops:
            for operand in v.op.inputs:
                visit(operand, depth + 1)
            ops[v.op] = None

    visit(value, 0)
    return list(ops), list(leaves)


def tabulate(ops: Sequence[Op], given: dict[Value, Any], value: Value) -> np.ndarray:
    """Evaluates a small integer computation now."""
    with jax.ensure_compile_time_eval():
        run = jax.jit(lambda *xs: evaluate(ops, dict(zip(given, xs, strict=True)), [value])[0])
        return np.asarray(run(*given.values())).ravel()


def is_zero(value: Value) -> bool:
    while op := made_by(value, "broadcast_in_dim", "convert_element_type"):
        value = op.inputs[0]
    return value.scalar is not None and value.scalar == 0


def follows_product(value: Value) -> bool:
    return any(made_by(leaf, *products.NAMES) for leaf in cone(value)[1])
