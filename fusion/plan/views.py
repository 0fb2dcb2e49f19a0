"""Says which inputs of a kernel need the guard of `pallas_kernels.buffers`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax

from analysis.chains.driver import chain_p
from analysis.grow.driver import gemm_fusion_p
from analysis.program.graph import Value
from analysis.rules import products
from pallas_kernels import buffers

type Kernel = Callable[..., Sequence[jax.Array]]

# What these make has a buffer of its own. Anything else may turn out to be a slice.
_OWN_BUFFER = frozenset({*products.NAMES, gemm_fusion_p.name, chain_p.name})


def on_whole_buffers(kernel: Kernel, inputs: Sequence[Value]) -> Kernel:
    """`kernel`, with none of `inputs` passed as a pointer into a larger array."""
    # A launch guards a single element itself.
    is_safe = [v.size == 1 or (v.op is not None and v.op.name in _OWN_BUFFER) for v in inputs]

    def guarded(*arrays: jax.Array) -> Sequence[jax.Array]:
        pairs = zip(arrays, is_safe, strict=True)
        return kernel(*(array if safe else buffers.unviewed(array) for array, safe in pairs))

    return guarded
