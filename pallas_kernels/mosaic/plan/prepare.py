"""Has XLA copy right operands into the one form that wgmma can read as it is loaded.

TF32 operands must run along k, where JAX stores weights along n, and the tensor cores truncate
what is not rounded first. Every tile of rows would repeat that work, so it is done once.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from analysis import dtypes
from analysis.dtypes import F32
from analysis.ir.gemm import Array, GemmFusion, Loop
from analysis.ir.guard import ALWAYS
from analysis.ir.index import coordinate, flatten
from analysis.ir.nodes import Load, Node
from analysis.ir.pointers import fragments
from pallas_kernels.chains.dense import Dense
from pallas_kernels.mosaic.plan.tiles import interleave
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics


def _is_awkward(node: Node, fusion: GemmFusion, loop: Loop) -> bool:
    """Whether a right operand is in memory, but not as wgmma takes it."""
    if not isinstance(node, Load) or not node.address.names >= {"n", "k"}:
        return False

    def runs_along(name: str, extent: int) -> bool:
        parts = fragments(node.address, name, extent)
        return not parts or parts[0].stride == 1

    is_whole = fusion.inputs[node.array].shape[-1] % 8 == 0 and len(fusion.loops) == 1
    if is_whole and any(
        node in pair and interleave(*pair) for pair in itertools.pairwise(loop.rhs)
    ):
        return False
    along_k, along_n = runs_along("k", loop.extent), runs_along("n", fusion.n)
    return node.dtype == F32 or not (along_k or (along_n and dtypes.bits(node.dtype) == 16))


class Prepared:
    """`fusion` on copies of its awkward right operands, which follow its own inputs."""

    def __init__(self, fusion: GemmFusion) -> None:
        self._extents = fusion.extents
        self._copies: dict[tuple[Node, int], Load] = {}
        inputs = list(fusion.inputs)

        def copied(node: Node, loop: Loop) -> Node:
            if not _is_awkward(node, fusion, loop):
                return node
            if (node, loop.extent) not in self._copies:
                axes = self._axes(node, loop.extent)
                shape = tuple(axes.values())
                address = flatten([coordinate(*axis) for axis in axes.items()], shape)
                self._copies[node, loop.extent] = Load(node.dtype, len(inputs), address, ALWAYS)
                inputs.append(Array(shape, node.dtype))
            return self._copies[node, loop.extent]

        loops = tuple(
            dataclasses.replace(loop, rhs=tuple(copied(node, loop) for node in loop.rhs))
            for loop in fusion.loops
        )
        self.fusion = dataclasses.replace(fusion, inputs=tuple(inputs), loops=loops)

    def _axes(self, node: Node, k: int) -> dict[str, int]:
        return {name: n for name, n in {**self._extents, "k": k}.items() if name in node.names}

    @property
    def arrays(self) -> frozenset[int]:
        """The numbers of the copies among the inputs."""
        return frozenset(load.array for load in self._copies.values())

    def compute(self, inputs: Sequence[jax.Array], full_f32: bool) -> list[jax.Array]:
        copies = []
        for node, k in self._copies:
            axes, value = self._axes(node, k), Numerics(node).in_memory(node)
            value = formats.tf32(value) if node.dtype == F32 and not full_f32 else value
            values = Dense(axes, inputs).arranged(value, list(axes))
            copies.append(jnp.asarray(values).view(node.dtype))
        return copies
