"""The Triton kernel of a `Chain`."""

from __future__ import annotations

import functools

import jax

from analysis.dtypes import F32
from analysis.ir.chain import Chain
from analysis.ir.gemm import Array
from analysis.ir.nodes import Apply, Load, Node, holding, select
from analysis.ir.terms import find
from pallas_kernels.chains import finishing
from pallas_kernels.chains.prepass import is_often_repeated
from pallas_kernels.chains.program import ChainProgram
from pallas_kernels.config import ChainConfig
from pallas_kernels.device import Device
from pallas_kernels.scalar import formats
from pallas_kernels.triton.emitter import Emitter
from pallas_kernels.triton.launch import launch


def lane_extent(extent: int) -> int:
    """Triton's tiles are powers of two, and its products at least 16 deep."""
    return max(1 << (extent - 1).bit_length(), 16)


class _Program(ChainProgram):
    def __init__(self, chain: Chain, config: ChainConfig, rounds_f32: bool) -> None:
        self._rounds_f32 = rounds_f32
        super().__init__(chain, config)

    def lane_extent(self, extent: int) -> int:
        return lane_extent(extent)

    def left_operand(self, node: Node) -> Node:
        return formats.tf32(node) if node.dtype == F32 and self._rounds_f32 else node

    def multiplies_in_place(self, load: Load) -> bool:
        return True

    def right_operand(self, node: Node, depth: str, across: str) -> Node:
        node = self.left_operand(node)
        if isinstance(node, Load) and {depth} <= node.names:
            return node
        if is_often_repeated(self.chain, self.config.block_m):
            return self.prepass.load(node, {across: 1, depth: 16})
        # Past the end, a load gives zero but its prologue need not. This guard is tiled already.
        inside = holding(self.schedule.valid[depth])
        is_cast = isinstance(node, Apply) and node.op == "cast" and isinstance(node.args[0], Load)
        return node if is_cast and depth in node.names else select(inside, node, 0)

    def reads_in_place(self, column: Node) -> bool:
        is_light = all(step.op == "cast" for step in find(column, Apply))
        return is_light or self.chain.m <= self.config.block_m


class TritonChainKernel:
    """`chain` under `config`."""

    def __init__(
        self, chain: Chain, config: ChainConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.config, self.device, self.name, self.interpret = config, device, name, interpret
        rounds = not (chain.exact or formats.keeps_f32(interpret))
        self.built = _Program(chain, config, rounds)

    @functools.cached_property
    def source(self) -> str:
        built = self.built
        emitter = Emitter(
            built.program, exact=built.chain.exact, round_tf32=False, native_fp8=False
        )
        return emitter.function(self.name)

    @property
    def arrays(self) -> list[Array]:
        """The launch's inputs and outputs."""
        return [*self.built.program.inputs, *self.built.program.outputs]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        program = self.built.program
        start = functools.partial(
            launch,
            self.source,
            self.name,
            out_types=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in program.outputs],
            grid=program.tiles,
            num_warps=self.config.warps,
            num_stages=self.config.stages,
            capability=self.device.capability,
            interpret=self.interpret,
        )
        return finishing.run(self.built, start, inputs)
