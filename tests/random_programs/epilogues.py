"""What follows a product: steps that give one value, then an ending that gives the outputs.

A step or ending returns None, before it has made anything, if it does not apply.
"""

from tests.random_programs import elementwise, operands
from tests.random_programs.builder import (
    Builder,
    Value,
    fits,
    replaced,
    slots,
    subscript,
)
from tests.random_programs.subject import FLOATS


def transform(b: Builder, y: Value, count: int) -> Value:
    for _ in range(count):
        steps = b.weighted({ARITHMETIC: 5, MOVEMENTS: 3 * bool(y.rank), SPLITS: 2 * bool(y.rank)})
        y = b.one_of(steps, y) or y
    return y


def epilogue(b: Builder, y: Value) -> list[Value]:
    y = transform(b, y, b.weighted({0: 2, 1: 3, 2: 3, 3: 1, 4: 1}))
    endings = b.weighted({STORES: 6, REDUCTIONS: 4}) if y.rank and y.size else (store,)
    return b.one_of(endings, y) or [y]


def _axis(b: Builder, y: Value) -> tuple[int, int]:
    """An axis and its extent; most often the last, as in real layers."""
    axis = b.between(0, y.rank - 1) if b.chance(45) else y.rank - 1
    return axis, y.shape[axis]


def activate(b: Builder, y: Value) -> Value:
    return elementwise.unary(b, y)


def with_side_input(b: Builder, y: Value) -> Value:
    dtype = b.pick(FLOATS) if y.dtype in FLOATS and b.chance(20) else y.dtype
    return elementwise.combine(b, y, operands.side_input(b, y.shape, dtype))


def mask_result(b: Builder, y: Value) -> Value:
    return elementwise.masked(b, y)


def convert_result(b: Builder, y: Value) -> Value:
    return b.cast(y, b.pick(FLOATS) if y.dtype in FLOATS else "f32")


def reshape_result(b: Builder, y: Value) -> Value:
    return b.let(f"{{0}}.reshape({operands.regrouped(b, y.shape)})", y)


def transpose_result(b: Builder, y: Value) -> Value:
    return b.let(f"{{0}}.transpose({tuple(b.shuffled(range(y.rank))[::-1])})", y)


def reverse_result(b: Builder, y: Value) -> Value:
    return b.let(f"jnp.flip({{0}}, {_axis(b, y)[0]})", y)


def slice_result(b: Builder, y: Value) -> Value | None:
    axis, extent = _axis(b, y)
    start, width, _ = b.pieces(extent, 3)
    if not width:
        return None
    if b.chance(25):
        template = f"lax.dynamic_slice_in_dim({{0}}, {{1}}, {width}, axis={axis})"
        return b.let(template, y, b.indices((), extent))
    step = b.weighted({1: 4, 2: 1, 3: 1})
    return b.let("{0}" + subscript(axis, f"{start}:{start + width}:{step}"), y)


def grow_result(b: Builder, y: Value) -> Value | None:
    axis, extent = _axis(b, y)
    if not y.size or not fits(replaced(y.shape, axis, 2 * extent)):
        return None
    widths = [(b.margin(), b.margin()) if i == axis else (0, 0) for i in range(y.rank)]
    template = b.pick((
        f"jnp.pad({{0}}, {widths})",
        f"jnp.repeat({{0}}, 2, axis={axis})",
        f"jnp.broadcast_to({{0}}, {(2, *y.shape)})",
        None,
    ))  # fmt: skip
    return b.let(template, y) if template else operands.gather_along(b, y, axis, (extent,))


def _halves(b: Builder, y: Value, axis: int) -> list[Value]:
    extent = y.shape[axis]
    pairs = f"{{0}}.reshape({replaced(y.shape, axis, extent // 2, 2)})"
    template = b.pick((
        f"jnp.split({{0}}, 2, axis={axis})",
        f"lax.split({{0}}, {(extent // 2,) * 2}, axis={axis})",
        ", ".join("{0}" + subscript(axis, i) for i in (f":{extent // 2}", f"{extent // 2}:")),
        ", ".join("{0}" + subscript(axis, i) for i in ("0::2", "1::2")),
        f"jnp.unstack({pairs}, axis={axis + 1})",
    ))  # fmt: skip
    return b.let_many(template, y)


def gate(b: Builder, y: Value) -> Value | None:
    axis, extent = _axis(b, y)
    return None if extent % 2 else elementwise.combine(b, *_halves(b, y, axis))


def fold_pieces(b: Builder, y: Value) -> Value | None:
    axis, extent = _axis(b, y)
    if not (counts := [count for count in (3, 4) if extent % count == 0]):
        return None
    result, *pieces = b.let_many(f"jnp.split({{0}}, {b.pick(counts)}, axis={axis})", y)
    for piece in pieces:
        result = elementwise.combine(b, result, piece)
    return result


