"""The Hopper kernel of a fusion: persistent blocks of one producer and two consumers."""

from __future__ import annotations

import jax

from analysis.ir.gemm import Array, GemmFusion
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.listing import listing
from pallas_kernels.mosaic.machine.instructions import Machine
from pallas_kernels.mosaic.machine.launch import Launch
from pallas_kernels.mosaic.plan.prepare import Prepared
from pallas_kernels.mosaic.plan.repack import padding, repacked
from pallas_kernels.mosaic.plan.routes import KernelPlan
from pallas_kernels.mosaic.roles.consumer import consume
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.mosaic.roles.pipeline import Ring
from pallas_kernels.mosaic.roles.producer import produce
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.tiler import oriented

# Simulating few blocks makes each take several tiles, as they do on large arrays.
SIMULATED_CORES = 2


class MosaicKernel:
    """`fusion` under `config`.

    Its arguments are the fusion's inputs, the schedule's table, TMA's views, and the outputs.
    """

    def __init__(
        self, fusion: GemmFusion, config: MosaicConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.name, self.interpret = name, interpret
        fusion = oriented(fusion, config)
        self._prepared = prepared = Prepared(fusion) if config.prepare else None
        fusion, rounded = (prepared.fusion, prepared.arrays) if prepared else (fusion, frozenset())
        fusion, lengths = repacked(fusion) if config.repack else (fusion, {})
        full_f32 = formats.keeps_f32(interpret)
        self.plan = plan = KernelPlan(fusion, config, device, lengths, rounded, full_f32)
        if interpret:
            plan.clusters = min(plan.clusters, SIMULATED_CORES)

    @property
    def source(self) -> str:
        return listing(self.name, self.plan)

    @property
    def arrays(self) -> list[Array]:
        """The launch's inputs and outputs."""
        return [*self.plan.outputs.inputs, *self.plan.outputs.buffers]

    def program(self, m: Machine) -> None:
        """What each thread does."""
        ring, scope = Ring(m, self.plan), Scope(m, {"peer": m.peer})
        ring.start()
        # One thread of each warpgroup together have 512 registers, taken in eights.
        rings = self.plan.config.rings
        spare = (72 if self.plan.copies else 40) if rings == 1 else 32

        def producer() -> None:
            m.keep_registers(spare)
            produce(ring, scope.nested())

        def consumer() -> None:
            m.keep_registers((512 - spare * rings) // 16 * 8)
            consume(ring, scope.nested())

        m.when(m.warpgroup.op("setp.ge.u32", 2), producer)
        m.when(m.warpgroup.op("setp.lt.u32", 2), consumer)

    @property
    def launch(self) -> Launch:
        plan = self.plan
        identity = plan.fusion.flat, plan.config, tuple(plan.lengths.items())
        grid = plan.clusters, plan.blocks, plan.warpgroups
        memory = plan.shared_memory, tuple((array, (row,)) for array, row in plan.views)
        outputs, aliases = plan.outputs.buffers, tuple(plan.outputs.aliases.items())
        return Launch(self.name, identity, self.program, outputs, *grid, *memory, aliases)

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        copies = self._prepared.compute(inputs, self.plan.full_f32) if self._prepared else []
        plan, arguments = self.plan, self.plan.outputs.start([*inputs, *copies])
        if plan.lengths:
            pad = padding([(plan.fusion.inputs[i], n) for i, n in plan.lengths.items()])
            copies = pad([arguments[i] for i in plan.lengths], self.interpret)
            for number, copy in zip(plan.lengths, copies, strict=True):
                arguments[number] = copy
        arguments += plan.schedule.make_table(inputs)
        return plan.outputs.finish(self.launch(arguments, self.interpret))
