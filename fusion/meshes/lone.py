"""Takes a program off an explicit mesh of one device, as sharded code has on one GPU.

Such a mesh cuts no array, but its axes are in every type, and JAX refuses a concatenation, a gather
or a product of operands that name different ones. Off the mesh, no rewrite need care.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from analysis.program.graph import Op, Value
from analysis.program.walk import has_products, with_bodies
from fusion import failures, targets
from fusion.meshes import crossing, shards, tree
from fusion.meshes.compat import without_mesh
from fusion.meshes.tree import Body
from fusion.options import Options

_RESHARDS = ("reshard", "sharding_constraint")
_SHARDINGS = ("sharding", "out_sharding")  # The parameters that may be None.


def _is_movable(value: Value) -> bool:
    aval = value.aval
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.manual_axes:
        return False
    if value.constant is not None and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return False
    is_partial = aval.mat.unreduced or aval.mat.reduced
    return not is_partial and aval.memory_space == jax.memory.Space.Device


def _needs_mesh(op: Op) -> bool:
    if not all(map(_is_movable, (*op.inputs, *op.outputs))):
        return True
    if op.name in tree.NESTING or op.name in _RESHARDS:
        return False
    others = [param for name, param in op.params.items() if name not in _SHARDINGS]
    if any(isinstance(x, jax.sharding.Sharding) for x in jax.tree.leaves(others)):
        return True
    # The body of a scatter or of a reduction takes only scalars, and so can stay as it is.
    return any(aval.shape for held in core.jaxprs_in_params(op.params) for aval in held.in_avals)


def _constant(value: Value) -> Any:
    """An array on the device would bring its mesh along."""
    is_placed = isinstance(value.constant, jax.Array)
    return np.asarray(value.constant) if is_placed else without_mesh(value.constant)


def _bind(op: Op, body: Body, args: list[Any]) -> list[jax.Array]:
    if op.name in _RESHARDS:
        return args
    inner = {held: _moved(each) for held, each in body.inner.get(op, {}).items()}
    if op.name == "jit":
        return core.jaxpr_as_fun(inner[op.params["jaxpr"]])(*args)
    params = {**with_bodies(op.params, inner), **dict.fromkeys(op.params.keys() & _SHARDINGS)}
    results = op.primitive.bind(*args, **op.primitive.get_bind_params(params))
    return results if op.primitive.multiple_results else [results]


def _moved(body: Body) -> core.Jaxpr:
    graph = body.graph

    def run(*args: jax.Array) -> list[jax.Array]:
        known = {value: _constant(value) for value in body.constants()}
        known.update(zip(graph.inputs, args, strict=True))
        for op in graph.ops:
            with shards.in_place_of(op):
                results = _bind(op, body, [known[value] for value in op.inputs])
            known.update(zip(op.outputs, results, strict=True))
        return [known[value] for value in graph.outputs]

    types = [jax.core.ShapedArray(v.aval.shape, v.dtype, v.aval.weak_type) for v in graph.inputs]
    with jax.sharding.use_abstract_mesh(crossing.NO_MESH):
        return tree.traced(run, types)


def off_mesh(jaxpr: core.Jaxpr, options: Options) -> core.Jaxpr:
    """An equal jaxpr with no mesh, if this is on a lone one and can leave it. Otherwise itself."""
    mesh = targets.explicit_mesh([*jaxpr.in_avals, *jaxpr.out_avals])
    if mesh is None or mesh.size > 1 or not has_products(jaxpr):
        return jaxpr
    top = Body.of(jaxpr, options)
    for body in top.descendants():
        if not all(map(_is_movable, body.graph.inputs)) or any(map(_needs_mesh, body.graph.ops)):
            return jaxpr
    move = functools.partial(_moved, top)
    return failures.attempt("taking a function off its mesh", options, move, lambda _: jaxpr)
