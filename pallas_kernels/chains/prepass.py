"""Arrays that XLA computes before a chain's kernel, because every tile of rows would repeat them.

Most are linear in the length of a sequence, where the kernel's work is quadratic. The others are
biases that a batch shares.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from analysis import dtypes
from analysis.ir.chain import Chain
from analysis.ir.gemm import Array
from analysis.ir.guard import ALWAYS
from analysis.ir.index import Var, coordinate, flatten
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import Term, find
from pallas_kernels.chains.dense import Dense
from pallas_kernels.tiling.schedule import ceil_div


def is_often_repeated(chain: Chain, block_m: int) -> bool:
    """Whether so many tiles of rows read a right operand that none should compute it."""
    return chain.m > 4 * block_m


def score_strides(load: Load) -> dict[str, int]:
    """For a load of one element for each score, its strides along rows and columns, largest first.

    It is empty for any other load, and for one whose places depend on data.
    """
    plain = ((atom, stride) for atom, stride in load.address.terms if isinstance(atom, Var))
    strides = {atom.name: abs(stride) for atom, stride in plain if atom.name in ("m", "n")}
    return dict(sorted(strides.items(), key=lambda item: -item[1])) if len(strides) == 2 else {}


def is_turned(chain: Chain, load: Load) -> bool:
    """Whether XLA first copies a bias whose neighbours lie apart, as those of `[m, n, heads]` do.

    The copy is no larger than the bias, and the batch reads it several times.
    """
    if min(score_strides(load).values(), default=1) == 1 or load.guard.conditions:
        return False
    array, size = chain.inputs[load.array], math.prod(map(chain.extents.__getitem__, load.names))
    return dtypes.bits(array.dtype) >= 8 and size <= array.size and 2 * size <= chain.scores


@dataclasses.dataclass(frozen=True)
class _Job:
    """`value` along the axes `names`, padded with zeros to `array`."""

    value: Node
    names: tuple[str, ...]
    array: Array
    interleaved: bool


def _interleaved(values: jax.Array, job: _Job) -> jax.Array:
    """`values`, with the even ones first among each 8 along the last axis.

    XLA transposes through shared memory only if that is the last step of a fusion. So an array
    whose rows run the other way in memory is interleaved before it is turned.
    """
    steps = (term for load in find(job.value, Load) for term in load.address.terms)
    if any(stride == 1 and job.names[-1] in atom.names for atom, stride in steps):
        return values.reshape(-1, 4, 2).swapaxes(1, 2).reshape(values.shape)
    stored = values.mT
    return stored.reshape(-1, 4, 2, stored.shape[-1]).swapaxes(1, 2).reshape(stored.shape).mT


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

    def turned(self, term: Term) -> Load | None:
        """A rule that takes a bias from its copy. All kernels of an attention want the same."""
        if not isinstance(term, Load) or not is_turned(self._chain, term):
            return None
        return self.load(term, dict.fromkeys(score_strides(term), 1))

    def compute(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        dense, arrays = Dense(self._chain.extents, inputs), []
        for job in self._jobs:
            values = jnp.asarray(dense.arranged(job.value, job.names))
            padding = [(0, a - b) for a, b in zip(job.array.shape, values.shape, strict=True)]
            values = jnp.pad(values, padding)
            arrays.append(_interleaved(values, job) if job.interleaved else values)
        return arrays
