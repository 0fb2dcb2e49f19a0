"""Values with several users, which meet again in a comparison or in a shift by their maximum.

If XLA and a kernel each compute such a value, with other bits, no element equals the maximum and a
softmax does not sum to 1. The oracle must forgive that, as a legal rounding decides it. So each
program comes with a bound that holds however the value is rounded, as long as it is rounded once.
"""

import math

import numpy as np

from tests.random_programs import elementwise
from tests.random_programs.builder import Builder, Value
from tests.random_programs.subject import FLOATS, Bound

#: Sums of 16-bit weights are no closer than this to their true value.
SLACK = 0.04

#: Work whose last bits depend on who does it: 16-bit intermediates, fused multiply-adds, functions.
_STEPS = (
    "{0} + {1}", "{0} * {1}", "{0} * {1} + {1}", "({0} + {1}) / 0.07", "{0} * 0.37 - {1}",
    "jax.nn.silu({0}) * {1}", "jax.nn.gelu({0} + {1})", "{0} / (jnp.abs({1}) + 1)",
    "30 * jnp.tanh({0} / 3) + {1}",
)  # fmt: skip

#: Each has an element that is true along axis AXIS, and that is all that is known of it.
_SOME = (
    "{0} == {0}.max(AXIS, keepdims=True)",
    "{0} >= {0}.max(AXIS, keepdims=True)",
    "{0} <= {0}.min(AXIS, keepdims=True)",
    "{0} - {0}.max(AXIS, keepdims=True) == 0",
    "jnp.sign({0} - {0}.min(AXIS, keepdims=True)) == 0",
    "jnp.abs({0}) == jnp.abs({0}).max(AXIS, keepdims=True)",
    "{0}.astype(f32) == {0}.astype(f32).max(AXIS, keepdims=True)",
    "{0}.astype(f32) == {0}.max(AXIS, keepdims=True).astype(f32)",
    "{0} == jnp.take_along_axis({0}, {0}.argmax(AXIS, keepdims=True), AXIS)",
    "{0} == lax.slice_in_dim({0}, 1, 2, axis=AXIS)",
    "{0} == lax.slice_in_dim(jnp.sort({0}, AXIS), 1, 2, axis=AXIS)",
    "jnp.floor({0} - {0}.max(AXIS, keepdims=True)) == 0",
)
#: Each is true everywhere.
_ALL = (
    "{0} <= {0}.max(AXIS, keepdims=True)",
    "{0} >= {0}.min()",
    "{0} <= lax.cummax({0}, AXIS % 2)",
    "{0} == lax.optimization_barrier({0})",
    "jnp.sqrt({0}.max(AXIS, keepdims=True) - {0}) >= 0",
    "{0} == jnp.clip({0}, {0}.min(AXIS, keepdims=True), {0}.max(AXIS, keepdims=True))",
)
#: Each sums to 1.
_DISTRIBUTIONS = (
    "jax.nn.softmax({0}, AXIS)",
    "jax.nn.softmax({0} * 40, AXIS)",
    "jax.nn.softmax({0}.astype(f32) / 0.03, AXIS)",
    "jnp.exp(jax.nn.log_softmax({0} * 20, AXIS))",
    "(lambda e: e / e.sum(AXIS, keepdims=True))"
    "(jnp.exp2(9 * ({0} - {0}.max(AXIS, keepdims=True))))",
    "jax.grad(lambda z: z.max(AXIS).sum())({0})",
    "jax.grad(lambda z: z.min(AXIS).sum())({0})",
)


def _shared_value(b: Builder) -> tuple[Value, list[Value]]:
    """A matrix that is some inexact steps from a product or an argument, and the values before."""
    dtype = b.weighted({"bf16": 5, "f16": 2, "f32": 3})
    m, n = b.small_extent(), b.small_extent()
    if b.option({"after_product": 3, "before_product": 2}) == "after_product":
        k = b.small_extent()
        x, w = b.input((m, k), dtype), b.input((k, n), dtype, b.pick((k**-0.5, 1)))
        z = b.let(
            b.weighted({"{0} @ {1}": 3, "jnp.dot({0}, {1}, preferred_element_type=f32)": 1}), x, w
        )
    else:
        z = b.input((m, n), dtype, b.pick((1, 4)))
    earlier = []
    for _ in range(b.weighted({1: 4, 2: 3, 3: 1, 0: 1})):
        earlier.append(z)
        match b.weighted({"binary": 5, "unary": 3, "cast": 1}):
            case "binary":
                z = b.let(
                    b.pick(_STEPS), z, b.input(elementwise.broadcastable(b, z.shape), z.dtype)
                )
            case "unary":
                z = b.let(b.pick(elementwise.FLOAT_UNARY), z)
            case "cast":
                z = b.cast(z, b.pick(FLOATS))
    return z, earlier


