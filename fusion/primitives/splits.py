"""The two split primitives. Both take `axis`, and `ranges` with a `(start, stop)` for each piece.

A piece of `split_view` is an offset into the operand, which a fused product reads in place. The
pieces of `split_copy` are arrays of their own, and its ranges always tile the axis.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from fusion import fallback, targets
from fusion.compat import slice_in_dim
from fusion.options import Options
from pallas_kernels import buffers
from pallas_kernels.triton import compat as triton_compat
from pallas_kernels.triton import launch, split_copy

type Ranges = tuple[tuple[int, int], ...]


def _slices(x: jax.Array, *, axis: int, ranges: Ranges) -> list[jax.Array]:
    return [slice_in_dim(x, start, stop, axis) for start, stop in ranges]


def _abstract_eval(x: ShapedArray, *, axis: int, ranges: Ranges) -> list[ShapedArray]:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return [x.update(shape=(*before, stop - start, *after)) for start, stop in ranges]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], x: ad.UndefinedPrimal, *, axis: int, ranges: Ranges
) -> list[jax.Array | ad.Zero]:
    length = x.aval.shape[axis]
    pieces = [(ct, a, b) for ct, (a, b) in zip(cotangents, ranges, strict=True) if a < b]
    live = [(ct, a, b) for ct, a, b in pieces if not isinstance(ct, ad.Zero)]
    if not live:
        return [ad.Zero(x.aval.to_ct_aval())]
    parts, starts, stops = zip(*pieces, strict=True)
    if (*starts, length) == (0, *stops):
        return [lax.concatenate([ad.instantiate_zeros(part) for part in parts], axis)]

    def padded(part: jax.Array, start: int, stop: int) -> jax.Array:
        config = [(0, 0, 0)] * part.ndim
        config[axis] = (start, length - stop, 0)
        return lax.pad(part, jnp.zeros((), part.dtype), config)

    return [reduce(lax.add, (padded(*piece) for piece in live))]


def _batch(
    primitive: Primitive,
    args: Sequence[jax.Array],
    dims: Sequence[int],
    *,
    axis: int,
    ranges: Ranges,
) -> tuple[list[jax.Array], list[int]]:
    (x,), (dim,) = args, dims
    return primitive.bind(x, axis=axis + (dim <= axis), ranges=ranges), [dim] * len(ranges)


_lower_to_slices = mlir.lower_fun(_slices, multiple_results=True)


def _lower_to_kernel(
    ctx: mlir.LoweringRuleContext, x: mlir.ir.Value, *, axis: int, ranges: Ranges
) -> Sequence[mlir.ir.Value]:
    gpu, (aval,) = targets.of_module(ctx.module_context), ctx.avals_in
    assert isinstance(aval, ShapedArray)
    if not (
        launch.available()
        and triton_compat.compiles_for(gpu.capability)
        and split_copy.supports(aval.dtype, ranges)
        and targets.is_per_device(ctx.module_context.axis_context)
    ):
        return _lower_to_slices(ctx, x, axis=axis, ranges=ranges)

    def kernel(array: jax.Array) -> Sequence[jax.Array]:
        whole = buffers.unviewed(array)
        return split_copy.split_copy(whole, axis=axis, ranges=ranges, capability=gpu.capability)

    plain = partial(_slices, axis=axis, ranges=ranges)
    return fallback.lower("building split_copy", Options(), ctx, [x], kernel, plain, is_kernel=True)


def _split_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    ad.deflinear2(primitive, _transpose)
    batching.primitive_batchers[primitive] = partial(_batch, primitive)
    mlir.register_lowering(primitive, _lower_to_slices)
    return primitive


split_view_p = _split_primitive("split_view")
split_copy_p = _split_primitive("split_copy")
mlir.register_lowering(split_copy_p, _lower_to_kernel, platform="cuda")
