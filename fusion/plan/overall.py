"""Judges a plan as a whole, after each of its choices has beaten XLA among its neighbours.

Together they can still lose, as when several kernels each compute an operand that XLA would have
computed once. So a small function gets a last trial, against the function as written. And launching
a kernel of ours takes the host longer, which shows in a very short program or step of a loop.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence

import jax
from jax.extend import core

from analysis.chains.driver import Chained
from analysis.grow.driver import Fused
from analysis.program.graph import Graph, Op, evaluate
from analysis.program.walk import has_products
from analysis.reasons import Refusal
from analysis.rules import products
from fusion import targets
from fusion.plan.chains import ChainChoice
from fusion.plan.chooser import PICKED, Choice
from fusion.plan.overwriting import overwriting_last
from fusion.plan.referee import SMALLEST_SECONDS, Referee
from fusion.trials.excerpt import Alternative
from fusion.trials.runner import XLA
from pallas_kernels.device import Device

# A larger function would take twice as long to compile, and one choice weighs less in it.
_MOST_PRODUCTS = 8
_MOST_BRIEF_PRODUCTS = 64  # Where the host sets the pace, every kernel adds to its time.
_CLEAR_WIN = 0.6  # Kernels that take under this share of XLA's time need no second look.
_HOST_BOUND = 1e-4  # Seconds. A program that is shorter on the GPU may wait for the host.
_HOST_CALL = 4.5e-5  # What a call takes the host, where no trial can tell.
_HOST_LAUNCH = 1.3e-5  # What each kernel of ours adds to the host's time.
_LABEL = "the plan"
_FORCE = 'pass backend="mosaic" or "triton"'

type Shape = tuple[int, ...]


def least_seconds(jaxpr: core.Jaxpr, device: Device) -> float:
    """About the least that the products of a program take."""
    total = 0.0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in products.NAMES:
            atoms = (*eqn.invars[:2], *eqn.outvars)
            arrays = [a.aval for a in atoms if isinstance(a.aval, jax.core.ShapedArray)]
            if not all(isinstance(array.size, int) for array in arrays):
                return math.inf
            moved = sum(array.size * array.dtype.itemsize for array in arrays)
            # The sizes multiply to (m * n * k) ** 2, for each of b ** 3 batch elements.
            (_, _), (batch, _) = eqn.params.get("dimension_numbers", (((), ()), ((), ())))
            count = max(math.prod(arrays[0].shape[axis] for axis in batch), 1)
            flops = 2 * math.sqrt(math.prod(array.size for array in arrays) / count)
            total += max(flops / device.flops, moved / device.bandwidth)
        elif inner := sum(
            least_seconds(body, device) for body in core.jaxprs_in_params(eqn.params)
        ):
            total += inner * (
                math.inf if eqn.primitive.name == "while" else eqn.params.get("length", 1)
            )
    return total


def _looped_operands(jaxpr: core.Jaxpr, is_looped: bool = False) -> Iterator[tuple[Shape, ...]]:
    """The shapes of the operands of each product that runs in a loop."""
    for eqn in jaxpr.eqns:
        if is_looped and eqn.primitive.name in products.NAMES:
            yield tuple(getattr(atom.aval, "shape") for atom in eqn.invars[:2])  # noqa: B009
        for body in filter(has_products, core.jaxprs_in_params(eqn.params)):
            yield from _looped_operands(body, is_looped or eqn.primitive.name in ("scan", "while"))


def _run_in_a_loop(written: Sequence[Op], program: core.Jaxpr) -> bool:
    """A body is rewritten before it is planned, so only its products' shapes show where it is."""
    operands = {tuple(value.shape for value in op.inputs[:2]) for op in written}
    return bool(operands) and operands <= set(_looped_operands(program))


def _won_narrowly(chained: Chained[ChainChoice]) -> bool:
    """A chain saves memory too, so only a trial can put it in doubt, and never an estimate."""
    ours, xla = chained.choice.measured or (0, None)
    return chained.choice.config is None or (xla is not None and ours > _CLEAR_WIN * xla)


def objection(
    referee: Referee,
    plain: Graph,
    planned: Graph,
    fused: Sequence[Fused[Choice]],
    chains: Sequence[Chained[ChainChoice]],
    program: core.Jaxpr,
) -> Refusal | None:
    """Why `plain` should run in the place of `planned`, if there is a reason.

    `program` is the whole that they are part of.
    """
    kernels: list[tuple[str, Choice | ChainChoice]] = [
        *((one.decision.growth.fusion.digest, one.decision.choice) for one in fused),
        *((one.link.chain.digest, one.choice) for one in chains if one.choice.config),
    ]
    choices = [choice for _, choice in kernels]
    if not choices or any(choice.unmeasured == PICKED for choice in choices):
        return None
    written = [op for op in plain.ops if op.name in products.NAMES]
    count, moved = len(written), sum(v.nbytes for op in written for v in (*op.inputs, op.output))
    ours, theirs = sum(c.seconds for c in choices), sum(c.xla_seconds for c in choices)
    theirs = max(theirs, moved / choices[0].device.bandwidth)  # The plan may do less than written.
    launches = len(choices) * _HOST_LAUNCH
    # The host launches each step of a loop anew, so it cannot get ahead of steps this short.
    if theirs < launches and referee.on_gpu and _run_in_a_loop(written, program):
        return Refusal("the steps of its loop are so short that launches would slow them", _FORCE)
    least = least_seconds(program, choices[0].device)
    with_host = referee.on_gpu and least < _HOST_BOUND and theirs < _HOST_BOUND + launches
    is_hopeless = (
        max(theirs, least) < _HOST_CALL + launches if referee.is_idle else theirs < SMALLEST_SECONDS
    )
    if with_host and is_hopeless:
        return Refusal("the program is so short that a kernel's launch would slow it", _FORCE)
    is_close = all(map(_won_narrowly, chains)) if chains else ours > _CLEAR_WIN * theirs
    may_wait = with_host and count <= _MOST_BRIEF_PRODUCTS
    if not (may_wait or (is_close and 1 < count <= _MOST_PRODUCTS)):
        return None
    if targets.has_mesh(value.aval for op in plain.ops for value in op.outputs):
        return None
    read = [i for i, value in enumerate(plain.inputs) if value.users]
    made = [i for i, value in enumerate(plain.outputs) if value.op]

    def call(*arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip((planned.inputs[i] for i in read), arrays, strict=True))
        return evaluate(overwriting_last(planned.ops), known, [planned.outputs[i] for i in made])

    configs = [(digest, str(choice.config)) for digest, choice in kernels]
    ends = [plain.inputs[i] for i in read], [plain.outputs[i] for i in made]
    verdict = referee.judge(
        plain,
        plain.ops,
        [Alternative(_LABEL, *ends, call)],
        key=hashlib.sha256(repr(configs).encode()).hexdigest()[:24],
        what=f"a function of {count} products",
        seconds=ours,
        xla_seconds=theirs,
        with_host=with_host,
        as_written=True,
    )
    xla, plan = verdict.seconds.get(XLA), verdict.seconds.get(_LABEL)
    if verdict.winner != XLA or not (xla and plan):
        return None
    times = f"{xla * 1e6:.1f} µs under XLA and {plan * 1e6:.1f} µs with its kernels"
    aside = " and their launches" if may_wait else ""
    return Refusal(f"the whole function measured {times}{aside}", _FORCE)
