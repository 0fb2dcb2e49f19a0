"""Takes a program off a mesh of one device, as sharded code has on one GPU.

Such a mesh cuts no array, but it is in every type, and JAX refuses a concatenation, a gather or a
product of operands that name different axes of it. Off the mesh, no rewrite need care.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from analysis.program.graph import Op, Value, evaluate
from analysis.program.walk import has_products, with_bodies
from fusion import failures
from fusion.meshes import crossing, shards, tree
from fusion.meshes.compat import without_mesh
from fusion.meshes.tree import Body
from fusion.options import Options

_RESHARDS = ("reshard", "sharding_constraint")
_SHARDINGS = ("sharding", "out_sharding")  # The parameters that may be None.

# Gives an array another type, which differs only in its mesh.
_retype_p = core.Primitive("retype")
_retype_p.def_abstract_eval(lambda x, aval: aval)
mlir.register_lowering(_retype_p, lambda ctx, x, aval: [x])


def _can_leave(aval: jax.core.AbstractValue) -> bool:
    """A ref, a partial sum and an array in the host's memory keep their types."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.mat.unreduced or aval.mat.reduced:
        return False
    return aval.memory_space == jax.memory.Space.Device


def _type_off_mesh(aval: Any) -> jax.core.AbstractValue:
    return (
        jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type) if _can_leave(aval) else aval
    )


def _retyped(x: Any, aval: jax.core.AbstractValue) -> Any:
    return x if jax.typeof(x) == aval else _retype_p.bind(x, aval=aval)


def _needs_mesh(op: Op) -> bool:
    if op.name in tree.NESTING:
        return False
    if not all(_can_leave(value.aval) for value in (*op.inputs, *op.outputs)):
        return True
    others = [param for name, param in op.params.items() if name not in _SHARDINGS]
    if any(isinstance(x, jax.sharding.Sharding) for x in jax.tree.leaves(others)):
        return op.name not in _RESHARDS
    # The body of a scatter or of a reduction takes only scalars, and so can stay as it is.
    bodies = list(core.jaxprs_in_params(op.params))
    return op.name == "shard_map" or any(aval.shape for body in bodies for aval in body.in_avals)


def _bind_on_mesh(op: Op, args: list[Any]) -> list[Any]:
    with op.eqn.ctx.manager:
        known = {value: _retyped(x, value.aval) for value, x in zip(op.inputs, args, strict=True)}
        return [
            _retyped(x, _type_off_mesh(jax.typeof(x))) for x in evaluate([op], known, op.outputs)
        ]


def _bind(op: Op, body: Body, args: list[Any]) -> list[Any]:
    if op.name in _RESHARDS:
        return args
    inner = {held: _moved(each) for held, each in body.inner.get(op, {}).items()}
    if op.name == "jit":
        return core.jaxpr_as_fun(inner[op.params["jaxpr"]])(*args)
    params = {**with_bodies(op.params, inner), **dict.fromkeys(op.params.keys() & _SHARDINGS)}
    results = op.primitive.bind(*args, **op.primitive.get_bind_params(params))
    return results if op.primitive.multiple_results else [results]


def _constant(value: Value) -> Any:
    return _retyped(without_mesh(value.constant), _type_off_mesh(value.aval))


def _moved(body: Body) -> core.Jaxpr:
    graph = body.graph

    def run(*args: Any) -> list[Any]:
        known = {value: _constant(value) for value in body.constants()}
        known.update(zip(graph.inputs, args, strict=True))
        for op in graph.ops:
            operands = [known[value] for value in op.inputs]
            with shards.in_place_of(op):
                results = (
                    _bind_on_mesh(op, operands) if _needs_mesh(op) else _bind(op, body, operands)
                )
            known.update(zip(op.outputs, results, strict=True))
        return [known[value] for value in graph.outputs]

    with jax.sharding.use_abstract_mesh(crossing.NO_MESH):
        return tree.traced(run, [_type_off_mesh(value.aval) for value in graph.inputs])


def off_mesh(jaxpr: core.Jaxpr, options: Options) -> core.Jaxpr:
    """An equal jaxpr with no mesh, if this one multiplies on a lone mesh. Otherwise itself."""
    arrays = (x for x in (*jaxpr.in_avals, *jaxpr.out_avals) if isinstance(x, jax.core.ShapedArray))
    meshes = {x.sharding.mesh for x in arrays if _can_leave(x) and not x.sharding.mesh.empty}
    if not meshes or any(mesh.size > 1 or mesh.manual_axes for mesh in meshes):
        return jaxpr
    if not has_products(jaxpr):
        return jaxpr
    move = functools.partial(_moved, Body.of(jaxpr, options))
    return failures.attempt("taking a function off its mesh", options, move, lambda _: jaxpr)
