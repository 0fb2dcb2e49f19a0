"""Arrays that XLA computes before a chain's kernel, because every tile of rows would repeat them.

They are linear in the length of a sequence, where the kernel's work is quadratic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from analysis.ir.chain import Chain
from analysis.ir.gemm import Array
from analysis.ir.guard import ALWAYS
from analysis.ir.index import coordinate, flatten
from analysis.ir.nodes import Load, Node
from pallas_kernels.chains.dense import Dense
from pallas_kernels.tiling.schedule import ceil_div


@dataclasses.dataclass(frozen=True)
class _Job:
    """`value` along the axes `names`, padded with zeros to `array`."""

    value: Node
    names: tuple[str, ...]
    array: Array
    interleaved: bool


class Prepass:
    """Its arrays follow the chain's own inputs among the kernel's arguments."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._jobs: dict[_Job, int] = {}

    @property
    def arrays(self) -> tuple[Array, ...]:
        return tuple(job.array for job in self._jobs)

    def load(self, value: Node, multiples: Mapping[str, int], interleaved: bool = False) -> Load:
        """A load of `value` from an array whose last axes are `multiples`, padded to those.

        If `interleaved`, each 8 elements of the last axis are stored even ones first.
        """
        chain = self._chain
        digits = [name for name in chain.batch_digits | chain.outer_digits if name in value.names]
        shape = [chain.extents[name] for name in digits]
        shape += [ceil_div(chain.extents[name], unit) * unit for name, unit in multiples.items()]
        job = _Job(value, (*digits, *multiples), Array(tuple(shape), value.dtype), interleaved)
        number = self._jobs.setdefault(job, len(chain.inputs) + len(self._jobs))
        at = [coordinate(name, chain.extents[name]) for name in job.names]
        return Load(value.dtype, number, flatten(at, shape), ALWAYS)

    def compute(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        dense, arrays = Dense(self._chain.extents, inputs), []
        for job in self._jobs:
            values = jnp.asarray(dense.arranged(job.value, job.names))
            padding = [(0, a - b) for a, b in zip(job.array.shape, values.shape, strict=True)]
            values = jnp.pad(values, padding)
            if job.interleaved:
                values = values.reshape(-1, 4, 2).transpose(0, 2, 1).reshape(job.array.shape)
            arrays.append(values)
        return arrays
