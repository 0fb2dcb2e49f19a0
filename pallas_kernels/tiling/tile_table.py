"""The table in which a block looks up its tile of ragged rows. XLA computes it on the device.

The rows are cut into parts: those before the first component, each component's, and those after
the last. Each part starts a new tile. At these sizes a launch costs more than any arithmetic, so
the table is written as two reductions, which XLA runs as one kernel each.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from analysis.program.extents import clipped_extents, offsets_from_extents

_MOST_PAIRS = 1 << 22  # Of a slot and a part. Beyond this, a search is quicker than trying all.


def tile_table(given: jax.Array, cumulative: bool, rows: int, block: int, slots: int) -> jax.Array:
    """For each of `slots` tiles: its owner, its start, its stop, and the number of tiles.

    `given` holds the components' extents, or their offsets if `cumulative`. An owner is one more
    than the component's number, or zero for rows of none. A slot with no tile starts at its stop.
    """
    lengths = jnp.diff(given, prepend=0) if cumulative else jnp.pad(given, (1, 0))
    lengths = clipped_extents(lengths, rows)

    def tiles(count: jax.Array) -> jax.Array:
        partial = lax.rem(count, jnp.int32(block)) > 0
        return lax.div(count, jnp.int32(block)) + partial.astype(jnp.int32)

    sums = offsets_from_extents(jnp.stack([lengths, tiles(lengths)]), rows)
    last = lengths.size  # The part after all components.
    slot, field, part = jnp.ix_(*(jnp.arange(n, dtype=jnp.int32) for n in (slots, 4, last + 1)))

    def bound(kind: int, part: jax.Array | int, beyond: int) -> jax.Array:
        return jnp.where(part > last, beyond, sums.at[kind, part].get(mode="clip"))

    def entries(part: jax.Array) -> jax.Array:
        first, stop, passed = (
            bound(0, part, rows),
            bound(0, part + 1, rows),
            slot - bound(1, part, 0),
        )
        start = jnp.where(passed < tiles(stop - first), first + passed * block, stop)
        count = sums[1, last] + tiles(rows - sums[0, last])
        fields = (jnp.where(part < last, part, 0), start, stop, count)
        return sum((jnp.where(field == i, x, 0) for i, x in enumerate(fields)), jnp.int32(0))

    if slots * last > _MOST_PAIRS:
        found = jnp.searchsorted(sums[1, 1:], slot, side="right", method="scan_unrolled")
        return entries(found.astype(jnp.int32))[..., 0]
    holds = (bound(1, part, 0) <= slot) & (slot < bound(1, part + 1, slots))
    return jnp.sum(jnp.where(holds, entries(part), 0), axis=-1, dtype=jnp.int32)