def _other_users(b: Builder, values: list[Value]) -> list[Value]:
    """More uses of the same values, which change what is stored and what is computed again."""
    results = []
    for z in values:
        match b.weighted({"none": 6, "stored": 3, "summed": 1, "multiplied": 1}):
            case "stored":
                results.append(z)
            case "summed":
                results.append(b.let(f"{{0}}.sum({b.between(0, 1)})", z))
            case "multiplied":
                results.append(b.let("{0} @ {1}", z, b.input((z.shape[1], 16), z.dtype, 0.1)))
    return results


def _weights(b: Builder, z: Value, axis: int) -> tuple[Value, float, float, str]:
    """Weights that depend on two computations of `z`, the range of their sums, and its meaning."""
    extent = z.shape[axis]

    def let(templates: tuple[str, ...]) -> Value:
        return b.let(b.pick(templates).replace("AXIS", str(axis)), z)

    match b.option({"some_equal": 5, "all_within": 2, "distribution": 6, "top_k": axis == -1}):
        case "some_equal":
            return let(_SOME), 1, math.inf, "some element is the one that was picked"
        case "all_within":
            return let(_ALL), extent, extent, "no element lies outside its own extremes"
        case "top_k":
            return let(("{0} >= lax.top_k({0}, 3)[0][:, -1:]",)), 3, math.inf, "the top 3 are kept"
    return let(_DISTRIBUTIONS), 1, 1, "the weights sum to 1"


def weights_from_a_shared_value(b: Builder) -> list[Value]:
    z, earlier = _shared_value(b)
    axis = b.weighted({-1: 3, -2: 1})
    result, low, high, meaning = _weights(b, z, axis)
    summed_axis = None
    needs_product = "before_product" in b.features
    use = b.option({"weights_multiplied": 5, "weights_stored": 3, "weights_summed": 1})
    match "weights_multiplied" if needs_product else use:
        case "weights_multiplied":
            width = b.pick((8, 64))
            shape = (z.shape[1], width) if axis == -1 else (width, z.shape[0])
            pair = b.cast(result, z.dtype), b.given(np.ones(shape), z.dtype)
            result = b.let("{0} @ {1}" if axis == -1 else "{1} @ {0}", *pair)
        case "weights_summed":
            result = b.let(f"{{0}}.astype(f32).sum({axis})", result)
        case "weights_stored":
            summed_axis = axis
    b.bounds.append(Bound(0, summed_axis, low * (1 - SLACK), high * (1 + SLACK), meaning))
    return [result, *_other_users(b, [*earlier, z])]


def pooling(b: Builder) -> list[Value]:
    """An extreme, whose gradient divides by the number of elements that equal it."""
    z, earlier = _shared_value(b)
    m, n = z.shape
    templates = ["{0}.max(0)", "{0}.max(1)", "{0}.min(1)", "{0}.max()", "jnp.ptp({0}, 1)"]
    templates += ["{0} / (jnp.abs({0}).max(1, keepdims=True) + 1)", "jnp.maximum({0}, {0}[:1])"]
    if size := b.divisor(m):
        templates += [f"{{0}}.reshape(-1, {size}, {n}).max(1)"] * 2
    pooled = b.let(b.pick(templates), z)
    if pooled.rank and (b.chance(40) or "before_product" in b.features):
        pooled = b.let("{0} @ {1}", pooled, b.input((pooled.shape[-1], 16), pooled.dtype, 0.3))
    b.features.add("wants_gradient")
    return [pooled, *_other_users(b, earlier if b.chance(30) else [])]


STRUCTURES = {weights_from_a_shared_value: 3, pooling: 1}
