"""A 16-bit sum by key is faster in f32, as the gradient of an embedding is.

XLA adds 16-bit floats to memory by a loop of compare-and-swap, which every writer of a common key
repeats until it wins. Thousands of equal tokens then take a hundred times as long as distinct ones.
An f32 addition is one atomic instruction.
"""

from __future__ import annotations

import jax
from jax import lax

from analysis.dtypes import BF16, F16, F32
from analysis.idioms.matching import Replacement
from analysis.program.graph import Op
from analysis.rules import updates

LEAST_ENTRIES, LEAST_TERMS = 1024, 1 << 20  # Fewer do not wait long enough to pay for two launches.
# With so many terms for each element even a short sum waits, as its writers win one at a time.
_CROWDED = 16
_MOST_BYTES = 1 << 30  # Of the table in f32.
_TRAFFIC = 12  # Bytes for each element of the table, to widen it and to narrow it again.
_LEAST_REPEATS = 4  # With so many terms for each element, keys are sure to collide.


def sum_in_f32(spare_bytes: float, op: Op) -> Replacement:
    """Whether keys repeat depends on data, so the cost must be at most `spare_bytes` of traffic."""
    table, terms = op.output, updates.update(op)
    if table.dtype not in (BF16, F16) or op.params["unique_indices"]:
        return None
    least_terms = min(LEAST_TERMS, _CROWDED * table.size)
    is_short = updates.entries(op) < LEAST_ENTRIES or terms.size < least_terms
    # XLA sums a run of sorted keys before it adds to memory.
    if is_short or op.params["indices_are_sorted"] or table.size * F32.itemsize > _MOST_BYTES:
        return None
    if _LEAST_REPEATS * table.size > terms.size and _TRAFFIC * table.size > spare_bytes:
        return None

    def scatter(base: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        dims, mode = op.params["dimension_numbers"], op.params["mode"]
        total = lax.scatter_add(base.astype(F32), indices, values.astype(F32), dims, mode=mode)
        return total.astype(table.dtype)

    return scatter, op.inputs
