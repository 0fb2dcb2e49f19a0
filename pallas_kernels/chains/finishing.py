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


def _folded(op: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """A reduction of the first axis, as elementwise work: XLA ends a launch at each `reduce`."""
    return functools.reduce(op, jnp.unstack(x))


def _combined(total: Total, parts: dict[Total, jax.Array]) -> jax.Array:
    """A total, from those of the blocks that shared its columns, which lie along axis 0."""
    if total.op != "add":
        return _folded(jnp.maximum, parts[total])
    terms, decays = parts[total], find(total.weight, Decay)
    if not decays:  # One launch anyway, and XLA then keeps the sum and not all of its parts.
        return terms.sum(0)
    for decay in decays:
        (tops,) = (x for t, x in parts.items() if t.op == "max" and t.weight is decay.value)
        behind = finite_or_zero(tops) - finite_or_zero(_folded(jnp.maximum, tops)[None])
        # A block that saw only minus infinity has a sum of zero, which must stay zero.
        terms *= jnp.where(tops == -jnp.inf, 0, jnp.exp(decay.slope * behind))
    return _folded(jnp.add, terms)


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
