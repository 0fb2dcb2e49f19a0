"""Elementwise steps. Each keeps its operand's shape and type, and stays well conditioned."""

from tests.random_programs.builder import Builder, Shape, Value
from tests.random_programs.subject import FLOATS

#: These take integers to integers, in any type.
EXACT_UNARY = (
    "-{0}",
    "jnp.abs({0})",
    "jax.nn.relu({0})",
    "{0} + 1",
    "2 * {0} - 1",
    "jnp.sign({0})",
    "jnp.clip({0}, -2, 3)",
    "lax.clamp(jnp.{T}(-1), {0}, jnp.{T}(2))",
    "jnp.square(jnp.clip({0}, -3, 3))",
    "jnp.clip({0}, -2, 2) ** 3",
    "jnp.where({0} > 0, {0}, 2 * {0})",
    "lax.stop_gradient({0})",
    "jnp.copy({0})",
    "named({0}, 'kept')",
    "jax.jit(lambda x: 1 - x)({0})",
    "jax.checkpoint(lambda x: jnp.minimum(x, 1))({0})",
)
FLOAT_UNARY = (
    "jnp.tanh({0})",
    "jax.nn.sigmoid({0})",
    "jax.nn.silu({0})",
    "jax.nn.gelu({0})",
    "jax.nn.gelu({0}, approximate=False)",
    "jax.nn.softplus({0})",
    "jax.nn.elu({0})",
    "jax.nn.leaky_relu({0})",
    "jax.nn.hard_swish({0})",
    "jax.nn.mish({0})",
    "0.37 * {0}",
    "{0} / 3",
    "jnp.exp(jnp.minimum({0}, 1))",
    "jnp.exp2(jnp.minimum({0}, 2))",
    "jnp.expm1(jnp.minimum({0}, 1))",
    "jnp.log(jnp.abs({0}) + 0.5)",
    "jnp.log2(jnp.abs({0}) + 0.5)",
    "jnp.log1p(jnp.abs({0}))",
    "jnp.sqrt(jnp.abs({0}) + 0.25)",
    "lax.rsqrt(jnp.abs({0}) + 0.5)",
    "jnp.cbrt(jnp.abs({0}) + 0.5)",
    "1 / (jnp.abs({0}) + 1)",
    "(jnp.abs({0}) + 1) ** -2",
    "(jnp.abs({0}) + 0.5) ** 0.7",
    "jnp.sin(jnp.clip({0}, -4, 4))",
    "jnp.cos(jnp.clip({0}, -4, 4))",
    "jnp.tan(jnp.clip({0}, -1, 1))",
    "jnp.sinh(jnp.clip({0}, -2, 2))",
    "jnp.cosh(jnp.clip({0}, -2, 2))",
    "jnp.arcsin(jnp.clip({0}, -0.75, 0.75))",
    "jnp.arccos(jnp.clip({0}, -0.75, 0.75))",
    "jnp.arctanh(jnp.clip({0}, -0.75, 0.75))",
    "jnp.arccosh(jnp.abs({0}) + 1.5)",
    "jnp.arctan({0})",
    "jnp.arcsinh({0})",
    "lax.erf({0})",
    "lax.erfc({0})",
    "jnp.floor({0})",
    "jnp.ceil({0})",
    "jnp.round({0})",
    "lax.round({0})",
    "jnp.where(jnp.isfinite({0}), {0}, 1)",
    "jax.jvp(jnp.tanh, ({0},), ({0},))[1]",
    "jax.vjp(lambda x: x * jax.nn.sigmoid(x), {0})[1]({0})[0]",
)
#: Narrowing casts, which must round. On small integers most of them change nothing.
ROUNDINGS = (
    "{0}.astype(bf16).astype({T})",
    "{0}.astype(f16).astype({T})",
    "jnp.clip({0}, -400, 400).astype(e4m3).astype({T})",
    "{0}.astype(e5m2).astype({T})",
    "{0}.astype(i8).astype({T})",
    "(64 * {0}).astype(i8).astype({T}) * 0.015625",
    "{0}.astype(u8).astype({T})",
    "{0}.astype(i32).astype({T})",
    "lax.reduce_precision({0}, 8, 7)",
    "lax.reduce_precision({0}, 5, 4)",
)
INTEGER_UNARY = (
    "{0} >> 1",
    "{0} << 1",
    "lax.shift_right_logical({0}, jnp.{T}(2))",
    "{0} & 7",
    "{0} | 1",
    "{0} ^ 5",
    "~{0}",
    "{0} // 3",
    "{0} % 5",
    "lax.div({0}, jnp.{T}(-2))",
)
EXACT_BINARY = (
    "{0} * {1}",
    "{0} + {1}",
    "{1} - {0}",
    "{0} * (1 + {1})",
    "jnp.maximum({0}, {1})",
    "jnp.minimum({0}, {1})",
    "jnp.where({1} >= 0, {0}, {1})",
    "jnp.where({0} < {1}, {0} - {1}, 0)",
    "jnp.where(({1} != 0) & ~({1} <= -1), {0}, 1)",
)
FLOAT_BINARY = (
    "jax.nn.silu({0}) * {1}",
    "jax.nn.gelu({0}) * {1}",
    "{0} * jax.nn.sigmoid({1})",
    "{0} / (jnp.abs({1}) + 1)",
    "jnp.logaddexp({0}, {1})",
    "jnp.arctan2({0}, jnp.abs({1}) + 1)",
)
_SCALAR_TYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "i32": "int32",
    "i8": "int8",
}


def computes(dtype: str) -> bool:
    """Whether elementwise steps are written for this type. The others are only moved and cast."""
    return dtype in _SCALAR_TYPES


def _typed(template: str, dtype: str) -> str:
    return template.replace("jnp.{T}", f"jnp.{_SCALAR_TYPES[dtype]}").replace("{T}", dtype)


def unary(b: Builder, x: Value) -> Value:
    if x.dtype not in FLOATS:
        table = b.pick((EXACT_UNARY, INTEGER_UNARY))
    else:
        table = b.weighted({EXACT_UNARY: 3, FLOAT_UNARY: 0 if b.exact else 7, ROUNDINGS: 1})
    return b.let(_typed(b.pick(table), x.dtype), x)


def combine(b: Builder, x: Value, y: Value) -> Value:
    inexact = x.dtype in FLOATS and not b.exact and b.chance(35)
    return b.let(b.pick(FLOAT_BINARY if inexact else EXACT_BINARY), x, b.cast(y, x.dtype))


def broadcastable(b: Builder, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`: some extents are 1, and leading ones may be dropped."""
    result = tuple(1 if b.chance(45) else extent for extent in shape)
    while result[:1] == (1,) and b.chance(50):
        result = result[1:]
    return result


def masked(b: Builder, x: Value) -> Value:
    """A select under a stored mask, one made of iotas, or an integer selector."""
    kind = b.pick(("stored", "iota", "selector")) if x.rank else "stored"
    if kind == "stored":
        return b.let("jnp.where({1}, {0}, 0)", x, b.input(broadcastable(b, x.shape), "pred"))
    if kind == "selector":
        which = b.given(b.rng.integers(0, 3, x.shape), "i32")
        return b.let("lax.select_n({1}, {0}, -{0}, jnp.ones_like({0}))", x, which)
    i, j = (f"lax.broadcasted_iota(i32, {x.shape}, {b.between(0, x.rank - 1)})" for _ in range(2))
    mask = b.let(b.pick((f"{i} >= {j}", f"{i} % 3 != 1", f"{i} + {j} < {max(x.shape)}")))
    return b.let("jnp.where({1}, {0}, -1)", x, mask)
