"""Assembles the kernels of a program that is still being lowered.

XLA runs ptxas only when it compiles the whole program, and a failure then is past any fallback. So
each launch is first compiled by itself. Both back ends keep what they assemble for the life of the
process, and the copy is the very same call, so the whole program then finds its kernels ready.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from analysis import dtypes
from pallas_kernels import compat
from pallas_kernels.device import describe
from pallas_kernels.triton import compat as triton_compat

_CUSTOM_CALL = "stablehlo.custom_call"
_LAUNCHES = ("mosaic_gpu", "triton_kernel_call")
# A split copies 64-bit elements too.
_TYPES = (*dtypes.NAMES, *map(np.dtype, ("int64", "uint64", "float64")))
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")

type _Background = tuple[ThreadPoolExecutor, list[Future[None]]]
_BACKGROUND: contextvars.ContextVar[_Background | None] = contextvars.ContextVar(
    "assembly", default=None
)


def _launches(operations: Iterable[ir.OpView], symbols: ir.SymbolTable) -> Iterator[ir.Operation]:
    for view in operations:
        operation = view.operation
        if operation.name == _CUSTOM_CALL:
            if ir.StringAttr(operation.attributes["call_target_name"]).value.startswith(_LAUNCHES):
                yield operation
        elif operation.name == "func.call":
            callee = ir.FlatSymbolRefAttr(operation.attributes["callee"]).value
            yield from _launches([symbols[callee]], symbols)
        for region in operation.regions:
            for block in region.blocks:
                yield from _launches(block.operations, symbols)


@dataclasses.dataclass(frozen=True)
class _Call:
    """A custom call, apart from the module and the MLIR context that it came from."""

    operands: tuple[ShapedArray, ...]
    results: tuple[ShapedArray, ...]
    attributes: tuple[tuple[str, str], ...]

    @staticmethod
    def of(launch: ir.Operation) -> _Call:
        element_types = {str(mlir.dtype_to_ir_type(dtype)): dtype for dtype in _TYPES}

        def aval(value: ir.Value) -> ShapedArray:
            tensor = ir.RankedTensorType(value.type)
            return ShapedArray(tensor.shape, element_types[str(tensor.element_type)])

        names = (name for name in launch.attributes if name not in _SHARDINGS)
        attributes = tuple((name, str(launch.attributes[name])) for name in names)
        return _Call(
            tuple(map(aval, launch.operands)), tuple(map(aval, launch.results)), attributes
        )

    def emit(self, operands: Sequence[ir.Value]) -> list[ir.Value]:
        types = [
            ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
            for aval in self.results
        ]
        attributes = {name: ir.Attribute.parse(text) for name, text in self.attributes}
        return list(ir.Operation.create(_CUSTOM_CALL, types, operands, attributes).results)

    def compile(self, gpu: jax.Device) -> None:
        def assembly(*operands: jax.Array) -> list[jax.Array]:
            return _call_p.bind(*operands, call=self)

        there = jax.sharding.make_single_device_sharding(gpu)
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there) for x in self.operands]
        # A program that comes from JAX's compilation cache must not wait for ptxas here.
        with compat.least_cached_seconds(0.0), jax.enable_x64(True):
            jax.jit(assembly, out_shardings=there).lower(*specs).compile()


_call_p = Primitive("assembly")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, call: list(call.results))
mlir.register_lowering(_call_p, lambda ctx, *operands, call: call.emit(operands))


def _check_shared_memory(launch: ir.Operation, gpu: jax.Device) -> None:
    """Triton decides by itself how much a kernel takes. A Mosaic kernel is planned to fit."""
    config = ir.DictAttr(launch.attributes["mhlo.backend_config"])
    if "opaque" in config:
        needed = triton_compat.shared_memory(ir.StringAttr(config["opaque"]).value_bytes)
        if needed > (room := describe(gpu).shared_memory):
            raise ValueError(f"it needs {needed} bytes of shared memory, and a block has {room}")


def assemble(operations: Iterable[ir.OpView], symbols: ir.SymbolTable, gpu: jax.Device) -> None:
    """Raises what XLA would, if it cannot compile or load a kernel that `operations` launch."""
    launches = list(_launches(operations, symbols))
    for launch in launches:
        _check_shared_memory(launch, gpu)
    calls = list(map(_Call.of, launches))
    # Another thread has none of the program's mesh, trace or MLIR context.
    if background := _BACKGROUND.get():
        pool, started = background
        started += (pool.submit(call.compile, gpu) for call in calls)
        return
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: call.compile(gpu), calls))


def in_parallel[T](lower: Callable[[], T]) -> T:
    """`lower()`, with its kernels assembled side by side while it goes on to the next.

    By the time that one fails, its place in the program is long past. So then `lower` runs again,
    and waits for each kernel, which costs little for those that are already assembled.
    """
    started: list[Future[None]] = []
    with ThreadPoolExecutor(thread_name_prefix="fusion-assembly") as pool:
        token = _BACKGROUND.set((pool, started))
        try:
            lowered = lower()
        finally:
            _BACKGROUND.reset(token)
    return lower() if any(future.exception() for future in started) else lowered
