"""Between a device's program and XLA's partitioner.

In a device's program, arrays have the shapes of shards and no mesh. Whatever needs other devices is
a call of `partitioned_p`, which no kernel absorbs. Its body joins shards into whole arrays, runs
ordinary JAX on them for XLA to partition, and splits the results. Joining and splitting only change
an array's type, so each collective but a partial result's all-reduce is one that XLA chose.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from analysis.program.graph import PARTITIONED
from analysis.reasons import Refusal
from fusion.meshes import compat, specs, tree
from fusion.meshes.specs import Digits, Grid, Spec

NO_MESH = AbstractMesh((), ())
_ALL_REDUCE = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}

partitioned_p = core.Primitive(PARTITIONED)
core.register_call_primitive_rules(partitioned_p)
mlir.register_lowering(
    partitioned_p,
    lambda ctx, *args, call_jaxpr, **_: mlir.lower_fun(core.jaxpr_as_fun(call_jaxpr))(ctx, *args),
)


def partitioned(
    fn: tree.Function,
    args: Sequence[jax.Array],
    grid: Grid,
    refusal: Refusal | None = None,
    is_gather: bool = False,
) -> list[jax.Array]:
    """Calls `fn`, which may join and split. A `refusal` says why its product gets no kernel.

    With `is_gather`, it turns one shard into a larger one.
    """
    jaxpr = tree.traced(fn, list(map(jax.typeof, args)))
    return partitioned_p.bind(
        *args, call_jaxpr=jaxpr, grid=grid, refusal=refusal, is_gather=is_gather
    )


def shard_type(aval: jax.core.ShapedArray, spec: Spec) -> jax.core.ShapedArray:
    shape = specs.shard_shape(aval.shape, spec)
    return jax.core.ShapedArray(shape, aval.dtype, aval.weak_type)


def _meshless(aval: jax.core.AbstractValue) -> jax.core.ShapedArray:
    assert isinstance(aval, jax.core.ShapedArray)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return shard_type(aval, specs.replicated(aval.ndim))


# A `shard_map` whose results have the types that its caller gives, and so need not name its mesh.
_mapped_p = core.Primitive("on_each_device")
_mapped_p.multiple_results = True
_mapped_p.def_abstract_eval(lambda *_, types, **params: list(types))


def _with_empties(
    others: Sequence[jax.Array], types: Sequence[jax.core.ShapedArray]
) -> list[jax.Array]:
    """An array for each of `types`, given those that are not empty."""
    given = iter(others)
    return [next(given) if aval.size else lax.full(aval.shape, 0, aval.dtype) for aval in types]


def _lower_mapped(
    ctx: mlir.LoweringRuleContext,
    *args: ir.Value,
    fn: Callable[..., Sequence[jax.Array]],
    mesh: AbstractMesh,
    in_spec: jax.P,
    out_spec: jax.P,
    types: Sequence[jax.core.ShapedArray],
) -> Sequence[ir.Value]:
    given = [_meshless(cast(jax.core.ShapedArray, aval)) for aval in ctx.avals_in]

    # Empty arrays are made anew on each side: XLA replaces them with constants before Shardy
    # runs, which then crashes on what is left of the boundary.
    def local(*shards: jax.Array) -> list[jax.Array]:
        results = fn(*_with_empties(shards, given))
        return [result for result in results if result.size]

    def mapped(*arrays: jax.Array) -> list[jax.Array]:
        call = jax.shard_map(
            local, mesh=mesh, in_specs=in_spec, out_specs=out_spec, check_vma=False
        )
        return _with_empties(call(*(x for x in arrays if x.size)), types)

    plain = ctx.replace(avals_in=given)
    with compat.only_mesh(mesh):
        return mlir.lower_fun(mapped)(plain, *args)


mlir.register_lowering(_mapped_p, _lower_mapped)

# Calls a device's program, whose types have no mesh, from inside a `shard_map`.
_meshless_p = core.Primitive("meshless")
_meshless_p.multiple_results = True
_meshless_p.def_abstract_eval(
    lambda *_, jaxpr: [jax.core.ShapedArray(a.shape, a.dtype) for a in jaxpr.out_avals]
)
mlir.register_lowering(
    _meshless_p,
    lambda ctx, *args, jaxpr: mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(
        ctx.replace(avals_in=jaxpr.in_avals), *args
    ),
)


def on_each_device(fn: tree.Function, args: Sequence[jax.Array], grid: Grid) -> list[jax.Array]:
    """Runs a part of a device's program that needs no other device.

    Shards pass from one such part to the next as XLA would pass replicated arrays: untouched.
    """
    jaxpr = tree.traced(fn, list(map(jax.typeof, args)))
    return _mapped_p.bind(
        *args,
        fn=functools.partial(_meshless_p.bind, jaxpr=jaxpr),
        mesh=grid.mesh,
        in_spec=jax.P(),
        out_spec=jax.P(),
        types=tuple(jaxpr.out_avals),
    )


@dataclasses.dataclass(frozen=True)
class Partial:
    """Says that each device has only a part of a "sum", "max" or "min" over some digits."""

    kind: str = "sum"
    over: Digits = ()


@dataclasses.dataclass(frozen=True)
class _Combine:
    """A value, so that JAX lowers equal joins and splits once."""

    kind: str = "sum"
    axes: tuple[str, ...] = ()

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        return [_ALL_REDUCE[self.kind](x, self.axes).astype(x.dtype) if self.axes else x]


def join(
    shard: jax.Array, spec: Spec, aval: jax.core.ShapedArray, grid: Grid, partial: Partial | None
) -> jax.Array:
    """The whole array, of type `aval`, of which each device holds a `shard`."""
    partial = partial or Partial()
    grid = grid.naming((*spec, partial.over))
    params = {"mesh": grid.mesh, "in_spec": jax.P(), "out_spec": grid.spell(spec), "types": (aval,)}
    return _mapped_p.bind(shard, fn=_Combine(partial.kind, grid.axes(partial.over)), **params)[0]


def split(whole: jax.Array, spec: Spec, aval: jax.core.ShapedArray, grid: Grid) -> jax.Array:
    """Each device's shard of an array of type `aval`."""
    grid, types = grid.naming(spec), (shard_type(_meshless(aval), spec),)
    params = {"mesh": grid.mesh, "in_spec": grid.spell(spec), "out_spec": jax.P(), "types": types}
    return _mapped_p.bind(whole, fn=_Combine(), **params)[0]
