"""Differentiates a region that returns a loss in one piece.

A forward region and a backward one cannot share a kernel, so the last product before a loss would
be stored only to be turned into its own gradient. But one number has only one cotangent. The whole
gradient can be computed beside the loss, in one region, and scaled by that cotangent afterwards.
Under `jax.grad` the cotangent is 1, and XLA drops the scaling.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from analysis.dtypes import BF16, F32, DType
from analysis.program.graph import Graph, transparent_body
from analysis.rules import products, support
from fusion import compat

# Operations whose transposes are linear too. A user's rule need not be: it may clip.
_LINEAR = support.RECOMPUTABLE | products.NAMES | {"reduce_sum", "scatter-add"}


def scales_freely(jaxpr: core.Jaxpr, count: int) -> bool:
    """Whether a linear map of its last `count` inputs gives one number, and a scale can cross it.

    Scaling a loss keeps a gradient within the range of f16, so none crosses a type of that range.
    """
    if len(jaxpr.out_avals) != 1 or getattr(jaxpr.out_avals[0], "shape", None) != ():
        return False
    tangent = Graph(jaxpr, lambda eqn: transparent_body(compat.unmarked(eqn)))
    linear = set(tangent.inputs[len(tangent.inputs) - count :])
    for op in tangent.ops:
        if op.effects or op.name not in _LINEAR or op.name == "reduce_precision":
            return False
        if not linear.isdisjoint(op.inputs):
            linear.update(op.outputs)
    if any(value.dtype not in (F32, BF16) for value in linear):
        return False
    meshes = {value.aval.sharding.mesh for value in linear}
    return not any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)


def gradient(
    linear: Callable[..., Sequence[jax.Array]], avals: Sequence[jax.core.AbstractValue]
) -> list[jax.Array]:
    """The gradient of a linear function from arrays of types `avals` to one number."""
    (result,) = jax.eval_shape(linear, *avals)
    return list(jax.linear_transpose(linear, *avals)([jnp.ones((), result.dtype)]))


def along(gradients: Sequence[jax.Array], tangents: Sequence[jax.Array], dtype: DType) -> jax.Array:
    """The change in a loss of type `dtype`. Its transpose scales the gradients, in f32."""
    pairs = zip(gradients, tangents, strict=True)
    first, *rest = (jnp.sum(g.astype(F32) * t.astype(F32)) for g, t in pairs)
    return sum(rest, first).astype(dtype)
