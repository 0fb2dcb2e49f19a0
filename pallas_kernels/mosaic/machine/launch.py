"""Runs a program for the `Machine` from JAX: as a Pallas kernel, or in the simulator."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from analysis import dtypes
from analysis.ir.gemm import Array
from pallas_kernels.buffers import aligned_outputs, overwriting, with_unviewed_scalars
from pallas_kernels.mosaic.machine import simulator
from pallas_kernels.mosaic.machine.instructions import Machine
from pallas_kernels.scalar import formats, host
from pallas_kernels.scalar.callback import call_on_host


@dataclasses.dataclass(frozen=True)
class Launch:
    """A grid of `clusters`, each of `blocks` by `warpgroups`, whose threads run `program`.

    The program's memories are the arguments, then TMA's `views`, then the `outputs`. A view is the
    number of an argument, and its shape after the first axis. Launches with one `identity` have the
    same program, and are lowered and compiled once, whatever the shapes of their arrays.
    `aliases` pairs outputs with the arguments whose buffers they are.
    """

    name: str
    identity: Hashable
    program: Callable[[Machine], None] = dataclasses.field(compare=False)
    outputs: Sequence[Array] = dataclasses.field(compare=False)
    clusters: int
    blocks: int = 1
    warpgroups: int = 1
    shared_memory: int = 0
    views: tuple[tuple[int, tuple[int, ...]], ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((array.size,), array.dtype) for array in self.outputs]

    def __call__(self, arguments: Sequence[jax.Array], interpret: bool) -> list[jax.Array]:
        if interpret:
            return self._shaped(call_on_host(self.simulate, self.types, arguments))
        flat = [formats.packed(x).reshape(-1) for x in with_unviewed_scalars(arguments)]
        return aligned_outputs(self._shaped(_launch_p.bind(*flat, launch=self)))

    def _shaped(self, flat: Sequence[jax.Array]) -> list[jax.Array]:
        return [x.reshape(array.shape) for x, array in zip(flat, self.outputs, strict=True)]

    def simulate(self, *arguments: Any) -> list[np.ndarray]:
        inputs, outputs = host.allocate(arguments, self.types, dict(self.aliases))
        views = [host.Buffer(inputs[array].flat.reshape(-1, *rest)) for array, rest in self.views]
        shape, buffers = (self.blocks, self.warpgroups), [*inputs, *views, *outputs]
        simulator.run(self.program, self.clusters, shape, self.shared_memory, buffers)
        return host.collect(outputs, dict(self.aliases))

    def on_gpu(self, *flat: jax.Array) -> Any:
        from jax.experimental.pallas import mosaic_gpu as plgpu  # Importing it takes a second.

        from pallas_kernels.mosaic.machine import compat
        from pallas_kernels.mosaic.machine.gpu import Gpu

        views = [_as_integers(flat[array]).reshape(-1, *rest) for array, rest in self.views]

        aliases, count = dict(self.aliases), len(flat) + len(views)
        constant = set(range(count)).difference(aliases.values())

        def body(*refs: Any) -> None:
            read_only, writable = compat.read_only_ref(), plgpu.RefType()
            kinds = tuple(read_only if i in constant else writable for i in range(len(refs)))

            @plgpu.inline_mgpu(arg_types=kinds)
            def emit(context: Any, *memrefs: Any) -> None:
                inputs, (*new, scratch) = memrefs[:count], memrefs[count:]
                numbers = range(len(self.outputs))
                outputs = [inputs[aliases[i]] if i in aliases else new.pop(0) for i in numbers]
                compat.name_dumps(context.module, self.name)
                self.program(Gpu(context, [*inputs, *outputs], scratch, self.blocks))

            emit(*refs)

        kernel = plgpu.kernel(
            body,
            out_type=[out for i, out in enumerate(self.types) if i not in aliases],
            scratch_types=[plgpu.SMEM((self.shared_memory + 1024,), jnp.uint8)],
            grid=(self.clusters,),
            grid_names=("cluster",),
            cluster=(2,) * (self.blocks - 1),
            cluster_names=("peer",) * (self.blocks - 1),
            num_threads=self.warpgroups,
            thread_name="warpgroup",
            kernel_name=self.name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )
        return overwriting(kernel, [*flat, *views], self.types, aliases)


def _as_integers(x: jax.Array) -> jax.Array:
    """TMA only moves bytes, and knows few types."""
    kind = np.dtype(f"u{x.dtype.itemsize}")
    return x.astype(kind) if x.dtype == dtypes.BOOL else jax.lax.bitcast_convert_type(x, kind)


@functools.lru_cache(maxsize=256)
def _module(launch: Launch, types: tuple[jax.ShapeDtypeStruct, ...], x64: bool) -> bytes:
    """The launch as a module by itself, in MLIR's bytecode.

    Mosaic compiles equal kernels once, but a kernel also holds the stack that it was lowered under.
    So another thread lowers it, which has neither the caller's stack nor its mesh.
    """

    def kernel(*flat: jax.Array) -> list[jax.Array]:
        return launch.on_gpu(*flat)

    def lower() -> bytes:
        with jax.enable_x64(x64):
            traced = jax.jit(kernel, keep_unused=True).trace(*types)
            module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        return mlir.module_to_bytecode(cast(ir.Module, module))

    with ThreadPoolExecutor(1, "fusion-mosaic") as thread:
        return thread.submit(lower).result()


register_backend_cache(_module, "Mosaic launches")  # For `jax.clear_caches`.


def _lower_launch(
    ctx: mlir.LoweringRuleContext, *flat: ir.Value, launch: Launch
) -> Sequence[ir.Value]:
    """A trial and every later program share one lowering of a launch, and one run of ptxas."""
    context = ctx.module_context
    if context.lowering_parameters.for_export:  # Mosaic then writes an older form of its IR.
        return mlir.lower_fun(launch.on_gpu)(ctx, *flat)
    avals = cast(Sequence[jax.core.ShapedArray], ctx.avals_in)
    types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    module = ir.Module.parse(_module(launch, types, jax.config.jax_enable_x64))
    name = mlir.merge_mlir_modules(context.module, launch.name, module, context.symbol_table)
    results = cast(func.FuncOp, context.symbol_table[name]).type.results
    return func.CallOp(results, name, flat).results


# JAX lowers a primitive once for equal parameters, but only within a module.
_launch_p = Primitive("mosaic_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(
    lambda *_, launch: [jax.core.ShapedArray(out.shape, out.dtype) for out in launch.types]
)
mlir.register_lowering(_launch_p, _lower_launch)
