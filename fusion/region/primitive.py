"""The region: a call primitive that holds the plain program until it is finally lowered.

JAX's transformations treat it as any call, and wrap what they make in a region again. So fusion
comes last, a backward pass is fused by the same rules, and no kernel needs a derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from analysis.api import bodies
from analysis.rules import products
from fusion import compat
from fusion.options import Options

region_p = core.Primitive("fuse")
core.register_call_primitive_rules(region_p)


def call(fn: Callable[..., Sequence[Any]], args: Sequence[Any], options: Options) -> list[Any]:
    """Runs `fn(*args)` in a region. What it closes over, tracers included, becomes operands."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    return region_p.bind(*jaxpr.consts, *args, call_jaxpr=jaxpr.with_consts([]), options=options)


compat.register_checked_call(region_p, lambda fn, args, options, **_: call(fn, args, options))


def has_products(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive.name in products.NAMES
        or any(map(has_products, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def enter(
    primitive: core.Primitive, params: Mapping[str, Any], options: Options
) -> Mapping[str, Any]:
    """The parameters of a loop, a branch or the like, with each body that multiplies in a region.

    If there is no such body, it returns `params` itself.
    """
    inner = [body for body in bodies(primitive, params) if has_products(body)]

    def entered(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(entered, param))
        return _around(param, options) if any(param is body for body in inner) else param

    return {name: entered(param) for name, param in params.items()} if inner else params


def _around(body: core.Jaxpr, options: Options) -> core.Jaxpr:
    """A jaxpr of the same type as `body`, whose one equation is a region that holds it."""
    inputs = [core.Var(var.aval) for var in body.invars]
    outputs = [core.Var(var.aval) for var in body.outvars]
    params = {"call_jaxpr": body, "options": options}
    _, effects = region_p.abstract_eval(*body.in_avals, **params)
    # The body of a `shard_map` has a mesh of its own, which its equations carry.
    with body.eqns[0].ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh):
        eqn = core.new_jaxpr_eqn(inputs, outputs, region_p, params, effects)
    return core.Jaxpr((), inputs, outputs, [eqn], eqn.effects, body.debug_info, body.is_high)
