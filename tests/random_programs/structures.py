"""Whole programs: the forms of a product, and the ways in which up to three of them meet."""

import dataclasses
import math

from tests.random_programs import elementwise
from tests.random_programs.builder import Builder, Shape, Value, slots
from tests.random_programs.epilogues import epilogue, transform
from tests.random_programs.operands import gather_along, operand

_ALGORITHM = ", precision='BF16_BF16_F32'"


@dataclasses.dataclass(frozen=True)
class Types:
    """A product's operand types, and the keyword arguments that say how it is computed."""

    lhs: str
    rhs: str
    options: str

    def contracting(self, k: int) -> "Types":
        """XLA's CPU back end cannot apply a bf16 algorithm to a product that sums nothing."""
        return self if k > 1 else Types(self.lhs, self.rhs, self.options.replace(_ALGORITHM, ""))


def _types(b: Builder, *, plain: bool = False) -> Types:
    """With `plain`, one float type for both operands, as gradients and chains need."""
    kinds = {"bf16": 9, "f16": 4, "f32": 1 if b.aligned else 7}
    kind = b.weighted(kinds if plain else kinds | {"int8": 2, "fp8": 1, "mixed": 1})
    b.features.add(f"{kind}_product")
    if kind == "int8":
        return Types("i8", "i8", ", preferred_element_type=i32")
    if kind == "fp8":
        lhs, rhs = b.pick((("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3")))
        return Types(lhs, rhs, f", preferred_element_type={b.pick(('f32', 'bf16'))}")
    if kind == "mixed":
        lhs, rhs = b.shuffled(b.pick((("bf16", "f32"), ("f16", "f32"), ("bf16", "i8"))))
        return Types(lhs, rhs, ", preferred_element_type=f32")
    if kind == "f32":
        precision = b.pick((None, "highest", "highest", "high", "F32_F32_F32"))
        return Types(kind, kind, f", precision={precision!r}" if precision else "")
    options = {"": 6, ", preferred_element_type=f32": 4}
    if kind == "bf16" and not plain:
        options[f"{_ALGORITHM}, preferred_element_type=f32"] = 1
    return Types(kind, kind, b.weighted(options))


def _depth(b: Builder) -> int:
    return b.weighted({0: 6 if b.aligned else 3, 1: 5, 2: 4, 3: 2, 4: 1})


def _activation(b: Builder, shape: Shape, types: Types) -> Value:
    return operand(b, shape, types.lhs, _depth(b))


def _weight(b: Builder, shape: Shape, types: Types, k: int) -> Value:
    return operand(b, shape, types.rhs, _depth(b), max(k, 1) ** -0.5)


def _axes(b: Builder, counts: dict[int, int], extent: int) -> Shape:
    """A role's extent, spread over a drawn number of axes."""
    shape: list[int] = []
    count = b.weighted(counts)
    for _ in range(count - 1):
        outer = b.divisor(extent) if b.chance(85) else 1
        if outer is None:
            outer = b.between(1, 3 if extent < 100 else 1)
        else:
            extent //= outer
        shape.append(outer)
    return (*shape, extent) if count else ()


def _rows(b: Builder) -> int:
    """Few rows get a schedule of their own, whatever the other extents are."""
    return b.pick((1, 2, 5, 8, 16, 33)) if b.chance(12) else b.extent()


def _matmul(b: Builder, x: Value, n: int, types: Types) -> Value:
    """`x @ w`, for a new weight stored either way round."""
    k, transposed = x.shape[-1], b.chance(30)
    types = types.contracting(k)
    w = _weight(b, (n, k) if transposed else (k, n), types, k)
    numbers = ((x.rank - 1,), (int(transposed),)), ((), ())
    if not (transposed or types.options) and types.lhs == types.rhs:
        return b.let("{0} @ {1}", x, w)
    return b.let(f"lax.dot_general({{0}}, {{1}}, {numbers}{types.options})", x, w)


def _input_rows(b: Builder, types: Types) -> Value:
    return _activation(b, (*_axes(b, {1: 3, 2: 1}, _rows(b)), b.extent()), types)


def layer(b: Builder) -> list[Value]:
    types = _types(b)
    return epilogue(b, _matmul(b, _input_rows(b, types), b.extent(), types))


