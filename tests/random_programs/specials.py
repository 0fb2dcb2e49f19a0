"""Masks and special values, on which a rewrite or a rule may be no identity.

The spellings are those of the idioms that the analysis restates, and near misses of them.
"""

import jax.numpy as jnp
import numpy as np

from tests.random_programs import elementwise
from tests.random_programs.builder import Builder, Value
from tests.random_programs.subject import DTYPES

_SHIFTS = (
    "{0}.max(1, keepdims=True)",
    "{0}.max(1, keepdims=True, initial=-1e4)",
    "{0}.max(1, keepdims=True, initial=0)",
    "jnp.maximum({0}.max(1, keepdims=True), jnp.finfo({0}.dtype).min)",
    "lax.stop_gradient(jnp.nan_to_num({0}.max(1, keepdims=True), neginf=0))",
    "{0}.max(1, keepdims=True) + 1",
    "{0}.max(0, keepdims=True)",
    "{0}.max()",
    "{0}[:, :1]",
    "2",
)
_ROW_STATISTICS = (
    "jax.nn.logsumexp({0}, 1)",
    "jax.nn.logsumexp({0}, 1, where={1})",
    "jax.nn.logsumexp({0}, 1, b={1}.astype({0}.dtype))",
    "jax.nn.softmax({0})",
    "jax.nn.softmax({0}, where={1})",
    "jax.nn.log_softmax({0})",
    "{0}.max(1, where={1}, initial=-jnp.inf)",
    "{0}.argmax(1)",
    "{0}.argmin(1)",
    "{0}.sum(1, where={1})",
)
_TARGET_LOSSES = (
    "({1}.astype({0}.dtype) * jax.nn.log_softmax({0})).sum(1)",
    "(jax.nn.log_softmax({0}) * {1}).sum(1)",
    "jnp.where({1}, jax.nn.log_softmax({0}), 0).sum(1)",
    "jnp.where({1}, {0} - jax.nn.logsumexp({0}, 1, keepdims=True), 0).sum(1)",
    "jnp.where({1}, jax.nn.log_softmax({0}), 1).sum(1)",
    "({1}.astype({0}.dtype) * jax.nn.log_softmax({0}, 0)).sum(1)",
)
_POINTS = "lax.GatherDimensionNumbers((), (0, 1), (0, 1)), (1, 1), mode='clip'"
_PERMUTATIONS = (
    "jnp.argsort(jnp.argsort({1}))",
    "jnp.argsort(jnp.argsort({1}, descending=True))",
    "jnp.argsort(jnp.argsort({1}), descending=True)",
    "lax.sort_key_val(lax.sort_key_val({1}, lax.iota(f32, ROWS))[1], lax.iota(f32, ROWS))[1]",
    "jnp.zeros_like({0}).at[jnp.argsort({1})].set({0})",
    "jnp.ones_like({0}).at[jnp.argsort({1})].add({0})",
    "jnp.ones_like({0}).at[jnp.argsort({1})[1:]].set({0}[1:])",
    "jnp.zeros_like({0}).at[jnp.argsort({1}) // 2].max({0})",
    "jnp.bincount({1}, length=5)",
    "jnp.ones(5, i32).at[{1}].add(2)",
    "jnp.zeros(5, i32).at[{1}].add(1, mode='clip')",
)


