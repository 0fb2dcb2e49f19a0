"""Products that feed products, at extents where one kernel could hold both."""

from tests.random_programs import attention
from tests.random_programs.builder import Builder, Value

_ACTIVATIONS = (
    "jax.nn.relu({0})", "jax.nn.gelu({0})", "jnp.tanh({0})", "jax.nn.silu({0})", "jnp.sin({0})",
    "{0}",
)  # fmt: skip


_NORMS = (
    "{0} * jax.lax.rsqrt(jnp.mean({0} * {0}, -1, keepdims=True) + 1e-3)",
    "{0} - {0}.mean(-1, keepdims=True)",
    "jnp.tanh({0})",
)


def _dtype(b: Builder) -> str:
    return b.weighted({"bf16": 6, "f16": 2, "f32": 2})


def _rows(b: Builder) -> tuple[int, ...]:
    rows = b.pick((256, 128, 64) if b.aligned else (150, 70, 3, 261))
    return (2, rows) if b.chance(20) else (rows,)


def _dense(b: Builder, x: Value, width: int, dtype: str) -> Value:
    x, k = b.cast(x, dtype), x.shape[-1]
    wide = ", preferred_element_type=f32" if b.chance(30) else ""
    if b.chance(20):
        return b.let(f"jnp.dot({{0}}, {{1}}.T{wide})", x, b.input((width, k), dtype, k**-0.5))
    return b.let(f"jnp.dot({{0}}, {{1}}{wide})", x, b.input((k, width), dtype, k**-0.5))


def narrow_mlp(b: Builder) -> list[Value]:
    dtype, stored = _dtype(b), []
    x = b.input((*_rows(b), b.small_extent()), dtype)
    for _ in range(b.weighted({1: 4, 2: 2, 3: 2})):
        y = _dense(b, x, x.shape[-1] if b.chance(50) else b.small_extent(), dtype)
        if b.chance(60):
            y = b.let("{0} + {1}", y, b.input(y.shape[-1:], y.dtype))
        y = b.let(b.pick(_ACTIVATIONS), y)
        if b.chance(15):
            y = b.let("{0} * {1}", y, _dense(b, x, y.shape[-1], dtype))
        x = b.let("{0} + {1}", x, y) if x.shape == y.shape and b.chance(30) else y
        stored += [x] * b.chance(10)
    return [_dense(b, x, b.pick((16, 5, 64, 1)), dtype), *stored]


def wide_mlp(b: Builder) -> list[Value]:
    """The hidden layer takes several tiles, so a loop holds what the prologue computed."""
    dtype = _dtype(b)
    x = b.input((*_rows(b), b.pick((128, 64) if b.aligned else (72, 128, 120))), dtype)
    h = b.let(b.pick(_NORMS), x)
    y = _dense(b, h, b.pick((512, 384) if b.aligned else (520, 300)), dtype)
    if b.chance(25):  # No chain: the norm's sum may go in the k loop, or a cluster hold the row.
        return [b.let(b.pick(_NORMS), y)]
    y = _dense(b, b.let(b.pick(_ACTIVATIONS), y), x.shape[-1], dtype)
    return [b.let("{0} + {1}", x, y) if b.chance(50) else y]


def adapter(b: Builder) -> list[Value]:
    """A product, plus one of low rank."""
    dtype, n = _dtype(b), b.small_extent()
    x = b.input((*_rows(b), b.small_extent()), dtype)
    down = b.let(b.pick(("{0}", "2 * {0}")), _dense(b, x, b.pick((8, 16, 4)), dtype))
    return [b.let("{0} + 0.5 * {1}", _dense(b, x, n, dtype), _dense(b, down, n, dtype))]


def kernel_matrix(b: Builder) -> list[Value]:
    """A function of the distances between points, times a few vectors."""
    dtype, k = _dtype(b), b.small_extent()
    x, y = (b.input((_rows(b)[-1], k), dtype, k**-0.5) for _ in range(2))
    squared = b.let(
        "jnp.sum({0} * {0}, 1)[:, None] + jnp.sum({1} * {1}, 1) - 2 * {0} @ {1}.T", x, y
    )
    kernel = b.let(
        b.pick(("jnp.exp(-{0})", "1 / (1 + jnp.abs({0}))", "jax.nn.softmax(-4 * {0})")), squared
    )
    return [_dense(b, kernel, b.pick((16, 5, 1)), dtype)]


def cross_entropy(b: Builder) -> list[Value]:
    """Its gradient is a chain through the logits."""
    dtype, classes = _dtype(b), b.pick((384, 256) if b.aligned else (300, 515, 50))
    logits = b.cast(_dense(b, b.input((*_rows(b), b.small_extent()), dtype), classes, dtype), "f32")
    labels = b.indices(logits.shape[:-1], classes, hostile=False)
    template = b.pick((
        "jax.nn.logsumexp({0}, -1) - jnp.take_along_axis({0}, {1}[..., None], -1)[..., 0]",
        "-jnp.take_along_axis(jax.nn.log_softmax({0}), {1}[..., None], -1)",
        f"-(jax.nn.one_hot({{1}}, {classes}) * jax.nn.log_softmax({{0}})).sum(-1)",
    ))  # fmt: skip
    losses = b.let(template, logits, labels)
    b.features.add("wants_gradient")
    return [b.let("{0}.mean()", losses) if b.chance(60) else losses]


STRUCTURES = {
    attention.attention: 13, attention.library_attention: 4, narrow_mlp: 3, adapter: 1,
    wide_mlp: 3, kernel_matrix: 1, cross_entropy: 1,
}  # fmt: skip
