"""The reductions that an epilogue can end in, and how their results map to a product's axes."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from analysis.dtypes import BF16, F16, F32, I32
from analysis.ir.index import Index
from analysis.ir.pointers import Fragment, fragments

# For each primitive, how two of its partial results combine.
KINDS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "argmax": "max",
    "argmin": "min",
    "exp_sum": "max",
}
TYPES = (F32, BF16, F16, I32)


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x))


def _exp_sum(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    top = finite_or_zero(jnp.max(x, axes, keepdims=True))  # XLA shares it with the program's own.
    return jnp.sum(jnp.exp(x.astype(F32) - top.astype(F32)), axes)


def _exp_sum_type(x: jax.core.ShapedArray, *, axes: tuple[int, ...]) -> jax.core.ShapedArray:
    (reduced,) = jax.make_jaxpr(lambda x: jax.lax.reduce_max(x, axes))(x).out_avals
    return reduced.update(dtype=F32)


# `sum(exp(x - finite_or_zero(max(x))))` in f32. Tiles of it combine, so it needs one pass over x.
exp_sum_p = Primitive("exp_sum")
exp_sum_p.def_abstract_eval(_exp_sum_type)
mlir.register_lowering(exp_sum_p, mlir.lower_fun(_exp_sum, multiple_results=False))


def layout(address: Index, extents: Mapping[str, int]) -> dict[str, tuple[Fragment, ...]] | None:
    """The factors of each coordinate in a reduced result; those of stride 0 are reduced.

    None unless the other factors, in some order, number the result's elements one by one.
    """
    found = {name: fragments(address, name, extent) for name, extent in extents.items()}
    factors = {name: parts for name, parts in found.items() if parts is not None}
    if len(factors) < len(found) or address.offset:
        return None
    size = 1
    for part in sorted(
        (p for ps in factors.values() for p in ps if p.stride), key=lambda p: p.stride
    ):
        if part.stride != size:
            return None
        size *= part.count
    return factors