def general_product(b: Builder) -> list[Value]:
    """Any number of batch, free and contracting axes, in any order."""
    types = _types(b)
    batch = tuple(b.pick((2, 1, 3)) for _ in range(b.weighted({0: 3, 1: 5, 2: 2})))
    limit = 288 if math.prod(batch) <= 2 else 128
    counts = {1: 12, 2: 6, 3: 1, 0: 1}
    m, n, k = (_axes(b, counts, min(e, limit)) for e in (_rows(b), b.extent(), b.extent()))

    def layout(**roles: Shape) -> tuple[Shape, Shape, Shape]:
        axes = [(role, i) for role, shape in roles.items() for i in range(len(shape))]
        axes = b.shuffled(axes) if b.chance(25 if b.aligned else 60) else axes
        where = (tuple(axes.index((r, i)) for i in range(len(roles[r]))) for r in ("k", "batch"))
        return tuple(roles[role][i] for role, i in axes), next(where), next(where)

    lhs_shape, lhs_k, lhs_batch = layout(batch=batch, m=m, k=k)
    rhs_shape, rhs_k, rhs_batch = layout(batch=batch, k=k, n=n)
    x, w = _activation(b, lhs_shape, types), _weight(b, rhs_shape, types, math.prod(k))
    numbers, types = ((lhs_k, rhs_k), (lhs_batch, rhs_batch)), types.contracting(math.prod(k))
    return epilogue(b, b.let(f"lax.dot_general({{0}}, {{1}}, {numbers}{types.options})", x, w))


def gram(b: Builder) -> list[Value]:
    """One value on both sides."""
    types = _types(b, plain=True)
    shape = b.extent(), b.extent()
    x = _weight(b, shape, types, math.isqrt(max(shape)))
    pair = b.pick(("{0}, {0}.T", "{0}.T, {0}"))
    return epilogue(b, b.let(f"jnp.dot({pair}{types.options})", x))


def siblings(b: Builder) -> list[Value]:
    """Products of one operand, which are combined, joined or returned apart."""
    types, n = _types(b), b.extent()
    x = _input_rows(b, types)
    fate = b.weighted({"combined": 3, "joined": 1, "apart": 1})
    widths = [n if fate == "combined" else b.extent() for _ in range(b.weighted({2: 3, 3: 1}))]
    result, *others = ys = [_matmul(b, x, width, types) for width in widths]
    if fate == "apart":
        return [transform(b, y, b.between(0, 2)) for y in ys]
    if fate == "joined":
        return epilogue(b, b.let(f"jnp.concatenate({slots(len(ys))}, axis=-1)", *ys))
    for y in others:
        result = elementwise.combine(b, result, y)
    return epilogue(b, result)


def sum_of_products(b: Builder) -> list[Value]:
    """Products with different operands and k that meet in one epilogue."""
    types, m, n = _types(b), _rows(b), b.extent()
    result, *others = (
        _matmul(b, _activation(b, (m, b.extent()), types), n, types) for _ in range(b.between(2, 3))
    )
    for y in others:
        result = (
            elementwise.combine(b, result, y) if b.chance(40) else b.let("{0} + {1}", result, y)
        )
    return epilogue(b, result)


def low_rank(b: Builder) -> list[Value]:
    types, n = _types(b, plain=True), b.extent()
    x = _input_rows(b, types)
    down = b.cast(_matmul(b, x, b.pick((8, 16) if b.aligned else (1, 3, 8)), types), types.lhs)
    return epilogue(b, b.let("{0} + {1}", _matmul(b, x, n, types), _matmul(b, down, n, types)))


def chain(b: Builder) -> list[Value]:
    """Each product feeds the next, so the work between them has two possible owners."""
    types = _types(b, plain=True)
    y, stored = _matmul(b, _input_rows(b, types), b.extent(), types), []
    for _ in range(b.weighted({1: 4, 2: 1})):
        y = b.cast(transform(b, y, b.between(0, 2)), types.lhs)
        if y.rank < 2 or y.shape[-1] > 300 or math.prod(y.shape[:-1]) > 600:
            break
        stored += [y] if b.chance(20) else []
        y = _matmul(b, y, b.extent(), types)
    return stored + epilogue(b, y)


def _gradients(b: Builder, product: str, x: Value, w: Value, *extents: Value) -> list[Value]:
    """The cotangents of `product`, a function of `x` and `w`, after an activation."""
    activations = ("{}", "jax.nn.relu({})", "jnp.tanh({})", "jax.nn.silu({})")
    body = b.pick(activations[:2] if b.exact else activations).replace("{}", product)
    y = b.let(body.replace("(x, w", "({0}, {1}"), x, w, *extents)
    cotangent = operand(b, y.shape, y.dtype, b.between(0, 1))
    template = f"jax.vjp(lambda x, w: {body}, {{0}}, {{1}})[1]({{{2 + len(extents)}}})"
    gradients = b.let_many(template, x, w, *extents, cotangent)
    return [transform(b, g, b.between(0, 1)) for g in gradients]


def gradient(b: Builder) -> list[Value]:
    types = _types(b, plain=True)
    x = _input_rows(b, types)
    w = _weight(b, (x.shape[-1], b.extent()), types, x.shape[-1])
    return _gradients(b, f"jnp.dot(x, w{types.options})", x, w)