def rotary(b: Builder, y: Value) -> Value | None:
    if y.shape[-1] % 2 or not y.size:
        return None
    if heads := b.chance(50) and b.divisor(y.shape[-1] // 2):
        y = b.let(f"{{0}}.reshape({(*y.shape[:-1], heads, y.shape[-1] // heads)})", y)
    low, high = _halves(b, y, y.rank - 1)
    angles = (*elementwise.broadcastable(b, low.shape[:-1]), low.shape[-1])
    cos, sin = (b.input(angles, y.dtype) for _ in range(2))
    pair = "[{0} * {2} - {1} * {3}, {1} * {2} + {0} * {3}]"
    joins = (f"jnp.concatenate({pair}, -1)", f"jnp.stack({pair}, -1).reshape({y.shape})")
    return b.let(b.pick(joins), low, high, cos, sin)


def _pieces(b: Builder, y: Value, axis: int) -> list[Value]:
    widths = tuple(b.pieces(y.shape[axis], b.between(2, 4)))
    return b.let_many(f"lax.split({{0}}, {widths}, axis={axis})", y)


def concatenated_outputs(b: Builder, y: Value) -> Value:
    axis, _ = _axis(b, y)
    pieces = [elementwise.unary(b, p) if b.chance(60) else p for p in _pieces(b, y, axis)]
    if b.chance(25):
        pieces.append(b.input(replaced(y.shape, axis, b.margin()), y.dtype))
    return b.let(f"jnp.concatenate({slots(len(pieces))}, axis={axis})", *b.shuffled(pieces))


def store(b: Builder, y: Value) -> list[Value]:
    return [y]


def store_narrow(b: Builder, y: Value) -> list[Value]:
    template = b.pick((
        "{0}.astype(i8)",
        "jnp.round(4 * {0}).astype(i8)",
        "{0}.astype(u8)",
        "{0}.astype(i32)",
        "{0} > 0",
        "jnp.clip({0}, -400, 400).astype(e4m3)",
        "{0}.astype(e5m2)",
        "jnp.clip({0}, -8, 7).astype(i4)",
    ))  # fmt: skip
    return [b.let(template, y)]


def store_and_use(b: Builder, y: Value) -> list[Value]:
    return [y, transform(b, y, b.between(1, 2))]


def several_outputs(b: Builder, y: Value) -> list[Value]:
    return [transform(b, piece, b.between(0, 2)) for piece in _pieces(b, y, _axis(b, y)[0])]


def _reduced_axis(b: Builder, y: Value) -> tuple[Value, int]:
    """`y` and an axis of it, which may be a part of one of the product's."""
    axis, extent = _axis(b, y)
    if extent == 1 and b.chance(80):
        axis, extent = y.shape.index(max(y.shape)), max(y.shape)
    if count := b.chance(25) and b.divisor(extent):
        b.features.add("part_of_axis")
        y = b.let(f"{{0}}.reshape({replaced(y.shape, axis, count, extent // count)})", y)
        axis += b.between(0, 1)
    return y, axis


def reduce(b: Builder, y: Value) -> list[Value]:
    stored = [y] if b.chance(25) else []
    y, axis = _reduced_axis(b, y)
    results = []
    for _ in range(b.weighted({1: 3, 2: 1})):
        op = b.pick(("sum", "max", "min", "argmax", "argmin", "sum", "sum" if b.exact else "mean"))
        b.features.add(op)
        axes: int | tuple[int, ...] | None = axis
        if not op.startswith("arg") and b.chance(30):
            axes = b.pick((None, tuple(sorted({axis, b.between(0, y.rank - 1)}))))
        keep = ", keepdims=True" if b.chance(20) else ""
        results.append(b.let(f"jnp.{op}({{0}}, axis={axes}{keep})", y))
    return stored + [elementwise.unary(b, r) if _continues(b, r) else r for r in results]


def _continues(b: Builder, result: Value) -> bool:
    return result.dtype in FLOATS and b.chance(20)


def logsumexp(b: Builder, y: Value) -> list[Value] | None:
    if b.exact or y.dtype not in FLOATS:
        return None
    y, axis = _reduced_axis(b, y)
    if b.chance(30):
        # Some masks leave whole rows of minus infinity.
        keep = b.input(elementwise.broadcastable(b, y.shape), "pred")
        y = b.let("jnp.where({1}, {0}, -jnp.inf)", y, keep)
    if b.chance(30):
        top = b.let(f"{{0}}.max({axis}, keepdims=True)", y)
        return [top, b.let(f"jnp.exp({{0}} - {{1}}).sum({axis})", y, top)]
    return [b.let(f"jax.nn.{b.weighted({'logsumexp': 4, 'softmax': 1})}({{0}}, axis={axis})", y)]


def pick_label(b: Builder, y: Value) -> list[Value]:
    classes = y.shape[-1]
    labels = b.indices(y.shape[:-1], classes, hostile=b.chance(25))
    template = b.pick((
        "jnp.take_along_axis({0}, {1}[..., None], axis=-1)[..., 0]",
        "jnp.take_along_axis({0}, {1}[..., None], axis=-1, mode='clip')[..., 0]",
        f"jnp.sum({{0}} * jax.nn.one_hot({{1}}, {classes}, dtype={y.dtype}), axis=-1)",
    ))  # fmt: skip
    if b.exact or y.dtype not in FLOATS:
        return [b.let(template, y, labels)]
    if b.chance(30):
        loss = b.let(f"-{template}", b.let("jax.nn.log_softmax({0})", y), labels)
    else:
        loss = b.let(f"jax.nn.logsumexp({{0}}, axis=-1) - {template}", y, labels)
    return [b.let("{0}.mean()", loss) if b.chance(30) else loss]


ARITHMETIC = (activate, with_side_input, activate, with_side_input, mask_result, convert_result)
MOVEMENTS = (
    reshape_result, transpose_result, reshape_result, transpose_result, reverse_result,
    slice_result, grow_result,
)  # fmt: skip
SPLITS = (gate, gate, fold_pieces, rotary, concatenated_outputs)
STORES = (store, store, store, store, store_narrow, store_and_use, several_outputs, several_outputs)
REDUCTIONS = (reduce, reduce, reduce, reduce, logsumexp, pick_label)
