"""A note, in a backward pass, that the forward pass has saved something which it could recompute.

`witness(x, recomputed, saved)` is `x`. It says that `saved` equals `recomputed`, which nothing else
uses and which is never run. Algebra may then read the array where it sees the expression.
"""

from __future__ import annotations

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

witness_p = Primitive("witness")
witness_p.def_impl(lambda x, *_: x)
witness_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(witness_p, lambda ctx, x, *_: [x])
# A transformed program has other expressions, so it drops the note.
ad.primitive_jvps[witness_p] = lambda primals, tangents: (primals[0], tangents[0])
batching.primitive_batchers[witness_p] = lambda args, dims: (args[0], dims[0])


def witness(x: jax.Array, recomputed: jax.Array, saved: jax.Array) -> jax.Array:
    return witness_p.bind(x, recomputed, saved)
