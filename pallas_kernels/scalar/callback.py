"""Runs an interpreted kernel from inside a compiled program.

`jax.pure_callback` first copies its operands into JAX arrays, and the CPU back end gives a large
copy to its thread pool. If every thread of that pool is in a callback, as with two devices on two
cores, they wait for ever. This call hands over NumPy arrays, and needs no other thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

type HostFunction = Callable[..., Sequence[np.ndarray]]
type Types = tuple[jax.ShapeDtypeStruct, ...]

_host_call_p = core.Primitive("interpreted_kernel")
_host_call_p.multiple_results = True


def call_on_host(
    fn: HostFunction, types: Sequence[jax.ShapeDtypeStruct], args: Sequence[jax.Array]
) -> list[jax.Array]:
    """`fn(*args)`, whose results have `types`. Inside `shard_map` it runs once for each device."""
    return list(_host_call_p.bind(*args, fn=fn, types=tuple(types)))


@_host_call_p.def_impl
def _run(*args: jax.Array, fn: HostFunction, types: Types) -> list[jax.Array]:
    return [jnp.asarray(result) for result in fn(*map(np.asarray, args))]


@_host_call_p.def_abstract_eval
def _types(*_: jax.core.ShapedArray, fn: HostFunction, types: Types) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(like.shape, like.dtype) for like in types]


def _lower(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, fn: HostFunction, types: Types
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    results, _, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(fn(*arrays)),
        None,
        list(args),
        cast(Sequence[jax.core.ShapedArray], ctx.avals_in),
        cast(Sequence[jax.core.ShapedArray], ctx.avals_out),
        has_side_effect=False,
        returns_token=False,
    )
    return results


mlir.register_lowering(_host_call_p, _lower)
