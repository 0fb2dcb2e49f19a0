"""Every private JAX import and workaround of this package, each with its reason."""

import jax
from jax import lax

# Resolves a precision against `jax_default_matmul_precision`, as `lax.dot_general` does.
from jax._src.lax.lax import canonicalize_precision as canonicalize_precision


def slice_in_dim(x: jax.Array, start: int, stop: int, axis: int) -> jax.Array:
    """`lax.slice_in_dim`, except that an empty result is a constant.

    Compiling an empty slice at a seam of a concatenation fails with "SmallVector unable to grow".
    """
    piece = lax.slice_in_dim(x, start, stop, axis=axis)
    return piece if piece.size else lax.full_like(piece, 0)
