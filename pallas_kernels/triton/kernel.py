"""The Triton kernel of a fusion: one block for each tile, with everything static as a literal."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import jax

from analysis import dtypes
from analysis.dtypes import F32, FP8
from analysis.ir.gemm import GemmFusion
from analysis.ir.guard import ALWAYS
from analysis.ir.index import Index, coordinate, substitute
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import walk
from analysis.rules.elementwise import bitcast
from pallas_kernels.config import TritonConfig
from pallas_kernels.device import Device
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.outputs import Outputs, Store, store_lanes
from pallas_kernels.tiling.schedule import Schedule
from pallas_kernels.tiling.tiler import KLoop, oriented
from pallas_kernels.triton import compat
from pallas_kernels.triton.launch import launch
from pallas_kernels.triton.source import Source, needs_64_bits, type_name


class TritonKernel:
    """`fusion` under `config`. An interpreted kernel multiplies f32 in full, as a CPU does."""

    def __init__(
        self, fusion: GemmFusion, config: TritonConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.config, self.device, self.name, self.interpret = config, device, name, interpret
        self.fusion = oriented(fusion, config)
        self.schedule = Schedule(self.fusion, config)
        block = {"m": config.block_m, "n": config.block_n}
        self._native_fp8 = device.capability >= 89
        self.outputs = Outputs(
            self.schedule, lambda axis, size: math.gcd(size or 0, block[axis]), self._native_fp8
        )
        self._tile = (config.block_m, config.block_n)
        self._code = Source({"i": config.block_m, "j": config.block_n})
        self.source = self._function()

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        buffers = launch(
            self.source,
            self.name,
            [*inputs, *self.schedule.make_table(inputs)],
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self.outputs.buffers],
            grid=self.schedule.tiles,
            num_warps=self.config.warps,
            num_stages=self.config.stages,
            capability=self.device.capability,
            interpret=self.interpret,
        )
        return self.outputs.finish(buffers)

    def _function(self) -> str:
        code, schedule, config = self._code, self.schedule, self.config
        inputs = [*self.fusion.inputs, *filter(None, [schedule.table])]
        arrays = {f"in{i}": array for i, array in enumerate(inputs)}
        arrays |= {f"out{i}": array for i, array in enumerate(self.outputs.buffers)}
        for name, array in arrays.items():
            if (held := formats.memory_type(array.dtype)) != array.dtype:
                code.line(f"{name} = {name}.to(tl.pointer_type({type_name(held)}))")
        code.line("tile = tl.program_id(0)")
        code.line(f"i = tl.arange(0, {config.block_m})[:, None]")
        code.line(f"j = tl.arange(0, {config.block_n})[None, :]")
        code.line(f"lane = tl.arange(0, {config.block_k})[None, :]")
        code.line(f"lane_t = tl.arange(0, {config.block_k})[:, None]")
        with self._when(schedule.busy.terms and f"tile < {code(schedule.busy)}"):
            for name, value in schedule.names:
                code.line(f"{name} = {code(value)}")
            self._products()
            for guard, stores in self.outputs.branches.items():
                with self._when(guard is not ALWAYS and code(guard)):
                    for store in stores:
                        self._store(store)
        comments = [f"    # {name}: {array}" for name, array in arrays.items()]
        return "\n".join([f"def {self.name}({', '.join(arrays)}):", *comments, *code.lines, ""])

    def _when(self, condition: object) -> contextlib.AbstractContextManager[None]:
        return self._code.block(f"if {condition}:") if condition else contextlib.nullcontext()

    def _zero(self, number: int, dtype: dtypes.DType) -> None:
        self._code.line(f"acc{number} = tl.full({self._tile}, 0, {type_name(dtype)})")

    def _products(self) -> None:
        code, fusion = self._code, self.fusion
        sums = dict(enumerate(self.outputs.summed, fusion.products))
        for number, value in sums.items():
            self._zero(number, value.dtype)
        with code.block(f"for r in range({fusion.r}):") if sums else contextlib.nullcontext():
            for number in range(fusion.products):
                self._zero(number, fusion.accumulator)
            for loop in fusion.loops:
                self._loop(KLoop(self.schedule, loop))
            for number, value in sums.items():
                code.line(f"acc{number} += {code(value)}")

    def _operands(self, loop: KLoop, nodes: Sequence[Node], across: Index) -> list[Node]:
        tiled = tuple(loop.zero_tail(loop(node)) for node in nodes)
        numerics = Numerics(tiled, self._native_fp8)
        operands = [
            bitcast(compat.with_whole_predicates(numerics.in_memory(node), across), node.dtype)
            for node in tiled
        ]
        if self.fusion.operand_type == F32 and not self.fusion.exact and not self.interpret:
            return [formats.tf32(operand) for operand in operands]
        return operands

    def _loop(self, loop: KLoop) -> None:
        code, fusion, (m, n), k = self._code, self.fusion, self._tile, self.config.block_k
        lhs = self._operands(loop, loop.loop.lhs, coordinate("i", m))
        rhs = substitute(
            tuple(self._operands(loop, loop.loop.rhs, coordinate("j", n))),
            {"lane": coordinate("lane_t", k)},
        )
        moving = {"step", *(pointer.name for pointer in loop.pointers.values())}
        for term in walk((lhs, rhs)):
            if isinstance(term, Load) and term.names.isdisjoint({*moving, "lane", "lane_t"}):
                code(term)  # Triton hoists arithmetic out of a loop, but not loads.
        for travelled, pointer in loop.pointers.items():
            width = 64 if needs_64_bits(travelled) else 32
            code.line(f"{pointer.name} = tl.cast({code(pointer.start)}, tl.int{width})")
        options = f"out_dtype={type_name(fusion.accumulator)}"
        if fusion.operand_type == F32:
            options += f', input_precision="{"ieee" if fusion.exact else "tf32"}"'
        elif fusion.operand_type in FP8:  # Their tensor cores keep fewer bits than f32 has.
            options += f", max_num_imprecise_acc={min(k, 128)}"
        with code.block(f"for step in range({code(loop.first)}, {code(loop.first + loop.count)}):"):
            for number, (a, b) in enumerate(zip(lhs, rhs, strict=True)):
                left = f"tl.broadcast_to({code(a)}, ({m}, {k}))"
                right = f"tl.broadcast_to({code(b)}, ({k}, {n}))"
                code.line(f"acc{number} = tl.dot({left}, {right}, acc{number}, {options})")
            advances = {pointer.name: code(pointer.advance) for pointer in loop.pointers.values()}
            for name, advance in advances.items():
                code.line(f"{name} += {advance}")

    def _store(self, store: Store) -> None:
        code = self._code
        pointer = code.pointer(f"out{store.buffer}", store.address, store_lanes(store))
        mask = "" if store.guard is ALWAYS else f", mask={code(store.guard)}"
        code.line(f"tl.store({pointer}, {code(store.value)}{mask})")
