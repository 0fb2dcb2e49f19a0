"""Differentiates a region that returns a loss in one piece.

A forward region and a backward one cannot share a kernel, so the last product before a loss would
be stored only to be turned into its own gradient. But one number has only one cotangent. The whole
gradient can be computed beside the loss, in one region, and scaled by that cotangent afterwards.
Under `jax.grad` the cotangent is 1, and XLA drops the scaling.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from analysis.dtypes import BF16, F32, DType
from analysis.program.graph import Graph, Op, Value, transparent_body
from analysis.rules import products, support
from fusion import compat

# Operations whose transposes are linear too. A user's rule need not be: it may clip.
_LINEAR = support.RECOMPUTABLE | products.NAMES | {"reduce_sum", "scatter-add"}


def _carries_scale(value: Value) -> bool:
    """Scaling a loss keeps a gradient within the range of f16, so none crosses such a type."""
    if value.dtype not in (F32, BF16):
        return False
    mesh = value.aval.sharding.mesh
    return not (mesh.manual_axes or (mesh.explicit_axes and mesh.size > 1))


def _linear_results(jaxpr: core.Jaxpr, is_linear: Sequence[bool]) -> list[bool] | None:
    """Which results depend on the linear inputs, or None if a scale cannot cross all between."""
    graph = Graph(jaxpr, lambda eqn: transparent_body(compat.unmarked(eqn)))
    linear = set(itertools.compress(graph.inputs, is_linear))
    for op in graph.ops:
        if op.effects:
            return None
        if any(marks := [value in linear for value in op.inputs]):
            if (results := _through(op, marks)) is None:
                return None
            linear.update(itertools.compress(op.outputs, results))
    return [v in linear for v in graph.outputs] if all(map(_carries_scale, linear)) else None


def _through(op: Op, is_linear: list[bool]) -> list[bool] | None:
    """`_linear_results` for one operation."""
    name = compat.unmarked(op.eqn).primitive.name
    if name == "remat2":
        return _linear_results(op.params["jaxpr"], is_linear)
    if name == "scan":  # A carry may start as zeros, and be linear from the second turn on.
        consts, carry, stacks = compat.scan_operands(op.params, is_linear)
        results = _linear_results(op.params["jaxpr"], [*consts, *[True] * len(carry), *stacks])
        return results and [True] * len(carry) + results[len(carry) :]
    is_allowed = op.name in _LINEAR and op.name != "reduce_precision"
    return [True] * len(op.outputs) if is_allowed else None


def scales_freely(jaxpr: core.Jaxpr, count: int) -> bool:
    """Whether a linear map of its last `count` inputs gives one number that a scale can cross."""
    if len(jaxpr.out_avals) != 1 or getattr(jaxpr.out_avals[0], "shape", None) != ():
        return False
    residuals = len(jaxpr.in_avals) - count
    return _linear_results(jaxpr, [False] * residuals + [True] * count) is not None


def gradient(
    linear: Callable[..., Sequence[jax.Array]], avals: Sequence[jax.core.AbstractValue]
) -> list[jax.Array]:
    """The gradient of a linear function from arrays of types `avals` to one number.

    `jax.linear_transpose` would hoist what a loop's body rebuilds, and store it for every turn.
    """
    jaxpr = jax.make_jaxpr(linear)(*avals)
    inputs = [*jaxpr.consts, *(ad.UndefinedPrimal(aval.to_ct_aval()) for aval in avals)]
    one = jnp.ones((), jaxpr.out_avals[0].dtype)
    cotangents = ad.backward_pass(jaxpr.with_consts([]), True, (), inputs, [one])
    return list(map(ad.instantiate_zeros, cotangents[len(jaxpr.consts) :]))


def along(gradients: Sequence[jax.Array], tangents: Sequence[jax.Array], dtype: DType) -> jax.Array:
    """The change in a loss of type `dtype`. Its transpose scales the gradients, in f32."""
    pairs = zip(gradients, tangents, strict=True)
    first, *rest = (jnp.sum(g.astype(F32) * t.astype(F32)) for g, t in pairs)
    return sum(rest, first).astype(dtype)
