"""Operands of a given shape and type, generated backwards from the product.

A step takes the wanted shape and type, and `source`, which makes whatever it needs in turn. It
returns None, before it has made anything, if it does not apply.
"""

from collections.abc import Callable

import numpy as np

from tests.random_programs import elementwise
from tests.random_programs.builder import (
    Builder,
    Shape,
    Value,
    fits,
    replaced,
    slots,
    subscript,
)
from tests.random_programs.subject import FLOATS

type Source = Callable[[Shape, str], Value]

GATHERS = (
    "{0}<{1}>",
    "jnp.take({0}, {1}, axis=AXIS, mode='clip')",
    "jnp.take({0}, {1}, axis=AXIS, mode='wrap')",
    "jnp.take({0}, {1}, axis=AXIS, mode='fill', fill_value=1)",
    "{0}.at<{1}>.get(mode='fill', fill_value=0)",
    "{0}.at<{1}>.get(mode='clip', wrap_negative_indices=False)",
)


def operand(b: Builder, shape: Shape, dtype: str, depth: int, scale: float = 1.0) -> Value:
    """A value that is `depth` steps away from the arguments, with elements of about `scale`."""
    if depth <= 0 or not shape:
        return b.input(shape, dtype, scale)
    depths = iter([depth - 1])

    def source(shape: Shape, dtype: str) -> Value:
        # Only a step's first source is deep, or programs would grow exponentially.
        return operand(b, shape, dtype, next(depths, min(depth - 1, 1)), scale)

    steps = b.weighted({
        MOVEMENTS: 5,
        ARITHMETIC: 3 * elementwise.computes(dtype),
        DECODINGS: 2 * (dtype in FLOATS),
    })  # fmt: skip
    return b.one_of(steps, shape, dtype, source) or source(shape, dtype)


def side_input(b: Builder, shape: Shape, dtype: str) -> Value:
    """A bias, scale or residual for a value of `shape`."""
    return operand(b, elementwise.broadcastable(b, shape), dtype, int(b.chance(30)))


def gather_along(b: Builder, table: Value, axis: int, shape: Shape) -> Value:
    """Replaces an axis of `table` by `shape`, with indices that need not be in range."""
    template = b.pick(GATHERS)
    if b.nans and table.dtype in FLOATS and b.chance(4):
        template = "jnp.take({0}, {1}, axis=AXIS)"  # Fills with NaN.
    template = template.replace("<{1}>", subscript(axis, "{1}")).replace("AXIS", str(axis))
    return b.let(template, table, b.indices(shape, table.shape[axis], hostile=b.chance(70)))