def _planted(b: Builder, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Value:
    """Random floats, and a few that are special."""
    info, data = jnp.finfo(DTYPES[dtype]), b.data(shape, dtype, scale)
    specials = (-np.inf, float(info.min), np.inf, np.nan, -0.0, float(info.smallest_normal))
    for _ in range(b.between(1, 2)):
        data.flat[b.between(0, data.size - 1)] = b.pick(specials)
    b.features.add("planted")
    return b.given(data, dtype)


def _mask(b: Builder, shape: tuple[int, int]) -> Value:
    """It leaves some row nothing, some row one element, and perhaps no row its first columns."""
    keep = b.rng.random(shape) < b.pick((0.6, 0.95, 0.15))
    keep[:, : b.pick((0, 0, shape[1] * 3 // 4))] = False
    keep[b.between(0, shape[0] - 1)] = np.arange(shape[1]) == b.between(0, shape[1] - 1)
    keep[b.between(0, shape[0] - 1)] &= b.chance(15)
    return b.given(keep, "pred")


def _product(b: Builder) -> Value:
    dtype = b.weighted({"f32": 4, "bf16": 4, "f16": 2})
    m, k = b.small_extent(), b.small_extent()
    n = b.pick((264, 300)) if b.chance(20) else b.small_extent()  # Some rows span several tiles.
    x, w = b.input((m, k), dtype), b.input((k, n), dtype, k**-0.5)
    wide = ", preferred_element_type=f32" if b.chance(40) else ""
    return b.let(f"jnp.dot({{0}}, {{1}}{wide})", x, w)


def _logits(b: Builder) -> Value:
    y = _product(b)
    lowest = "jnp.finfo({0}.dtype).min"
    match b.option({"filled": 6, "mask_added": 1, "special_bias": 2, "ties": 1, "unmasked": 1}):
        case "filled":
            fill = b.pick(("-jnp.inf", lowest, "-jnp.inf", lowest, f"0.7 * {lowest}", "-3e4"))
            return b.let(f"jnp.where({{1}}, {{0}}, {fill})", y, _mask(b, y.shape))
        case "mask_added":
            fill = b.pick(("-jnp.inf", f"0.5 * {lowest}"))
            return b.let(f"{{0}} + jnp.where({{1}}, 0, {fill})", y, _mask(b, y.shape))
        case "special_bias":
            return b.let("{0} + {1}", y, _planted(b, b.pick((y.shape, y.shape[1:])), y.dtype))
        case "ties":
            return b.let("jnp.clip({0}, -0.5, 0.5)", y)
    return y


def sum_of_exponentials(b: Builder) -> list[Value]:
    s = _logits(b)
    total = b.let(f"jnp.exp({{0}} - ({b.pick(_SHIFTS)})).sum({b.weighted({1: 6, 0: 1})})", s)
    return [b.let("jnp.log({0})", total) if b.chance(25) else total]


def row_statistic(b: Builder) -> list[Value]:
    s = _logits(b)
    return [b.let(b.pick(_ROW_STATISTICS), s, _mask(b, s.shape))]


def loss_of_targets(b: Builder) -> list[Value]:
    s = _logits(b)
    if b.option({"several_targets": 2, "one_target": 1}) == "one_target":
        labels = b.indices(s.shape[:1], s.shape[1], hostile=b.chance(40))
        targets = b.let(f"jax.nn.one_hot({{0}}, {s.shape[1]}, dtype=pred)", labels)
    else:
        targets = b.input(s.shape, "pred")
    return [b.let(b.pick(_TARGET_LOSSES), s, targets)]


def picked_elements(b: Builder) -> list[Value]:
    """A label from each row, or a gather that only looks like one."""
    has_zeros = b.chance(40)
    if has_zeros:
        signed_zeros = ("-jax.nn.relu({0})", "jnp.where({0} > 0, {0}, -0.0)")
        s = b.let(b.pick(signed_zeros), _product(b))
    else:
        s = _logits(b)
    m, n = s.shape
    labels = b.given(b.rng.integers(0, n, m), "i32")
    half = m // 2
    template = b.pick((
        "jnp.take_along_axis({0}, {1}[:, None], 1)",
        f"{{0}}[jnp.arange({m}), {{1}}]",
        "jax.vmap(lambda row, i: row[i])({0}, {1})",
        f"{{0}}[jnp.arange({m})[::-1], {{1}}]",
        f"{{0}}[jnp.arange({m}) // 2, {{1}}]",
        f"{{0}}[{{1}} % {m}, jnp.arange({m}) % {n}]",
        f"lax.gather({{0}}, jnp.stack([jnp.arange({m}), {{1}}], 1), {_POINTS})",
        f"lax.gather({{0}}, jnp.stack([{{1}}, jnp.arange({m})], 1), {_POINTS})",
        f"lax.gather({{0}}, jnp.concatenate([jnp.arange({2 * half}).reshape(-1, 2), "
        f"jnp.stack([{{1}}, {{1}}], 1)[{half}:]]), {_POINTS})",
    ))  # fmt: skip
    picked = b.let(template, s, labels)
    return [b.let("1 / {0}", picked) if has_zeros else picked]


def permutation(b: Builder) -> list[Value]:
    """Sorts, scatters and counts beside a product, with tied and hostile keys."""
    y = _product(b)
    keys = b.given(b.rng.integers(-2, 7, y.shape[0]), "i32")
    return [y, b.let(b.pick(_PERMUTATIONS).replace("ROWS", str(y.shape[0])), y, keys)]


def special_operands(b: Builder) -> list[Value]:
    """Special values through elementwise work, on either side of a product."""
    dtype, (m, k, n) = b.pick(("bf16", "f16", "f32")), (b.small_extent() for _ in range(3))
    side = b.pick((0, 1))
    x = elementwise.unary(b, _planted(b, (m, k), dtype)) if side else b.input((m, k), dtype)
    y = b.let("{0} @ {1}", x, b.input((k, n), dtype, k**-0.5))
    y = y if side else elementwise.combine(b, y, _planted(b, (m, n), dtype))
    return [elementwise.unary(b, y)]


def edge_of_range(b: Builder) -> list[Value]:
    """A value among its type's subnormal or largest numbers, which a checkpoint may save."""
    narrow = b.pick(("f16", "f16", "e4m3", "e5m2"))
    dtype = "f16" if narrow == "f16" and b.chance(70) else b.pick(("bf16", "f32"))
    info = jnp.finfo(DTYPES[narrow])
    is_tiny = b.option({"subnormal": 3, "largest": 2}) == "subnormal"
    size = float(info.smallest_normal) / 2 if is_tiny else float(info.max) / 2.5
    m, k, n = (b.small_extent() for _ in range(3))
    y = b.let(
        "{0} @ {1}", b.input((m, k), dtype, size**0.5), b.input((k, n), dtype, (size / k) ** 0.5)
    )
    if not is_tiny:
        y = b.let(f"jnp.clip({{0}}, {0.9 * float(info.min)}, {0.9 * float(info.max)})", y)
    own_format = f"lax.reduce_precision({{0}}, {info.nexp}, {info.nmant})"
    y = b.let(b.weighted({"named({0}, 'kept')": 2, own_format: 1}), b.cast(y, narrow))
    y = b.let(f"{{0}}.astype(f32) * {1 / size}", y)
    b.features.update({"wants_gradient", "wants_checkpoint"} if b.chance(60) else ())
    return [b.let(b.pick(("jnp.tanh({0})", "jnp.square({0})", "jax.nn.silu({0})")), y)]


STRUCTURES = {
    sum_of_exponentials: 4, row_statistic: 3, loss_of_targets: 4, picked_elements: 3,
    permutation: 2, special_operands: 2, edge_of_range: 4,
}  # fmt: skip
