"""Another legal implementation of a function, which the oracle must accept.

It takes the liberties that a kernel takes: intermediates stay in f32, only casts and a product's
operands round, and sums run in another order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "remat2")


def widened(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        jaxpr, types = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = jax.tree.unflatten(jax.tree.structure(types), _call(jaxpr, args))
        return jax.tree.map(lambda y, like: y.astype(like.dtype), results, types)

    return run


def _wide(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _call(closed: Any, args: Sequence[Any]) -> list[jax.Array]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(v: Any) -> jax.Array:
        return _wide(jnp.asarray(v.val, v.aval.dtype) if hasattr(v, "val") else env[v])

    for eqn in jaxpr.eqns:
        results = _equation(eqn, [*map(read, eqn.invars)])
        env |= zip(eqn.outvars, jax.tree.leaves(results), strict=True)
    return [*map(read, jaxpr.outvars)]


def _equation(eqn: Any, xs: list[jax.Array]) -> Any:
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return _call(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], xs)
    is_product = name in ("dot_general", "ragged_dot_general")
    if is_product or any(True for _ in core.jaxprs_in_params(params)):
        xs = [x.astype(v.aval.dtype) for x, v in zip(xs, eqn.invars, strict=True)]
    if is_product and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        xs[:2] = (x.astype(jnp.float32) for x in xs[:2])
        params = params | {"preferred_element_type": jnp.dtype(jnp.float32), "precision": None}
    if name == "dot_general":
        xs = [jnp.flip(x, k) for x, k in zip(xs, params["dimension_numbers"][0], strict=True)]
    if name == "reduce_sum":
        xs = [jnp.flip(xs[0], params["axes"])]
    return eqn.primitive.bind(*xs, **params)
