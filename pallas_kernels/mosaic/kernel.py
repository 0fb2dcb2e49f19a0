"""The Hopper kernel of a fusion: persistent blocks of one producer and two consumers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from analysis import dtypes
from analysis.gemm import GemmFusion
from pallas_kernels import formats, host
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic import simulator
from pallas_kernels.mosaic.consumer import consume
from pallas_kernels.mosaic.evaluate import Scope
from pallas_kernels.mosaic.listing import listing
from pallas_kernels.mosaic.machine import Machine
from pallas_kernels.mosaic.pipeline import Ring
from pallas_kernels.mosaic.plan import Plan
from pallas_kernels.mosaic.producer import produce
from pallas_kernels.mosaic.repack import repacked
from pallas_kernels.program import oriented

# Simulating few blocks makes each take several tiles, as they do on large arrays.
_SIMULATED_CORES = 2


class MosaicKernel:
    """`fusion` under `config`. An interpreted kernel multiplies f32 in full, as a CPU does.

    Its arguments are the fusion's inputs, the schedule's table, TMA's views, and the outputs.
    """

    def __init__(
        self, fusion: GemmFusion, config: MosaicConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.name, self.interpret = name, interpret
        fusion, lengths = repacked(fusion) if config.repack else (fusion, {})
        self.plan = plan = Plan(oriented(fusion, config), config, device, lengths, interpret)
        if interpret:
            plan.clusters = min(plan.clusters, _SIMULATED_CORES)
        self._first_view = len(fusion.inputs) + (plan.schedule.table is not None)

    @property
    def source(self) -> str:
        return listing(self.name, self.plan)

    def program(self, m: Machine) -> None:
        """What each thread does."""
        ring, scope = Ring(m, self.plan), Scope(m, {"peer": m.peer})
        ring.start()
        # One thread of each warpgroup together have 512 registers, taken in eights.
        rings = self.plan.config.rings
        spare = (72 if self.plan.copies else 40) if rings == 1 else 32

        def producer() -> None:
            m.keep_registers(spare)
            produce(ring, scope.nested(), self._first_view)

        def consumer() -> None:
            m.keep_registers((512 - spare * rings) // 16 * 8)
            consume(ring, scope.nested(), self._first_view + len(self.plan.views))

        m.when(m.warpgroup.op("setp.ge.u32", 2), producer)
        m.when(m.warpgroup.op("setp.lt.u32", 2), consumer)

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        plan = self.plan
        padded = [
            jnp.pad(x, [(0, want - have) for have, want in zip(x.shape, array.shape, strict=True)])
            if number in plan.lengths
            else x
            for number, (x, array) in enumerate(zip(inputs, plan.fusion.inputs, strict=True))
        ]
        arguments = [*padded, *plan.schedule.make_table(inputs)]
        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in plan.outputs.buffers]
        if self.interpret:
            run = functools.partial(self._simulate, types)
            return plan.outputs.finish(jax.pure_callback(run, types, *arguments))
        return plan.outputs.finish(self._launch(types, arguments))

    def _simulate(self, types: Sequence[jax.ShapeDtypeStruct], *arguments: Any) -> list[np.ndarray]:
        plan, outputs = self.plan, host.allocate(types)
        inputs = [host.Buffer(np.asarray(argument)) for argument in arguments]
        views = [
            host.Buffer(inputs[array].flat.reshape(-1, stride)) for array, stride in plan.views
        ]
        simulator.run(
            self.program,
            plan.clusters,
            (plan.blocks, plan.warpgroups),
            plan.shared_memory,
            [*inputs, *views, *outputs],
        )
        return host.collect(outputs)

    def _launch(self, types: Sequence[jax.ShapeDtypeStruct], arguments: Sequence[jax.Array]) -> Any:
        from jax.experimental.pallas import mosaic_gpu as plgpu  # Importing it takes a second.

        from pallas_kernels.mosaic import compat
        from pallas_kernels.mosaic.gpu import Gpu

        plan = self.plan
        flat = [formats.packed(argument).reshape(-1) for argument in arguments]
        views = [_as_integers(flat[array]).reshape(-1, stride) for array, stride in plan.views]

        def body(*refs: Any) -> None:
            kinds = [compat.read_only_ref()] * (len(flat) + len(views))

            @plgpu.inline_mgpu(arg_types=(*kinds, *[plgpu.RefType()] * (len(refs) - len(kinds))))
            def emit(context: Any, *memrefs: Any) -> None:
                self.program(Gpu(context, memrefs[:-1], memrefs[-1], plan.blocks))

            emit(*refs)

        return plgpu.kernel(
            body,
            out_type=list(types),
            scratch_types=[plgpu.SMEM((plan.shared_memory + 1024,), jnp.uint8)],
            grid=(plan.clusters,),
            grid_names=("cluster",),
            cluster=(2,) * (plan.blocks - 1),
            cluster_names=("peer",) * (plan.blocks - 1),
            num_threads=plan.warpgroups,
            thread_name="warpgroup",
            kernel_name=self.name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*flat, *views)


def _as_integers(x: jax.Array) -> jax.Array:
    """TMA only moves bytes, and knows few types."""
    kind = np.dtype(f"u{x.dtype.itemsize}")
    return x.astype(kind) if x.dtype == dtypes.BOOL else jax.lax.bitcast_convert_type(x, kind)
