"""Calls a chain's kernel: its prepass and its table before it, and XLA's combining after it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from analysis.ir.chain import Chain, Decay, Total
from analysis.ir.terms import find
from analysis.rules.reductions import finite_or_zero
from pallas_kernels.chains.dense import Dense
from pallas_kernels.chains.program import ChainProgram, lowered_writes

type Launch = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


def _results(chain: Chain, dense: Dense) -> list[jax.Array]:
    pairs = zip(lowered_writes(chain), chain.results, strict=True)
    return [dense.placed(write.value, write.address, result.array) for write, result in pairs]


def without_kernel(chain: Chain, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The results of a chain that has no scores."""
    return _results(chain, Dense(chain.extents, inputs))


def _combined(total: Total, parts: dict[Total, jax.Array]) -> jax.Array:
    """A total, from those of the blocks that shared its columns, which lie along axis 0.

    Each block's part is taken by itself. XLA would end a launch at a `reduce`, and another at an
    exponential whose elements are used in several places.
    """
    decays = find(total.weight, Decay)
    if total.op == "add" and not decays:  # One launch anyway, which keeps only the sum.
        return parts[total].sum(0)
    terms = list(jnp.unstack(parts[total]))
    if total.op != "add":
        return functools.reduce(jnp.maximum, terms)
    for decay in decays:
        (tops,) = (
            jnp.unstack(x) for t, x in parts.items() if t.op == "max" and t.weight is decay.value
        )
        shift = finite_or_zero(functools.reduce(jnp.maximum, tops))
        for i, top in enumerate(tops):
            # A block that saw only minus infinity has a sum of zero, which must stay zero.
            behind = jnp.where(top == -jnp.inf, -jnp.inf, finite_or_zero(top) - shift)
            terms[i] *= jnp.exp(decay.slope * behind)
    return functools.reduce(jnp.add, terms)


def run(built: ChainProgram, launch: Launch, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    table = [built.table.compute(inputs)] if built.table else []
    outputs = launch([*inputs, *built.prepass.compute(inputs), *table])
    if built.config.split == 1:
        return list(outputs)
    dense, parts = Dense(built.chain.extents, inputs), {}
    for total, output in zip(built.totals, outputs, strict=True):
        axes = built.partial_axes(total)
        shape = [size if name in axes else 1 for name, size in dense.extents.items()]
        parts[total] = output.reshape(-1, *shape)
    dense.known |= {total: _combined(total, parts) for total in parts}
    return _results(built.chain, dense)
