"""The form of a workload: a function, how to draw its arguments, and two sizes.

`full` is for timing on an H100, and `small`, with awkward extents, for checking on a CPU. `flops`
counts only the products' unmasked work, and a gradient counts as three times its function.
"""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


class Draw:
    """Seeded random inputs, made on the default device."""

    def __init__(self, seed):
        self._keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())
        self._rng = np.random.default_rng(seed)

    def normal(self, *shape, dtype=BF16, scale=1.0):
        return (jax.random.normal(next(self._keys), shape, F32) * scale).astype(dtype)

    def f32(self, *shape, scale=1.0):
        return self.normal(*shape, dtype=F32, scale=scale)

    def weight(self, *shape, dtype=BF16):
        return self.normal(*shape, dtype=dtype, scale=shape[-2] ** -0.5)

    def ints(self, *shape, low, high, dtype=jnp.int32):
        return jax.random.randint(next(self._keys), shape, low, high, jnp.int32).astype(dtype)

    def experts(self, tokens, top_k, count):
        """Top-k routing with a skewed load; expert 1 gets no token."""
        score = self._rng.gumbel(size=(tokens, count)) + self._rng.normal(size=count) * 0.5
        score[:, 1] = -np.inf
        return jnp.asarray(np.argsort(-score, axis=1)[:, :top_k], jnp.int32)

    def extents(self, rows, count):
        return jnp.bincount(self.experts(rows, 1, count).ravel(), length=count).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Workload:
    family: str
    fn: Callable
    make: Callable
    flops_of: Callable
    full: tuple
    small: tuple

    def args(self, size="full", seed=0):
        return self.make(Draw(seed), *getattr(self, size))

    def flops(self, size="full"):
        return self.flops_of(*getattr(self, size))


def mkn(m, k, n):
    return 2 * m * k * n


def clouds(d, m, n, k):
    """Two sets of points, and a number for each point of the second."""
    return d.f32(m, k, scale=k**-0.5), d.f32(n, k, scale=k**-0.5), d.f32(n)
