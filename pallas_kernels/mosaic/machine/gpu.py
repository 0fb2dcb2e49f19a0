"""The machine's instructions as Mosaic GPU IR, inside a Pallas kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, nvvm, scf

from analysis import dtypes
from analysis.dtypes import DType
from analysis.rules.elementwise import LIBRARY
from pallas_kernels.mosaic.machine import compat
from pallas_kernels.mosaic.machine.instructions import (
    WARPGROUP,
    Argument,
    Machine,
    Matrix,
    Memory,
    Reg,
    Static,
)

# Integer arithmetic is LLVM's, which folds and hoists it. The rest is PTX on untyped registers.
_INTEGER = {
    "add": "addi", "sub": "subi", "mul": "muli", "and": "andi", "or": "ori", "xor": "xori",
    "shl": "shli", "shr.u32": "shrui", "shr.s32": "shrsi", "div.u32": "divui", "rem.u32": "remui",
    "max.s32": "maxsi", "min.s32": "minsi", "max.u32": "maxui", "min.u32": "minui",
    "select": "select",
}  # fmt: skip
_MATH_NAMES = {"pow": "powf", "rint": "roundeven"}
_NARROW_SOURCES = ("cvt.f32.f16", "cvt.rn.f16x2.e4m3x2", "cvt.rn.f16x2.e5m2x2")
_PTX_TYPES = {
    dtypes.BF16: "bf16", dtypes.F16: "f16", dtypes.F32: "tf32", dtypes.I8: "s8",
    dtypes.E4M3: "e4m3", dtypes.E5M2: "e5m2",
}  # fmt: skip
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_CONSTRAINTS = {1: "b", 32: "r", 64: "l"}


def _int(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _value(x: Any, bits: int = 32) -> Any:
    if isinstance(x, ir.Value):
        return x
    if isinstance(x, bool | np.bool_):
        return compat.constant(_int(1), int(x))
    return compat.constant(_int(bits), (int(x) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))


def _ptx(code: str, *args: Any, results: int = 0, pure: bool = False, tied: int = 0) -> list[Any]:
    """Inline PTX with 32-bit `results`, the first `tied` of which start as the first `args`."""
    values = [_value(arg) for arg in args]
    inputs = [str(i) if i < tied else _CONSTRAINTS[v.type.width] for i, v in enumerate(values)]
    constraints = ",".join(["=r"] * results + inputs + ([] if pure or results else ["~{memory}"]))
    kind = ir.Type.parse("!llvm.void") if not results else _int(32)
    if results > 1:
        kind = llvm.StructType.get_literal([kind] * results)
    out = llvm.inline_asm(kind, values, code, constraints, has_side_effects=not pure)
    if results > 1:
        return [llvm.extractvalue(_int(32), out, [i]) for i in range(results)]
    return [out] * results


def _places(start: int, count: int) -> str:
    return ", ".join(f"${i}" for i in range(start, start + count))


def _scalar_op(name: str, *args: Any) -> Any:
    values = [_value(arg) for arg in args]
    if name in _INTEGER:
        return getattr(arith, _INTEGER[name])(*values)
    if name.startswith("setp") and not name.endswith("f32"):
        _, test, kind = name.split(".")
        test = test if test in ("eq", "ne") else kind[0] + test
        return arith.cmpi(getattr(arith.CmpIPredicate, test), *values)
    if name in LIBRARY or name.startswith("setp"):
        floats = [arith.bitcast(ir.F32Type.get(), value) for value in values]
        if name.startswith("setp"):
            test = name.split(".")[1].upper()
            return arith.cmpf(
                getattr(arith.CmpFPredicate, "UNE" if test == "NE" else f"O{test}"), *floats
            )
        function = compat.fmod if name == "fmod" else getattr(math, _MATH_NAMES.get(name, name))
        return arith.bitcast(_int(32), function(*floats))
    code = f"{name} {_places(0, len(values) + 1)};"
    if name == "lop3.and_xor":  # ptxas would take two instructions for two constants.
        code = "lop3.b32 $0, $1, $2, $3, 0x6a;"
    elif (plain := name.removesuffix(".high")) in _NARROW_SOURCES:
        half = "lo" if plain == name else "hi"
        code = f"{{ .reg .b16 lo, hi; mov.b32 {{lo, hi}}, $1; {plain} $0, {half}; }}"
    return _ptx(code, *values, results=1, pure=True)[0]


class Gpu(Machine):
    """Emits IR. `arguments` are the kernel's global memrefs, and `scratch` its shared memory."""

    def __init__(self, context: Any, arguments: Sequence[Any], scratch: Any, blocks: int) -> None:
        self._context, self._arguments, self._blocks = context, arguments, blocks
        self._aliased = {i for i, ref in enumerate(arguments) if arguments.count(ref) > 1}
        self._bases = [llvm.ptrtoint(_int(64), compat.memref_pointer(ref)) for ref in arguments]
        self.thread = self._special("%tid.x") % WARPGROUP
        self.warpgroup = self._scalar(mgpu.warpgroup_idx(sync=True))
        self.cluster = self._special("%ctaid.x") // blocks
        self.peer = self._special("%ctaid.x") % blocks
        start = self._scalar(llvm.ptrtoint(_int(32), compat.memref_pointer(scratch)))
        self.shared = start + 1023 & -1024  # Swizzle patterns repeat every 1024 bytes.

    def _scalar(self, value: Any) -> Reg:
        data = np.empty((1, 1, 1, 1), object)
        data[0, 0, 0, 0] = value
        return Reg(self, data)

    def _special(self, register: str) -> Reg:
        return self._scalar(_ptx(f"mov.u32 $0, {register};", results=1, pure=True)[0])

    def _each(self, fn: Callable[..., Sequence[Any]], results: int, *args: Any) -> list[Reg]:
        """Calls `fn` on each register of `args`, which broadcast."""
        each = np.broadcast(*(arg.whole if isinstance(arg, Reg) else arg for arg in args))
        shape = (1,) * (4 - each.ndim) + each.shape
        outputs = np.empty((results, each.size), object)
        for place, values in enumerate(each):
            for number, result in enumerate(fn(*values)):
                outputs[number, place] = result
        return [Reg(self, output.reshape(shape)) for output in outputs]

    def _flat(self, regs: Sequence[Reg]) -> list[Any]:
        return [value for reg in regs for value in reg.spread(reg.shape).data.flat]

    def _like(self, regs: Sequence[Reg], values: Sequence[Any]) -> list[Reg]:
        remaining = iter(values)
        return [
            self._each(lambda _: [next(remaining)], 1, np.zeros((*r.shape, 1)))[0] for r in regs
        ]

    def constant(self, value: Static | bool) -> Reg:
        return self._each(lambda x: [_value(x)], 1, value)[0]

    def op(self, name: str, *args: Argument) -> Reg:
        return self._each(lambda *values: [_scalar_op(name, *values)], 1, *args)[0]

    def loop(
        self, count: Reg, carry: Sequence[Reg], body: Callable[[Reg, list[Reg]], Sequence[Reg]]
    ) -> list[Reg]:
        loop = compat.ForOp(_value(0), *self._flat([count]), _value(1), self._flat(carry))
        loop.attributes["llvm.loop_annotation"] = compat.no_unrolling()
        with ir.InsertionPoint(loop.body):
            new = body(
                self._scalar(loop.induction_variable), self._like(carry, loop.inner_iter_args)
            )
            scf.yield_(self._flat([n.spread(old.shape) for n, old in zip(new, carry, strict=True)]))
        return self._like(carry, loop.results)

    def when(self, condition: Reg, body: Callable[[], None]) -> None:
        with mgpu.when(*self._flat([condition])):
            body()

    def _access(
        self, code: str, memory: Memory | None, at: Reg, *args: Any, **options: Any
    ) -> list[Reg]:
        """PTX in which `[@]` is the address `at`, whose register is the last operand.

        The constant part goes in the text. LLVM would otherwise spend registers on each address.
        """
        results, base = options.get("results", 0), Reg(self, at.data)
        offsets = np.multiply(at.offset, memory.itemsize if memory else 1)
        start = int(offsets.min()) if np.abs(offsets).max() >= 2**23 else 0

        def pointer(index: Any) -> list[Any]:
            assert memory is not None
            distance = arith.muli(arith.extsi(_int(64), index), _value(memory.itemsize, 64))
            return [arith.addi(arith.addi(self._bases[memory.number], distance), _value(start, 64))]

        def emit(address: Any, offset: int, *values: Any) -> list[Any]:
            if not -(2**31) <= offset < 2**31:
                address, offset = arith.addi(address, _value(offset, 64)), 0
            text = code.replace("[@]", f"[${results + len(values)}+{offset}]")
            return _ptx(text, *values, address, **options)

        if memory:
            (base,) = self._each(pointer, 1, base)
        return self._each(emit, results, base, offsets - start, *(a for a in args if a is not None))

    def load(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        mask: Reg | None = None,
        early: bool = False,
    ) -> list[Reg]:
        words = max(size // 4, 1)
        space, pure = ("global.nc", not early) if memory else ("shared", False)
        if memory and memory.number in self._aliased:  # Compilers take `nc` data for constant.
            space, pure = "global", False
        code = f"ld.{space}.{_ACCESS[size]} {{{_places(0, words)}}}, [@];"
        if mask is not None:
            code = "".join(f"mov.b32 ${i}, 0; " for i in range(words)) + f"@${words} {code}"
        return self._access(code, memory, at, mask, results=words, pure=pure)

    def store(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        words: Sequence[Reg],
        mask: Reg | None = None,
    ) -> None:
        space = "global" if memory else "shared"
        code = f"st.{space}.{_ACCESS[size]} [@], {{{_places(0, len(words))}}};"
        self._access(code if mask is None else f"@${len(words)} {code}", memory, at, *words, mask)

    def add(self, memory: Memory, at: Reg, value: Reg, dtype: DType, mask: Reg | None) -> None:
        code = f"red.global.add.{'f32' if dtype == dtypes.F32 else 's32'} [@], $0;"
        self._access(code if mask is None else f"@$1 {code}", memory, at, value, mask)

    def prefetch(self, memory: Memory, at: Reg, mask: Reg | None) -> None:
        self._access(f"{'@$0 ' if mask else ''}prefetch.global.L2 [@];", memory, at, mask)

    def load_matrices(self, at: Reg, transposed: bool) -> list[Reg]:
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
        code = f"{name} {{{_places(0, 4)}}}, [$4];"
        return self._each(functools.partial(_ptx, code, results=4), 4, at)

    def store_matrices(self, at: Reg, words: Sequence[Reg]) -> None:
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {{{_places(1, 4)}}};"
        self._each(functools.partial(_ptx, code), 0, at, *words)

    def shuffle(self, value: Reg, distance: int) -> Reg:
        code = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
        return self._each(functools.partial(_ptx, code, results=1), 1, value)[0]

    def in_any_lane(self, condition: Reg) -> Reg:
        code = "vote.sync.ballot.b32 $0, $1, 0xffffffff;"
        (lanes,) = self._each(functools.partial(_ptx, code, results=1), 1, condition)
        return lanes.op("setp.ne.u32", 0)

    def send(self, to: Reg, words: Sequence[Reg], barrier: Reg, mask: Reg) -> None:
        code = (
            "{ .reg .b32 to, signal; mapa.shared::cluster.u32 to, $0, $2; "
            "mapa.shared::cluster.u32 signal, $1, $2; @$3 st.async.weak.shared::cluster"
            ".mbarrier::complete_tx::bytes.v2.b32 [to], {$4, $5}, [signal]; }"
        )
        _ptx(code, *self._flat([to, barrier, self.peer ^ 1, mask, *words]))

    def copy(self, to: Reg, memory: Memory, at: Reg, mask: Reg | None, cached: bool) -> None:
        size = 16 if mask is None else mask.where(16, 0)
        code = f"cp.async.{'ca' if cached else 'cg'}.shared.global [$0], [@], 16, $1;"
        self._access(code, memory, at, to, size)

    def _is_first(self) -> Any:
        return self._flat([self.thread.op("setp.eq.u32", 0)])[0]

    def fetch(
        self,
        to: Reg,
        view: int,
        corner: Sequence[Reg],
        shape: tuple[int, ...],
        barrier: Reg,
        both: bool,
    ) -> None:
        source = self._arguments[view]
        itemsize = mgpu.bytewidth(source.type.element_type)
        address, signal, *starts = self._flat([to, barrier, *corner])
        self._context.async_copy(
            src_ref=source,
            dst_ref=compat.shared_memref(address, shape, source.type.element_type),
            gmem_slice=tuple(
                mgpu.ds(arith.index_cast(ir.IndexType.get(), start), size)
                for start, size in zip(starts, shape, strict=True)
            ),
            barrier=compat.barrier_at(signal),
            swizzle=shape[-1] * itemsize if max(shape[:-1]) > 1 else None,
            arrive=False,
            collective=gpu.Dimension.x if both else None,
            predicate=self._is_first(),
        )

    def make_barriers(self, arrivals: Sequence[tuple[Reg, int]]) -> None:
        def initialise() -> None:
            for barrier, count in arrivals:
                code = f"mbarrier.init.shared::cta.b64 [$0], {count};"
                self._each(functools.partial(_ptx, code), 0, barrier)
            _ptx("fence.mbarrier_init.release.cluster;")

        self.when((self.thread | self.warpgroup).op("setp.eq.u32", 0), initialise)
        if self._blocks > 1:
            _ptx("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
        else:
            gpu.barrier()

    def expect(self, barrier: Reg, size: int) -> None:
        code = f"@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};"
        _ptx(code, *self._flat([barrier]), self._is_first())

    def arrive_after_copies(self, barrier: Reg) -> None:
        _ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", *self._flat([barrier]))

    def arrive(self, barrier: Reg, condition: Reg | None = None) -> None:
        lane = self.thread % 32
        signals = lane.op("setp.lt.u32", self._blocks)
        code = "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];"
        if self._blocks > 1:
            code = (
                "{ .reg .b32 far; @$1 mapa.shared::cluster.u32 far, $0, $2; "
                "@$1 mbarrier.arrive.shared::cluster.b64 _, [far]; }"
            )
        signals = signals & condition if condition else signals
        self._each(functools.partial(_ptx, code), 0, barrier, signals, lane)

    def wait(self, barrier: Reg, parity: Reg) -> None:
        code = (
            "{ .reg .pred done; again: "
            "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1, 10000000; @!done bra again; }"
        )
        _ptx(code, *self._flat([barrier, parity]))

    def fence_proxies(self) -> None:
        _ptx("fence.proxy.async.shared::cta;")

    def synchronise_warp(self) -> None:
        _ptx("bar.warp.sync 0xffffffff;")

    def synchronise_warpgroup(self) -> None:
        self.fence_proxies()
        _ptx(f"bar.sync $0, {WARPGROUP};", *self._flat([self.warpgroup + 1]))

    def keep_registers(self, count: int) -> None:
        action = nvvm.SetMaxRegisterAction
        nvvm.setmaxregister(count, action.increase if count > 96 else action.decrease)

    def _pinned(self, regs: Sequence[Reg]) -> list[Reg]:
        """The same registers, which LLVM may neither compute later nor use earlier than here."""
        values = self._flat(regs)
        return self._like(regs, _ptx("", *values, results=len(values), tied=len(values)))

    def begin_products(self, registers: Sequence[Reg], lasting: Sequence[Reg] = ()) -> list[Reg]:
        ready = [self._pinned([reg])[0] for reg in (*registers, *lasting)]
        if kept := self._flat(ready[len(registers) :]):
            _ptx(compat.keeping_alive(len(kept)), *kept)
        _ptx("wgmma.fence.sync.aligned;")
        return ready

    def _descriptor(self, matrix: Matrix) -> Any:
        start = (Reg(self, matrix.address.data) & 0x3FFFF) >> 4
        low = start + (matrix.address.offset >> 4) + (matrix.leading >> 4 << 16)
        high = 8 * matrix.swizzle >> 4 | {128: 1, 64: 2, 32: 3}[matrix.swizzle] << 30
        return arith.ori(arith.extui(_int(64), *self._flat([low])), _value(high << 32, 64))

    def multiply(
        self, total: Reg, a: Reg | Matrix, b: Matrix, types: tuple[DType, DType], add: bool
    ) -> Reg:
        sums = self._flat([total])
        count, in_shared = len(sums), isinstance(a, Matrix)
        left = [self._descriptor(a)] if isinstance(a, Matrix) else self._flat([a])
        operand = _places(2 * count, len(left))
        flags = [int(add)] + [1, 1] * (types[0] != dtypes.I8)
        if types[0].itemsize == 2:
            flags += [int(m.transposed) for m in (a, b) if isinstance(m, Matrix)]
        kinds = ".".join(
            ["s32" if types[0] == dtypes.I8 else "f32", *map(_PTX_TYPES.__getitem__, types)]
        )
        code = (
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // types[0].itemsize}.{kinds} "
            f"{{{_places(0, count)}}}, {operand if in_shared else f'{{{operand}}}'}, "
            f"${2 * count + len(left)}, {', '.join(map(str, flags))};"
        )
        return self._like(
            [total], _ptx(code, *sums, *left, self._descriptor(b), results=count, tied=count)
        )[0]

    def commit_products(self) -> None:
        _ptx("wgmma.commit_group.sync.aligned;")

    def await_products(self, pending: int, totals: Sequence[Reg] = ()) -> list[Reg]:
        wait = f"wgmma.wait_group.sync.aligned {pending};"
        _ptx(compat.ending_block(wait) if totals else wait)
        return [self._pinned([total])[0] for total in totals]
