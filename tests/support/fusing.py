"""What the tests of `fuse` itself share: real kernels on a GPU, interpreted ones elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import fusion
from tests.support.harness import ON_GPU, assert_same, kernels

fuse = functools.partial(fusion.fuse, backend="triton", interpret=not ON_GPU, strict=True)


def integers(*shape, seed=0, dtype=jnp.float32):
    """Values so small that sums of their products are exact, in any order and in TF32."""
    return jnp.asarray(np.random.default_rng([seed, *shape]).integers(-1, 2, shape), dtype)


def check(fused, plain, *args):
    """Asserts equal results, and that kernels ran every product. Returns their launches."""
    lowered = jax.jit(fused).lower(*args)
    assert "dot_general" not in lowered.as_text()
    assert_same(lowered.compile()(*args), jax.jit(plain)(*args))
    return kernels(lowered)
