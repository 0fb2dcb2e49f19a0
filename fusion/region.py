"""The region: a call primitive that holds the plain program until it is finally lowered.

JAX's transformations treat it as any call, and wrap what they make in a region again. So fusion
comes last, a backward pass is fused by the same rules, and no kernel needs a derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from fusion.options import Options

region_p = core.Primitive("fuse")
core.register_call_primitive_rules(region_p)


def call(jaxpr: core.Jaxpr, args: Sequence[Any], options: Options) -> list[Any]:
    """Runs `jaxpr` in a region. Its constants, which may be tracers, become operands."""
    opened = core.Jaxpr(
        (), jaxpr.all_invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info.with_unknown_names(), jaxpr.is_high
    )
    return region_p.bind(*jaxpr.consts, *args, call_jaxpr=opened, options=options)


def around(body: core.Jaxpr, options: Options, like: core.JaxprEqn) -> core.Jaxpr:
    """A jaxpr of the same type as `body`, whose one equation is a region that holds it."""
    inputs = [core.Var(var.aval) for var in body.invars]
    outputs = [core.Var(var.aval) for var in body.outvars]
    params = {"call_jaxpr": body, "options": options}
    _, effects = region_p.abstract_eval(*(var.aval for var in inputs), **params)
    eqn = core.new_jaxpr_eqn(inputs, outputs, region_p, params, effects, like.source_info)
    return core.Jaxpr((), inputs, outputs, [eqn], eqn.effects, body.debug_info)
