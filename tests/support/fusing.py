"""What the tests of `fuse` itself share: real kernels on a GPU, interpreted ones elsewhere."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import fusion
from fusion.plan import chooser
from tests.support.harness import ON_GPU, assert_same, kernels

fuse = functools.partial(fusion.fuse, backend="triton", interpret=not ON_GPU, strict=True)


@contextlib.contextmanager
def fusing_on(backend):
    """`fuse` with another back end.

    "auto" would leave products as small as the tests' to XLA. Here it takes the kernel that it
    thinks best, with its own choice of back end and of the parts to absorb.
    """
    if backend != "auto":
        yield functools.partial(fuse, backend=backend)
        return
    with chooser.choose_with(lambda ranked: next((c for c in ranked if c.config), ranked[0])):
        yield functools.partial(fuse, backend=backend, strict=False)


def integers(*shape, seed=0, dtype=jnp.float32):
    """Values so small that sums of their products are exact, in any order and in TF32."""
    return jnp.asarray(np.random.default_rng([seed, *shape]).integers(-1, 2, shape), dtype)


def check(fused, plain, *args):
    """Asserts equal results, and that kernels ran every product. Returns their launches."""
    lowered = jax.jit(fused).lower(*args)
    assert "dot_general" not in lowered.as_text()
    assert_same(lowered.compile()(*args), jax.jit(plain)(*args))
    return kernels(lowered)
