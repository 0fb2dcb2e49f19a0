"""The region: a call primitive that holds the plain program until it is finally lowered.

JAX's transformations treat it as any call, and wrap what they make in a region again. So fusion
comes last, a backward pass is fused by the same rules, and no kernel needs a derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from analysis.program.graph import REGION
from analysis.program.walk import Params, bodies, has_products, with_bodies
from fusion import compat, failures
from fusion.options import Options
from fusion.plan.scans import carried_positions

region_p = core.Primitive(REGION)
core.register_call_primitive_rules(region_p)


def call(
    fn: Callable[..., Sequence[jax.Array]], args: Sequence[jax.Array], options: Options
) -> list[jax.Array]:
    """Runs `fn(*args)` in a region. What it closes over, tracers included, becomes operands."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    return region_p.bind(*jaxpr.consts, *args, call_jaxpr=jaxpr.with_consts([]), options=options)


compat.register_checked_call(region_p, lambda fn, args, options, **_: call(fn, args, options))


def _or_as_a_call(
    rule: Callable[..., object],
    stock: Callable[..., object],
    *args: object,
    options: Options,
    **params: object,
) -> object:
    """Splits a region by `rule`, or by JAX's `stock` rule if that gives None or fails."""
    result = failures.attempt(
        "choosing the residuals of a function",
        options,
        lambda: rule(*args, options=options, **params),
        lambda _: None,
    )
    return stock(*args, options=options, **params) if result is None else result


def register_linearization(rule: Callable[..., object]) -> None:
    """Makes `rule` split a region for reverse mode."""
    compat.replace_linearization(region_p, functools.partial(_or_as_a_call, rule))


def register_partial_evaluation(rule: Callable[..., object]) -> None:
    """Makes `rule` split a region that holds both passes, as under `jax.checkpoint`."""
    rules = partial_eval.custom_partial_eval_rules
    rules[region_p] = functools.partial(_or_as_a_call, rule, rules[region_p])


def enter(
    primitive: core.Primitive, params: Params, options: Options, *, is_final: bool = False
) -> Params:
    """The parameters of a loop, a branch or the like, with each body that multiplies in a region.

    If there is no such body, it returns `params` itself. A region is told of a loop's carry only if
    it `is_final`, since JAX's transformations add, drop and reorder arguments.
    """
    if primitive is region_p:  # It has options of its own.
        return params
    inner = {}
    for body in filter(has_products, bodies(primitive, params)):
        carried = carried_positions(primitive.name, params, body) if is_final else ()
        inner[body] = around(body, options, carried)
    return with_bodies(params, inner) if inner else params


def around(body: core.Jaxpr, options: Options, carried: tuple[int, ...] = ()) -> core.Jaxpr:
    """A jaxpr of the same type as `body`, whose one equation is a region that holds it.

    `carried` are the positions of a loop's carry among its arguments.
    """
    inputs = [core.Var(var.aval) for var in body.invars]
    outputs = [core.Var(var.aval) for var in body.outvars]
    params = {"call_jaxpr": body, "options": options} | ({"carried": carried} if carried else {})
    _, effects = region_p.abstract_eval(*body.in_avals, **params)
    # The body of a `shard_map` has a mesh of its own, which its equations carry.
    with body.eqns[0].ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh):
        eqn = core.new_jaxpr_eqn(inputs, outputs, region_p, params, effects)
    return core.Jaxpr((), inputs, outputs, [eqn], eqn.effects, body.debug_info, body.is_high)
