"""The Triton kernel of a `GemmFusion`."""

from __future__ import annotations

import math

import jax

from analysis.ir.gemm import Array, GemmFusion
from pallas_kernels.config import TritonConfig
from pallas_kernels.device import Device
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.gemm_program import gemm_program, k_loops
from pallas_kernels.tiling.outputs import Outputs
from pallas_kernels.tiling.schedule import Schedule
from pallas_kernels.tiling.tiler import oriented
from pallas_kernels.triton.emitter import Emitter
from pallas_kernels.triton.launch import launch


class TritonKernel:
    """`fusion` under `config`."""

    def __init__(
        self, fusion: GemmFusion, config: TritonConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.config, self.device, self.name, self.interpret = config, device, name, interpret
        self.fusion = oriented(fusion, config)
        self.schedule = Schedule(self.fusion, config)
        block = {"m": config.block_m, "n": config.block_n}
        native_fp8 = device.capability >= 89
        self.outputs = Outputs(
            self.schedule, lambda axis, size: math.gcd(size or 0, block[axis]), native_fp8
        )
        self.program = gemm_program(self.schedule, k_loops(self.schedule), self.outputs)
        rounds = not (fusion.exact or formats.keeps_f32(interpret))
        emitter = Emitter(
            self.program, exact=fusion.exact, round_tf32=rounds, native_fp8=native_fp8
        )
        self.source = emitter.function(name)

    @property
    def arrays(self) -> list[Array]:
        """The launch's inputs and outputs."""
        return [*self.outputs.inputs, *self.outputs.buffers]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        buffers = launch(
            self.source,
            self.name,
            [*self.outputs.start(inputs), *self.schedule.make_table(inputs)],
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self.outputs.buffers],
            grid=self.schedule.tiles,
            num_warps=self.config.warps,
            num_stages=self.config.stages,
            capability=self.device.capability,
            interpret=self.interpret,
            aliases=self.outputs.aliases,
        )
        return self.outputs.finish(buffers)
