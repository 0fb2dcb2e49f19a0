"""What `explain` plans when a program runs on several devices."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax.extend import core

from analysis.program.walk import has_products
from fusion import failures, targets
from fusion.hook import programs
from fusion.meshes import regions
from fusion.options import Options, plain_jit
from fusion.region import primitive


def _is_spread(holder: object) -> bool:
    return getattr(holder, "num_devices", 1) > 1


def _names_a_mesh(jaxpr: core.Jaxpr) -> bool:
    """Whether a constraint or an inner `jit` spreads the program, whatever its arguments are."""
    for eqn in jaxpr.eqns:
        given = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
        if any(map(_is_spread, (*given, eqn.params.get("sharding")))):
            return True
    return any(map(_names_a_mesh, core.subjaxprs(jaxpr)))


def _device_program(region: core.Jaxpr, args: Sequence[object]) -> core.Jaxpr | None:
    """What `fuse` puts in a jaxpr's one region, when `jit` is called on `args`."""
    traced = jax.jit(core.jaxpr_as_fun(region), keep_unused=True).trace(*args)
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in args)
    has_devices = any(isinstance(mesh, jax.sharding.Mesh) for mesh in meshes)
    platforms = None if has_devices else (jax.default_backend(),)
    request = programs.request_of(lambda: traced.lower(lowering_platforms=platforms))
    program = request and regions.on_shards(request.jaxpr, programs.without_kernels(request))
    return next(iter(program.regions.values())) if program else None


def program_to_plan(
    jaxpr: core.Jaxpr, arrays: Sequence[jax.Array], options: Options
) -> tuple[core.Jaxpr, bool]:
    """The jaxpr that `fuse` plans, and whether XLA's partitioner keeps its products."""
    args = [jax.typeof(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
    is_spread = any(_is_spread(getattr(x, "sharding", None)) for x in args) or _names_a_mesh(jaxpr)
    if is_spread and has_products(jaxpr) and jax.config.jax_use_shardy_partitioner:
        with plain_jit():
            local = failures.attempt(
                "fusing a sharded function",
                Options(),
                lambda: _device_program(primitive.around(jaxpr, options), args),
                lambda _: None,
            )
        if local is not None:
            return local, False
    return jaxpr, is_spread and not targets.is_explicit(jaxpr.in_avals)
