"""Writes a tile program as a Triton function: one block for each tile, with static literals."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from analysis.dtypes import F32, FP8
from analysis.ir.guard import ALWAYS
from analysis.ir.index import coordinate, substitute
from analysis.ir.nodes import Constant, Load, Node
from analysis.ir.terms import find, walk
from analysis.rules.elementwise import bitcast
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.program import (
    Assign,
    Bind,
    Contract,
    Loop,
    Reduce,
    Register,
    Statement,
    Store,
    Sum,
    TileProgram,
    Variable,
    branches,
)
from pallas_kernels.tiling.tiler import KLoop, lanes_of
from pallas_kernels.triton import compat
from pallas_kernels.triton.source import Source, needs_64_bits, register_name, type_name


class Emitter:
    """The source of `program`.

    The lane `i` runs down a tile and every other lane across it. A contraction's right operand has
    its depth lane down, under that lane's name with `_t`.

    Args:
        exact: f32 operands are multiplied in full.
        round_tf32: f32 operands of a k loop are first rounded to TF32.
        native_fp8: the GPU converts 8-bit floats.
    """

    def __init__(
        self, program: TileProgram, *, exact: bool, round_tf32: bool, native_fp8: bool
    ) -> None:
        self._program, self._lanes = program, program.lanes
        self._exact, self._round_tf32, self._native_fp8 = exact, round_tf32, native_fp8
        self._code = Source(program.lanes)

    def function(self, name: str) -> str:
        code, program = self._code, self._program
        arrays = {f"in{i}": array for i, array in enumerate(program.inputs)}
        arrays |= {f"out{i}": x for i, x in enumerate(program.outputs) if i not in program.aliases}
        for argument, array in arrays.items():
            if (held := formats.memory_type(array.dtype)) != array.dtype:
                code.line(f"{argument} = {argument}.to(tl.pointer_type({type_name(held)}))")
        for output, base in program.aliases.items():
            code.line(f"out{output} = in{base}")
        code.line("tile = tl.program_id(0)")
        for lane, extent in self._lanes.items():
            down, across = (f"tl.arange(0, {extent})[{x}]" for x in (":, None", "None, :"))
            code.line(f"{lane} = {down if lane == 'i' else across}")
            if lane != "i":
                code.line(f"{lane}_t = {down}")
        with self._when(program.busy.terms and f"tile < {code(program.busy)}"):
            self._attempts(program.retry) if program.retry else self._run(program.body)
        comments = [f"    # {argument}: {array}" for argument, array in arrays.items()]
        return "\n".join([f"def {name}({', '.join(arrays)}):", *comments, *code.lines, ""])

    def _attempts(self, retry: Node) -> None:
        code = self._code
        code.line("wanted = tl.full([], 1, tl.int32)")
        with code.block("for attempt in range(2):"), code.block("if wanted > 0:"):
            self._run(self._program.body)
            failed = f"tl.broadcast_to(tl.cast({code(retry)}, tl.int32), ({self._lanes['i']}, 1))"
            code.line(f"wanted = tl.max({failed})")

    def _when(self, condition: object) -> contextlib.AbstractContextManager[None]:
        return self._code.block(f"if {condition}:") if condition else contextlib.nullcontext()

    def _run(self, body: Sequence[Statement]) -> None:
        code = self._code
        for statement in body:
            match statement:
                case Bind(name, value):
                    code.assign(name, code(value))
                case Assign(target, Constant(dtype) as value) if str(value.value) in ("0", "0.0"):
                    self._set(target, f"tl.full({self._shape(target)}, 0, {type_name(dtype)})")
                case Assign(target, value):
                    self._set(target, f"tl.broadcast_to({code(value)}, {self._shape(target)})")
                case Contract():
                    self._contract(self._upright(statement))
                case Loop(stretch=KLoop() as k):
                    self._k_loop(statement, k)
                case Loop():
                    self._hoist_loads(statement)
                    with self._repeating(statement):
                        self._run(statement.body)
        self._read_before_overwriting([s for s in body if isinstance(s, Store)])
        for guard, stores in branches(body).items():
            with self._when(guard is not ALWAYS and code(guard)):
                for store in stores:
                    self._store(store)

    def _read_before_overwriting(self, stores: Sequence[Store]) -> None:
        """Triton may give an element's load and its store to different warps."""
        bases = self._program.aliases.values()
        if loads := [load for load in find(stores, Load) if load.array in bases]:
            for load in loads:
                self._code(load)
            self._code.line("tl.debug_barrier()")

    def _shape(self, register: Register) -> tuple[int, int]:
        _, *across = register.lanes if isinstance(register, Variable) else "ij"
        return self._lanes["i"], self._lanes[across[0]] if across else 1

    def _set(self, register: Register, text: str) -> None:
        self._code.assign(register_name(register), text)

    def _repeating(self, loop: Loop) -> contextlib.AbstractContextManager[None]:
        code = self._code
        bounds = f"{code(loop.first)}, {code(loop.first + loop.count)}"
        header = f"for {loop.counter} in range({bounds}):"
        return code.block(header, changing=[loop.counter, *map(register_name, loop.assigned)])

    def _hoist_loads(self, loop: Loop) -> None:
        """Triton hoists arithmetic out of a loop, but not the load of a left operand."""
        bound = {loop.counter, *(s.name for s in loop.body if isinstance(s, Bind))}
        for product in loop.body:
            match product:
                case Contract(_, Load() as lhs) if lhs.names.isdisjoint(bound):
                    self._code(lhs)

    def _upright(self, product: Contract) -> Contract:
        """With the depth lane of the right operand running down."""
        down = coordinate(f"{product.depth}_t", self._lanes[product.depth])
        rhs = substitute(product.rhs, {product.depth: down})
        return Contract(product.target, product.lhs, rhs, product.depth, product.accumulate)

    def _contract(self, product: Contract) -> None:
        code, target = self._code, product.target
        (m, n), k = self._shape(target), self._lanes[product.depth]
        options = f"out_dtype={type_name(target.dtype)}"
        if product.lhs.dtype == F32:
            options += f', input_precision="{"ieee" if self._exact else "tf32"}"'
        elif product.lhs.dtype in FP8:  # Their tensor cores keep fewer bits than f32 has.
            options += f", max_num_imprecise_acc={min(k, 128)}"
        left = f"tl.broadcast_to({code(product.lhs)}, ({m}, {k}))"
        right = f"tl.broadcast_to({code(product.rhs)}, ({k}, {n}))"
        total = register_name(target) if product.accumulate else None
        self._set(target, f"tl.dot({left}, {right}, {total}, {options})")

    def _operands(self, k: KLoop, nodes: Sequence[Node], lane: str) -> list[Node]:
        tiled = tuple(k.zero_tail(k(node)) for node in nodes)
        numerics, across = Numerics(tiled, self._native_fp8), coordinate(lane, self._lanes[lane])
        operands = [
            bitcast(compat.with_whole_predicates(numerics.in_memory(node), across), node.dtype)
            for node in tiled
        ]
        return [formats.tf32(x) if x.dtype == F32 and self._round_tf32 else x for x in operands]

    def _row_term(self, k: KLoop, term: Node) -> Node:
        tiled = k.zero_tail(k(term))
        wide = Numerics(tiled, self._native_fp8).wide(tiled)
        return Reduce(F32, "add", wide, "lane", self._lanes["lane"], True)

    def _k_loop(self, loop: Loop, k: KLoop) -> None:
        code = self._code
        untiled = [product for product in loop.body if isinstance(product, Contract)]
        lefts = self._operands(k, [product.lhs for product in untiled], "i")
        rights = self._operands(k, [product.rhs for product in untiled], "j")
        products = [
            self._upright(Contract(product.target, lhs, rhs))
            for product, lhs, rhs in zip(untiled, lefts, rights, strict=True)
        ]
        sums = [Sum(x.target, self._row_term(k, x.term)) for x in loop.body if isinstance(x, Sum)]
        moving = {"step", "lane", "lane_t", *(pointer.name for pointer in k.pointers.values())}
        for term in walk((lefts, [product.rhs for product in products])):
            if isinstance(term, Load) and term.names.isdisjoint(moving):
                code(term)  # Triton hoists arithmetic out of a loop, but not loads.
        for travelled, pointer in k.pointers.items():
            width = 64 if needs_64_bits(travelled) else 32
            code.line(f"{pointer.name} = tl.cast({code(pointer.start)}, tl.int{width})")
        with self._repeating(loop):
            for product in products:
                self._contract(product)
            for total in sums:
                self._set(total.target, code(total.target + total.term))
            advances = {pointer.name: code(pointer.advance) for pointer in k.pointers.values()}
            for name, advance in advances.items():
                code.line(f"{name} += {advance}")

    def _store(self, store: Store) -> None:
        code = self._code
        lanes = lanes_of(store.value) | lanes_of(store.address) | lanes_of(store.guard)
        # A value of the whole tile is still a block, of one element, and its pointer must be too.
        pointer = code.pointer(f"out{store.buffer}", store.address, lanes)
        if not lanes:
            pointer += " + tl.full((1, 1), 0, tl.int32)"
        mask = "" if store.guard is ALWAYS else f", mask={code(store.guard)}"
        if store.adds:
            code.line(f'tl.atomic_add({pointer}, {code(store.value)}{mask}, sem="relaxed")')
        else:
            code.line(f"tl.store({pointer}, {code(store.value)}{mask})")