def regrouped(b: Builder, shape: Shape) -> Shape:
    """Another shape of the same size: two axes merged, one split, two swapped, or a 1 added."""
    axis = b.between(0, len(shape) - 1)
    kind = b.pick(("split", "merge", "split", "merge", "unit", "swap"))
    if kind == "merge" and axis + 1 < len(shape):
        return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    if kind == "swap" and axis + 1 < len(shape):
        return (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :])
    if kind != "unit" and (count := b.divisor(shape[axis])):
        return replaced(shape, axis, count, shape[axis] // count)
    return replaced(shape, axis, *b.shuffled((1, shape[axis])))


def _axis(b: Builder, shape: Shape) -> tuple[int, int]:
    axis = b.between(0, len(shape) - 1)
    return axis, shape[axis]


def broadcast(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    lost, _ = _axis(b, shape)
    fates = [
        b.pick(("gone", "unit")) if i == lost or b.chance(15) else "" for i in range(len(shape))
    ]
    kept = tuple(i for i, fate in enumerate(fates) if fate != "gone")
    x = source(tuple(1 if fates[i] else shape[i] for i in kept), dtype)
    return b.let(f"lax.broadcast_in_dim({{0}}, {shape}, {kept})", x)


def reshape(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    return b.let(f"{{0}}.reshape({shape})", source(regrouped(b, shape), dtype))


def transpose(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    if len(shape) < 2:
        return None
    order = tuple(b.shuffled(range(len(shape)))[::-1])
    x = source(tuple(shape[i] for i in np.argsort(order)), dtype)
    return b.let(f"{{0}}.transpose({order})", x)


def reverse(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    return b.let(f"jnp.flip({{0}}, {_axis(b, shape)[0]})", source(shape, dtype))


def squeeze(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    axis = b.between(0, len(shape))
    return b.let(f"{{0}}.squeeze({axis})", source((*shape[:axis], 1, *shape[axis:]), dtype))


def repeat(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    if not extent:
        return None
    count = b.divisor(extent) if b.chance(75) else None
    count = count or b.between(2, 5)
    start = b.between(0, count - 1) if extent % count else 0
    x = source(replaced(shape, axis, -(-(start + extent) // count)), dtype)
    x = b.let(f"jnp.repeat({{0}}, {count}, axis={axis})", x)
    # A slice of a repeat that starts inside a run has no strided form.
    return x if x.shape == shape else b.let("{0}" + subscript(axis, f"{start}:{start + extent}"), x)


def tile(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    if not (count := b.divisor(extent)):
        return None
    x = source(replaced(shape, axis, extent // count), dtype)
    return b.let(f"jnp.tile({{0}}, {replaced((1,) * len(shape), axis, count)})", x)


def static_slice(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    start, step = b.margin(), b.weighted({1: 12 if b.aligned else 4, 2: 2, 3: 1})
    stop = start + extent * step
    whole = replaced(shape, axis, stop + b.margin())
    if not fits(whole):
        return None
    if dtype in FLOATS and b.chance(35):
        data = np.full(whole, np.nan)
        data[(slice(None),) * axis + (slice(start, stop, step),)] = b.data(shape, dtype, 0.5)
        x = b.given(data, dtype)
        b.features.add("nan_outside_slice")
    else:
        x = source(whole, dtype)
    if b.chance(50):
        return b.let(f"lax.slice_in_dim({{0}}, {start}, {stop}, {step}, axis={axis})", x)
    return b.let("{0}" + subscript(axis, f"{start}:{stop}:{step}"), x)


def split_piece(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    count = b.between(2, 3)
    stacked = (*shape[:axis], count, *shape[axis:])
    if not fits(joined := replaced(shape, axis, count * extent)):
        return None
    template, whole = b.pick((
        (f"jnp.split({{0}}, {count}, axis={axis})", joined),
        (f"jnp.unstack({{0}}, axis={axis})", stacked),
    ))  # fmt: skip
    return b.pick(b.let_many(template, source(whole, dtype)))


def dynamic_slice(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    if b.chance(30) and fits(layers := (3, *shape)):
        return b.let("{0}[{1}]", source(layers, dtype), b.indices((), 3))
    if not fits(whole := replaced(shape, axis, extent + b.margin() + b.grain)):
        return None
    x, start = source(whole, dtype), b.indices((), whole[axis])
    return b.let(f"lax.dynamic_slice_in_dim({{0}}, {{1}}, {extent}, axis={axis})", x, start)


def pad(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    interior = b.weighted({0: 12 if b.aligned else 4, 1: 1, 2: 1})
    low, _, high = b.pieces(extent, 3)
    low, high = (-b.margin() if b.chance(25) else width for width in (low, high))
    count = max(1, (extent - low - high + interior) // (interior + 1))
    high = extent - low - count - (count - 1) * interior
    if not fits(inner := replaced(shape, axis, count)):
        return None
    config = [(low, high, interior) if i == axis else (0, 0, 0) for i in range(len(shape))]
    x = source(inner, dtype)
    if b.chance(25):
        return b.let(f"lax.pad({{0}}, {{1}}, {config})", x, b.input((), dtype))
    return b.let(f"lax.pad({{0}}, jnp.array({b.between(0, 1)}, {dtype}), {config})", x)


def concatenate(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    axis, extent = _axis(b, shape)
    xs = [
        source(replaced(shape, axis, width), dtype) for width in b.pieces(extent, b.between(2, 3))
    ]
    return b.let(f"jnp.concatenate({slots(len(xs))}, axis={axis})", *xs)


def stack(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    if not (counts := [count for count in (2, 3, 4) if extent % count == 0]):
        return None
    count = b.pick(counts)
    xs = [source(replaced(shape, axis, extent // count), dtype) for _ in range(count)]
    return b.let(f"jnp.stack({slots(count)}, axis={axis + b.between(0, 1)}).reshape({shape})", *xs)


def gather(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis = 0 if b.chance(60) else _axis(b, shape)[0]
    taken = shape[axis : axis + (2 if axis + 2 < len(shape) and b.chance(40) else 1)]
    table = (*shape[:axis], max(1, b.extent()), *shape[axis + len(taken) :])
    return gather_along(b, source(table, dtype), axis, taken) if fits(table) else None


def unary(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    return elementwise.unary(b, source(shape, dtype))


def binary(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    return elementwise.combine(b, source(shape, dtype), side_input(b, shape, dtype))


def outer_sum(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    """Two broadcasts along different axes, so that no argument has the operand's size."""
    if len(shape) < 2:
        return None
    axes = b.shuffled(range(len(shape)))[:2]
    return elementwise.combine(b, *(source(replaced(shape, axis, 1), dtype) for axis in axes))


def mask(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    return elementwise.masked(b, source(shape, dtype))


def normalise(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    if b.exact or dtype not in FLOATS or shape[-1] < 4:
        return None
    x = b.cast(source(shape, dtype), "f32")
    if b.chance(50):
        x = b.let("{0} - {0}.mean(-1, keepdims=True)", x)
    return b.cast(b.let("{0} * lax.rsqrt(jnp.mean({0} * {0}, -1, keepdims=True) + 0.01)", x), dtype)


def convert(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    stored = b.pick([t for t in (*FLOATS, "e4m3", "e5m2", "e2m1", "pred") if t != dtype])
    return b.cast(source(shape, stored), dtype)


def dequantise(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    stored = b.pick(("i8", "i4", "u8", "u4", "e4m3", "e5m2", "e2m1"))
    size = {"i8": 100, "u8": 150, "i4": 5, "u4": 8}.get(stored, 1)
    return _scaled(b, b.cast(source(shape, stored), dtype), size)


def nibbles(b: Builder, shape: Shape, dtype: str, source: Source) -> Value | None:
    axis, extent = _axis(b, shape)
    word, count = b.pick((("u8", 2), ("i8", 2), ("i32", 8), ("u32", 8)))
    if extent % count:
        return None
    packed_shape = replaced(shape, axis, extent // count)
    packed = b.given(b.rng.integers(0, 16**count, packed_shape), word)
    if count == 2:
        pair = "[({0} << 4) >> 4, {0} >> 4]" if word == "i8" else "[{0} & 15, {0} >> 4]"
        codes = b.let(f"jnp.stack({pair}, axis={axis + b.between(0, 1)}).reshape({shape})", packed)
    else:
        along = (count, *(1,) * (len(shape) - axis - 1))
        shifts = b.let(f"4 * jnp.arange({count}, dtype={word}).reshape({along})")
        template = f"((jnp.expand_dims({{0}}, {axis + 1}) >> {{1}}) & 15).reshape({shape})"
        codes = b.let(template, packed, shifts)
    if word != "i8" and b.chance(30):
        return _scaled(b, b.let("{0}[{1}]", b.input((16,), dtype), codes), 1)
    values = b.cast(codes, dtype)
    return _scaled(b, values if word == "i8" else b.let("{0} - 8", values), 5)


def lookup(b: Builder, shape: Shape, dtype: str, source: Source) -> Value:
    codes = b.cast(source(shape, "u4"), b.pick(("i32", "u8")))
    return _scaled(b, b.let("{0}[{1}]", b.input((16,), dtype), codes), 1)


def _scaled(b: Builder, x: Value, size: float) -> Value:
    """`x`, perhaps less a zero point, times a scale for the tensor, a channel, group or block."""
    shape = x.shape
    axis, extent = _axis(b, shape)
    kind = b.pick(("group", "channel", "group", "block", "tensor"))
    groups = b.divisor(extent) if kind in ("group", "block") else None
    if groups is None:
        scales = () if kind == "tensor" else replaced(shape, axis, 1)
        return b.let("{0} * {1}", x, b.input(scales, x.dtype, 0.3 / size))
    b.features.add(f"{kind}_scales")
    counts = [(b.divisor(n) or n) if kind == "block" else n for n in shape]
    counts[axis] = groups
    grouped = [i for i, n in enumerate(shape) if counts[i] != n or i == axis]
    split, scales = shape, tuple(counts)
    for i in reversed(grouped):
        split = replaced(split, i, counts[i], shape[i] // counts[i])
        scales = replaced(scales, i, counts[i], 1)
    spelling = b.pick(("reshape", "repeat", "einsum"))
    if spelling == "repeat":
        scale = b.input(tuple(counts), x.dtype, 0.3 / size)
        for i in grouped:
            scale = b.let(f"jnp.repeat({{0}}, {shape[i] // counts[i]}, axis={i})", scale)
        return b.let("{0} * {1}", x, scale)
    x = b.let(f"{{0}}.reshape({split})", x)
    if b.chance(30):
        x = b.let("{0} - {1}", x, b.input(scales, x.dtype, size / 2))
    if spelling == "einsum" and len(grouped) == 1 and x.size:
        axes = "abcdefghijklmnop"[: len(split)]
        formula = f"{axes},{axes.replace(axes[axis + 1], '')}->{axes}"
        scale = b.input(tuple(counts), x.dtype, 0.3 / size)
        return b.let(f"jnp.einsum('{formula}', {{0}}, {{1}}).reshape({shape})", x, scale)
    return b.let(f"({{0}} * {{1}}).reshape({shape})", x, b.input(scales, x.dtype, 0.3 / size))


MOVEMENTS = (
    broadcast, reshape, transpose, reverse, squeeze, repeat, tile, static_slice, split_piece,
    dynamic_slice, pad, concatenate, stack, gather,
)  # fmt: skip
ARITHMETIC = (unary, binary, unary, binary, binary, outer_sum, mask, normalise)
DECODINGS = (convert, dequantise, dequantise, dequantise, nibbles, lookup)
