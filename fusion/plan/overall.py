"""A last trial for a small function: the whole of its plan, against the function as written.

Each choice has beaten XLA among its neighbours. Together they can still lose, as when several
kernels each compute an operand that XLA would have computed once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import jax

from analysis.grow.driver import Fused
from analysis.program.graph import Graph, evaluate
from analysis.reasons import Refusal
from analysis.rules import products
from fusion import targets
from fusion.plan.chooser import Choice
from fusion.plan.referee import Referee
from fusion.trials.excerpt import Alternative
from fusion.trials.runner import XLA

# A larger function would take twice as long to compile, and one choice weighs less in it.
_MOST_PRODUCTS = 8
_CLEAR_WIN = 0.6  # Kernels that take under this share of XLA's time need no second look.
_LABEL = "the plan"


def objection(
    referee: Referee, plain: Graph, planned: Graph, fused: Sequence[Fused[Choice]]
) -> Refusal | None:
    """Why `plain` should run in the place of `planned`, if it was measured to be as fast."""
    count = sum(op.name in products.NAMES for op in plain.ops)
    choices = [one.decision.choice for one in fused]
    ours, theirs = sum(c.seconds for c in choices), sum(c.xla_seconds for c in choices)
    if not 1 < count <= _MOST_PRODUCTS or ours <= _CLEAR_WIN * theirs:
        return None
    if targets.has_mesh(value.aval for op in plain.ops for value in op.outputs):
        return None
    read = [i for i, value in enumerate(plain.inputs) if value.users]
    made = [i for i, value in enumerate(plain.outputs) if value.op]

    def call(*arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip((planned.inputs[i] for i in read), arrays, strict=True))
        return evaluate(planned.ops, known, [planned.outputs[i] for i in made])

    kernels = [
        (one.decision.growth.fusion.digest, str(one.decision.choice.config)) for one in fused
    ]
    ends = [plain.inputs[i] for i in read], [plain.outputs[i] for i in made]
    verdict = referee.judge(
        plain,
        plain.ops,
        [Alternative(_LABEL, *ends, call)],
        key=hashlib.sha256(repr(kernels).encode()).hexdigest()[:24],
        what=f"a function of {count} products",
        seconds=ours,
        xla_seconds=theirs,
    )
    if verdict.winner != XLA or verdict.fastest_kernel is None:
        return None
    xla, plan = (f"{(verdict.seconds[label] or 0) * 1e6:.1f} µs" for label in (XLA, _LABEL))
    return Refusal(
        f"the whole function measured {xla} under XLA and {plan} with its kernels",
        'pass backend="mosaic" or "triton"',
    )