def block_scaled(b: Builder) -> list[Value]:
    """A product for each block of k, scaled on both sides and summed."""
    types, blocks = _types(b), b.between(1, 4)
    m, n, k = _rows(b), min(b.extent(), 136), b.pick((32, 64, 128) if b.aligned else (5, 24, 33))
    x, w = _activation(b, (m, blocks, k), types), _weight(b, (blocks, k, n), types, blocks * k)
    numbers = ((2,), (1,)), ((1,), (0,))
    y = b.cast(b.let(f"lax.dot_general({{0}}, {{1}}, {numbers}{types.options})", x, w), "f32")
    scales = (b.input(shape, "f32") for shape in ((blocks, m, 1), (blocks, 1, n)))
    return epilogue(b, b.let("({0} * {1} * {2}).sum(0)", y, *scales))


def group_sizes(b: Builder, groups: int, rows: int) -> Value:
    """Sizes of which some are zero. They may leave rows over, or claim more than there are."""
    cover = b.weighted({"all": 16, "fewer": 9, "more": 4, "none": 1})
    total = {"all": rows, "fewer": b.between(0, rows), "more": rows + 9, "none": 0}[cover]
    shares = b.rng.random(groups) * (b.rng.random(groups) < 0.7)
    shares[b.between(0, groups - 1)] += 0.1
    sizes = b.rng.multinomial(total, shares / shares.sum())
    b.features.update(
        {"empty_group"} if (sizes == 0).any() else (), {"spare_rows"} if sizes.sum() < rows else ()
    )
    return b.given(sizes, "i32")


def _ragged_operands(b: Builder, types: Types) -> tuple[Value, Value, Value]:
    groups = b.pick((2, 1, 3, 5, 8))
    m, k, n = b.extent(), min(b.extent(), 136), min(b.extent(), 136)
    if b.chance(30):
        x = gather_along(b, _activation(b, (max(1, b.extent()), k), types), 0, (m,))
    else:
        x = _activation(b, (m, k), types)
    return x, _weight(b, (groups, k, n), types, k), group_sizes(b, groups, m)


def ragged_rows(b: Builder) -> list[Value]:
    types = _types(b, plain=b.chance(85))
    x, w, sizes = _ragged_operands(b, types)
    y = b.let(f"lax.ragged_dot({{0}}, {{1}}, {{2}}{types.options})", x, w, sizes)
    if y.size and b.chance(25):
        bias = b.input((w.shape[0], y.shape[1]), y.dtype)
        each_row = f"jnp.repeat({{1}}, {{2}}, axis=0, total_repeat_length={y.shape[0]})"
        y = b.let("{0} + " + each_row, y, bias, sizes)
    return epilogue(b, y)


def ragged_gradient(b: Builder) -> list[Value]:
    types = _types(b, plain=True)
    return _gradients(b, f"lax.ragged_dot(x, w, {{2}}{types.options})", *_ragged_operands(b, types))


def ragged_general(b: Builder) -> list[Value]:
    """The modes that `lax.ragged_dot` does not spell: ragged k, ragged batch, weights as [n, k]."""
    types, groups = _types(b, plain=True), b.pick((2, 1, 3, 5))
    rows, k, n = b.extent(), min(b.extent(), 136), min(b.extent(), 136)
    lhs, rhs, numbers = b.pick((
        ((rows, k), (rows, n), "(((0,), (0,)), ((), ())), [0], []"),
        ((k, rows), (rows, n), "(((1,), (0,)), ((), ())), [1], []"),
        ((rows, k), (groups, n, k), "(((1,), (2,)), ((), ())), [0], [0]"),
        ((4, k, n), (4, n, k), "(((2,), (1,)), ((0,), (0,))), [0], []"),
    ))  # fmt: skip
    if len(lhs) == 3:
        # JAX's ragged batch mode ignores the options, and any batch element outside the groups.
        types, sizes = dataclasses.replace(types, options=""), b.given([1, 0, 3], "i32")
    else:
        sizes = group_sizes(b, groups, rows)
    x, w = _activation(b, lhs, types), _weight(b, rhs, types, rows)
    numbers = f"lax.RaggedDotDimensionNumbers({numbers})"
    template = f"lax.ragged_dot_general({{0}}, {{1}}, {{2}}, {numbers}{types.options})"
    return epilogue(b, b.let(template, x, w, sizes))


STRUCTURES = {
    layer: 14, general_product: 12, gram: 1, siblings: 4, sum_of_products: 2, low_rank: 1,
    chain: 3, gradient: 2, block_scaled: 2, ragged_rows: 5, ragged_gradient: 2, ragged_general: 2,
}  # fmt: skip

#: A ragged product that is left to XLA spreads one group's NaN over the others.
RAGGED = (ragged_rows, ragged_gradient, ragged_general)
