"""Programs drawn from a seed, which nobody has tuned for: the sweep that checks "never slower".

Each is a few products in a row, in bf16, f16 or f32, with einsums in any order of axes and everyday
work between them. Some are differentiated, and some of those update donated weights.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from benchmarks.workloads import BF16, F16, F32, Draw

_MOST_FLOPS, _MOST_ELEMENTS = 2e11, 1 << 27

type Between = Callable[[jax.Array, jax.Array], jax.Array]


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * gain).astype(
        x.dtype
    )


# Each takes an array and a vector as long as its last axis.
_BETWEEN: Mapping[str, Between] = {
    "none": lambda x, v: x,
    "bias": lambda x, v: x + v,
    "scale": lambda x, v: x * v,
    "relu": lambda x, v: jax.nn.relu(x + v),
    "gelu": lambda x, v: jax.nn.gelu(x + v),
    "sin": lambda x, v: jnp.sin(x * v),
    "gate": lambda x, v: x * jax.nn.sigmoid(x + v),
    "rms": _rms_norm,
    "layernorm": lambda x, v: jax.nn.standardize(x.astype(F32)).astype(x.dtype) * v,
    "softmax": lambda x, v: jax.nn.softmax(x + v) * x.shape[-1] ** 0.5,
}
_ENDINGS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "array": lambda x: x,
    "mean": lambda x: jnp.square(x.astype(F32)).mean(-1),
    "max": lambda x: x.max(0),
    "logsumexp": lambda x: jax.nn.logsumexp(x.astype(F32), -1),
}


@dataclasses.dataclass(frozen=True)
class Layer:
    """The axes of a weight and of the product, and what is done to the product."""

    weight: str
    result: str
    after: str
    residual: bool


@dataclasses.dataclass(frozen=True)
class Program:
    """`mode` is "forward", "gradient", or "update" for a step of SGD with momentum."""

    dtype: jax.typing.DTypeLike
    sizes: Mapping[str, int]
    start: str
    before: str
    layers: tuple[Layer, ...]
    ending: str
    mode: str

    def _shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def _einsums(self) -> list[tuple[str, str, str]]:
        starts = (self.start, *(layer.result for layer in self.layers))
        return [
            (x, layer.weight, layer.result) for x, layer in zip(starts, self.layers, strict=False)
        ]

    @property
    def flops(self) -> int:
        volumes = (math.prod(self._shape("".join({*x, *w}))) for x, w, _ in self._einsums())
        return (2 if self.mode == "forward" else 6) * sum(volumes)

    @property
    def largest(self) -> int:
        return max(math.prod(self._shape(axes)) for einsum in self._einsums() for axes in einsum)

    @property
    def donated(self) -> tuple[int, ...]:
        return (2, 3) if self.mode == "update" else ()

    def args(self) -> tuple:
        draw, weights = Draw(0), []
        for x, w, y in self._einsums():
            depth = math.prod(self.sizes[axis] for axis in w if axis in x and axis not in y)
            weights.append(draw.normal(*self._shape(w), dtype=self.dtype, scale=depth**-0.5))
        lasts = (self.start[-1], *(layer.result[-1] for layer in self.layers))
        vectors = [draw.normal(self.sizes[axis], dtype=self.dtype) for axis in lasts]
        momenta = [[w / 8 for w in weights]] * (self.mode == "update")
        return draw.normal(*self._shape(self.start), dtype=self.dtype), vectors, weights, *momenta

    def _forward(self, x: jax.Array, vectors: list, weights: list) -> jax.Array:
        x = _BETWEEN[self.before](x, vectors[0])
        steps = zip(self._einsums(), self.layers, vectors[1:], weights, strict=True)
        for axes, layer, vector, w in steps:
            y = _BETWEEN[layer.after](jnp.einsum("{},{}->{}".format(*axes), x, w), vector)
            x = x + y if layer.residual and x.shape == y.shape else y
        return _ENDINGS[self.ending](x)

    def run(self, x: jax.Array, vectors: list, weights: list, *momenta: list) -> object:
        if self.mode == "forward":
            return self._forward(x, vectors, weights)

        def loss(weights: list) -> jax.Array:
            y = self._forward(x, vectors, weights).astype(F32)
            return jnp.square(y).sum() * y.size**-0.5  # Scaled to keep f16's gradients in range.

        value, gradients = jax.value_and_grad(loss)(weights)
        if self.mode == "gradient":
            return value, gradients
        moved = jax.tree.map(lambda m, g: 0.9 * m + g, momenta[0], gradients)
        return value, jax.tree.map(lambda w, m: w - 1e-6 * m, weights, moved), moved

    def __str__(self) -> str:
        steps = (
            f"{x},{w}->{y} {layer.after}"
            for (x, w, y), layer in zip(self._einsums(), self.layers, strict=True)
        )
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        kind = f"{jnp.dtype(self.dtype)} {self.mode}"
        return f"{kind}: {'; '.join([self.before, *steps, self.ending])} ({sizes})"


def _draw(rng: random.Random) -> Program:
    def size(least: int, most: int) -> int:
        """Evenly spread in the logarithm. One in eight is not aligned."""
        value, unit = round(2 ** rng.uniform(least, most)), rng.choice((1, 8, *[64, 128] * 3))
        return value if value < 32 else -(-value // unit) * unit

    def ordered(axes: str) -> str:
        return "".join(rng.sample(axes, len(axes))) if is_permuted and rng.random() < 0.7 else axes

    is_permuted, features = rng.random() < 0.4, iter("ijklm")
    lead = rng.choice(("t", "bt", "bt", "bht") if is_permuted else ("t", "t", "bt"))
    sizes = {
        axis: size(*{"b": (1, 5), "h": (1, 4), "t": (4, 16 - 2 * len(lead))}[axis]) for axis in lead
    }
    sizes[inner := next(features)] = size(5, 12)
    start, layers = ordered(lead + inner), []
    for _ in range(rng.choice((1, 1, 2, 2, 3, 4))):
        sizes[outer := next(features)] = sizes[inner] if rng.random() < 0.3 else size(5, 12)
        batch = "".join(axis for axis in lead[:-1] if rng.random() < 0.4)
        axes = ordered(batch + inner + outer), ordered(lead + outer)
        layers.append(Layer(*axes, rng.choice(list(_BETWEEN)), rng.random() < 0.5))
        inner = outer
    return Program(
        rng.choice((BF16, BF16, BF16, F32, F32, F16)),
        sizes,
        start,
        rng.choice(("none", "none", "scale", "rms", "layernorm", "gelu")),
        tuple(layers),
        rng.choice(("array", "array", *_ENDINGS)),
        rng.choice(("forward", "forward", "gradient", "update")),
    )


@functools.cache
def program(seed: int, number: int) -> Program:
    """The same for each seed and number, and small enough to take under about a millisecond."""
    rng = random.Random(f"{seed}/{number}")
    while True:
        drawn = _draw(rng)
        if 1e8 < drawn.flops < _MOST_FLOPS and drawn.largest <= _MOST_ELEMENTS:
            return drawn
