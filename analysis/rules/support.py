"""Whether one operation can be part of a kernel, whatever is around it."""

from __future__ import annotations

import math
import weakref

import jax.numpy as jnp
from jax import lax

from analysis import compat, dtypes
from analysis.compat import mesh_axes
from analysis.program.graph import PARTITIONED, Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise, movement, products, reductions, updates

# Operations that cost nothing to repeat in a consumer.
RECOMPUTABLE = elementwise.NAMES | frozenset(movement.PULL)
KNOWN = RECOMPUTABLE | products.NAMES | frozenset(reductions.KINDS)

AUTOMATIC_MESH = Refusal(
    "XLA partitions this part over an automatic mesh, and would gather a kernel's operands",
    "use explicit mesh axes, or jax.shard_map",
)


def is_fusible_by_xla(op: Op) -> bool:
    """Whether an operation can recompute its operand on the fly, without it being in memory."""
    return op.name in RECOMPUTABLE or op.name in reductions.KINDS


_OBSTACLES: weakref.WeakKeyDictionary[Op, Refusal | None] = weakref.WeakKeyDictionary()


def obstacle(op: Op) -> Refusal | None:
    """Why no kernel can hold `op`, if none can. Every product near it asks."""
    if op not in _OBSTACLES:
        _OBSTACLES[op] = _find_obstacle(op)
    return _OBSTACLES[op]


def _find_obstacle(op: Op) -> Refusal | None:
    if op.name in updates.NAMES:
        if refusal := updates.obstacle(op):
            return refusal
    elif op.name not in KNOWN:
        if op.name in ("gemm_fusion", "chain_fusion"):
            return Refusal("it is another kernel")
        if op.name == PARTITIONED:
            return Refusal("it moves data between devices, or XLA's partitioner must run it")
        return Refusal("it is not a movement, an elementwise operation or a supported reduction")
    is_product = op.name in products.NAMES
    for value in (*op.inputs[: 2 if is_product else None], op.output):
        if value.dtype not in dtypes.NAMES:
            return Refusal(
                f"kernels hold no {value.dtype} values", "cast to a real type of at most 32 bits"
            )
        if not all(isinstance(size, int) for size in value.shape):
            return Refusal(f"the shape {value.shape} is symbolic", "export with fixed shapes")
        if value.size == 0 and (op.name not in ("concatenate", "pad") or value is op.output):
            return Refusal(f"{value} is empty")
    if is_product and dtypes.bits(op.output.dtype) < 8:
        return Refusal("kernels do not write arrays of 4-bit elements", "ask for an int32 result")
    # The math library's f32 functions are the most accurate that XLA has on a GPU.
    best = op.params.get("accuracy") is lax.AccuracyMode.HIGHEST and op.output.dtype == dtypes.F32
    if (op.params.get("accuracy") is not None and not best) or op.params.get(
        "out_dtype"
    ) is not None:
        return Refusal("it asks for a particular accuracy or result type")
    if op.name == "bitcast_convert_type" and op.inputs[0].shape != op.output.shape:
        return Refusal("it changes the width of elements, so the kernel gets XLA's view of it")
    if op.name == "reduce_precision" and op.output.dtype in compat.REDUCED_AS_F16:
        info = jnp.finfo(op.output.dtype)
        if (op.params["exponent_bits"], op.params["mantissa_bits"]) == (info.nexp, info.nmant):
            return Refusal(f"this release of XLA has a meaning of its own for it on {op.output}")
    if op.name in reductions.KINDS and op.inputs[0].dtype not in reductions.TYPES:
        return Refusal(f"kernels do not reduce {op.inputs[0].dtype} values")
    mesh = op.output.aval.sharding.mesh
    if mesh.empty:
        return None
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return AUTOMATIC_MESH
    meshes = {value.aval.sharding.mesh for value in op.inputs}
    if op.name == "reshard" and meshes != {mesh}:
        return Refusal("it moves an array to other mesh axes, and a kernel runs on one mesh")
    sharded = any(v.shape != v.aval.shape for v in (*op.inputs, op.output))
    if (sharded and not _is_local(op)) or op.output.aval.mat.unreduced:
        return Refusal("it moves data between devices", "put the layer inside jax.shard_map")
    return None


def summed_axes(product: Op) -> tuple[str, ...]:
    """The mesh axes that a product's contraction is sharded over."""
    if product.inputs[0].shape == product.inputs[0].aval.shape:
        return ()
    roles = zip(products.axes(product).lhs, mesh_axes(product.inputs[0].aval), strict=True)
    return tuple(axis for (name, _), over in roles if name == "k" for axis in over)


def _cuts(value: Value) -> list[tuple[int, tuple[str, ...]]]:
    """Where in the row-major order of its elements an array is cut between devices."""
    over = mesh_axes(value.aval)
    return [(math.prod(value.aval.shape[:d]), names) for d, names in enumerate(over) if names]


def _is_local(op: Op) -> bool:
    """Whether each device can apply `op` to its own shards, as if they were whole arrays."""
    out, first = mesh_axes(op.output.aval), op.inputs[0] if op.inputs else op.output
    if op.name == "dot_general":
        axes = products.axes(op)
        over: dict[object, object] = {}
        for roles, value in zip(
            (axes.lhs, axes.rhs, axes.result), (*op.inputs, op.output), strict=True
        ):
            for role, names in zip(roles, mesh_axes(value.aval), strict=True):
                if over.setdefault(role, names) != names:
                    return False
        return True
    if op.name in ("reshape", "squeeze"):
        return _cuts(first) == _cuts(op.output)
    if op.name in reductions.KINDS:
        return not any(mesh_axes(first.aval)[d] for d in op.params["axes"])
    if op.name == "iota":
        return not out[op.params["dimension"]]
    if op.name == "transpose":
        return True
    if op.name not in elementwise.NAMES | {
        "broadcast_in_dim",
        "slice",
        "dynamic_slice",
        "concatenate",
    }:
        return False
    whole = op.output.aval.shape
    for value in op.inputs:
        placed = op.params.get("broadcast_dimensions", range(len(value.shape)))
        for d, size, names in zip(placed, value.aval.shape, mesh_axes(value.aval), strict=True):
            broadcast = size == 1 and op.name != "concatenate"
            if (names or out[d]) and not broadcast and (names, size) != (out[d], whole[d]):
                return False
    return True
