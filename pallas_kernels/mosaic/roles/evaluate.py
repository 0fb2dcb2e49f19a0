"""Evaluates terms in a thread's registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from analysis import dtypes
from analysis.dtypes import BF16, BOOL, F16, F32, U32, DType
from analysis.ir.guard import ALWAYS, Guard
from analysis.ir.index import Div, Index, Mod, Read, Var
from analysis.ir.nodes import Accumulator, Apply, Constant, Holds, Load, Node, Position
from analysis.ir.terms import Term
from analysis.rules.elementwise import COMPARISONS, LIBRARY
from pallas_kernels.mosaic.machine.instructions import Machine, Memory, Reg, join
from pallas_kernels.mosaic.plan.routes import MatrixLoad
from pallas_kernels.mosaic.plan.runs import Element, Run
from pallas_kernels.mosaic.plan.tiles import Tile, TileLoad, contiguous
from pallas_kernels.mosaic.roles import fragments, sines
from pallas_kernels.mosaic.roles.fragments import PAIRED
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.program import Bind, Peer, Reduce, Statement, Variable

_FLOAT = {
    "add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "fma": "fma.rn", "max": "max.NaN",
    "min": "min.NaN", "div": "div.full", "abs": "abs", "quick_exp2": "ex2.approx.ftz",
    "quick_tanh": "tanh.approx", "quick_reciprocal": "rcp.approx.ftz", "tf32": "cvt.rn.tf32",
}  # fmt: skip


def instruction(op: str, dtype: DType) -> str:
    """The instruction for a basic operation on registers of `dtype`."""
    kind = "f32" if dtype == F32 else "u32" if dtype == U32 else "s32"
    if op in COMPARISONS:
        return f"setp.{op}.{kind}"
    if op == "select" or op in LIBRARY:
        return op
    if dtype == F32:
        return f"{_FLOAT[op]}.f32"
    return (
        "div.u32" if op == "unsigned_div" else f"{op}.{kind}" if op in ("max", "min", "shr") else op
    )


class Scope:
    """Values of the coordinates, and of every term evaluated on them so far.

    A narrow value is held in the low bits of a register. Besides coordinates, `names` may hold
    "stage" (the address of this step's tiles), "accumulator" (a function from a number to its
    registers), "tiles", "fragments" and "unit" (their reader, and where to read), "along" (the
    lane, and its extent, of which a thread holds adjacent pairs), "exchange" (an `Exchange`) and
    "matrices" (for some tiles, a function that reads all the thread's pairs).
    """

    def __init__(
        self, machine: Machine, names: Mapping[str, Any], known: dict[Any, Reg] | None = None
    ) -> None:
        self.machine, self.names = machine, names
        self._known = {} if known is None else known

    def bind(self, **names: Any) -> Scope:
        return Scope(self.machine, {**self.names, **names}, self._known)

    def nested(self, **names: Any) -> Scope:
        """A scope for a loop or a branch, whose values are forgotten after it."""
        return Scope(self.machine, {**self.names, **names}, dict(self._known))

    def define(self, body: Iterable[Statement]) -> Scope:
        """With the integers that `body` binds."""
        scope = self
        for statement in body:
            if isinstance(statement, Bind):
                scope = scope.bind(**{statement.name: scope(statement.value)})
        return scope

    def key(self, term: Term, form: str = "single") -> tuple[Any, ...]:
        extra = ["accumulator"] if isinstance(term, Reduce) else []
        return form, term, *(self.names.get(name) for name in [*sorted(term.names), *extra])

    def _once(self, term: Term, form: str, compute: Callable[[], Reg]) -> Reg:
        if (key := self.key(term, form)) not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def __call__(self, term: Term) -> Reg:
        return self._once(term, "single", lambda: self._single(term))

    def mask(self, guard: Guard) -> Reg | None:
        return None if guard is ALWAYS else self(guard)

    def words(self, load: Load, early: bool = False) -> Reg:
        """The registers that a global load fills: pairs if a thread's two elements share a word."""
        return self._once(load, "words", lambda: self._load(load, early))

    def provide(self, load: Load, words: Reg) -> None:
        self._known[self.key(load, "words")] = words

    def _is_vector(self, load: Load) -> bool:
        lane, extent = self.names.get("along", ("", 0))
        return (
            load.dtype.itemsize >= 2
            and lane in load.address.names
            and contiguous(load.address, load.guard, lane, extent, 2)
        )

    def _load(self, load: Load, early: bool) -> Reg:
        size, memory = load.dtype.itemsize, None
        if isinstance(load, TileLoad) and load.array in self.names.get("matrices", ()):
            return self.names["matrices"][load.array]()
        if isinstance(load, TileLoad):
            tile: Tile = self.names["tiles"][load.array]
            width = tile.layout.width // size
            row, column = self(load.address // width), self(load.address % width)
            stage = (
                self.names["stages"][load.array] if "stages" in self.names else self.names["stage"]
            )
            at = tile.layout.address(stage, row, column * size)
        else:
            at, memory = self(load.address), Memory(load.array, size)
        m, mask = self.machine, self.mask(load.guard)
        if isinstance(load, Run):
            return join(m.load(memory, at, load.count * size, mask, early), 0)
        if self._is_vector(load):
            return join(m.load(memory, at.take(2, 0), 2 * size, mask and mask.take(2, 0), early), 2)
        return m.load(memory, at, size, mask, early)[0]

    def _single(self, term: Term) -> Reg:
        m = self.machine
        match term:
            case Var(name):
                return self.names[name]
            case Div(number, divisor):
                return self(number) // divisor
            case Mod(number, divisor):
                return self(number) % divisor
            case Read(value, lo, hi):
                return self(value).op("max.s32", lo).op("min.s32", hi)
            case Index(terms, offset):
                parts = sorted(
                    (self(atom) * stride for atom, stride in terms),
                    key=lambda r: r.data[..., 0].size,
                )
                return functools.reduce(Reg.__add__, parts or [m.constant(0)]) + offset
            case Guard(conditions):
                values = map(self, conditions)
                return functools.reduce(
                    Reg.__and__, (Reg(m, v.data).op("setp.ge.s32", -v.offset) for v in values)
                )
            case Holds(_, inner) | Position(_, inner):
                return self(inner)
            case Constant(dtype):
                held = dtype if dtypes.is_float(dtype) else np.dtype(np.int64)
                bits = np.array(term.value, held).view(f"u{held.itemsize}")
                return m.constant(term.value if dtype == BOOL else int(bits) % 2**32)
            case Accumulator(_, number):
                return self.names["accumulator"](number)
            case Variable(_, name):
                return self.names[name]
            case Reduce():
                return self._reduce(term)
            case Peer(_, value):
                return self.names["exchange"](self(value))
            case Element(dtype, run, number):
                word, shift = divmod(number * dtypes.bits(dtype), 32)
                low = self.words(run).take(0, word) >> shift & 2 ** dtypes.bits(dtype) - 1
                return self._extended(low, dtype)
            case Node() if self._is_paired(term):
                pair = self.pair(term)
                return self._extended(join([pair & 0xFFFF, pair >> 16], 2), term.dtype)
            case Load(dtype):
                return self._extended(self.words(term), dtype)
            case Apply(dtype, "cast", (x,)):
                return self._cast(x, dtype)
            case Apply(_, "bitcast", (x,)):
                return self(x)
            case Apply(_, op, (x,)) if op in sines.NAMES:
                return sines.evaluate(op, self(x))
            case Apply(_, op, args):
                return m.op(instruction(op, args[-1].dtype), *map(self, args))
        raise TypeError(f"no instructions for {term!r}")

    def _extended(self, x: Reg, dtype: DType) -> Reg:
        """The low bits of a register as a value of `dtype`."""
        spare = 32 - dtypes.bits(dtype)
        return (x << spare).op("shr.s32", spare) if spare and dtypes.is_signed(dtype) else x

    def _cast(self, x: Node, dtype: DType) -> Reg:
        if dtype in PAIRED:
            wide = self(formats.cast(x, F32))
            pair = fragments.pack(wide.take(2, 0), wide.take(2, 1), dtype)
            return join([pair & 0xFFFF, pair >> 16][: wide.shape[2]], 2)
        if x.dtype in PAIRED and self._has_pairs(x):
            value = join(fragments.unpack(self.pair(x), x.dtype), 2)
        elif x.dtype in PAIRED:
            value = fragments.unpack(self(x), x.dtype)[0]
        elif x.dtype == F32 or dtype == F32:
            value = (
                self(x)
                if x.dtype == F32
                else self(x).op(f"cvt.rn.f32.{'u' if x.dtype == U32 else 's'}32")
            )
        else:
            return self._extended(self(x) & 2 ** dtypes.bits(dtype) - 1, dtype)
        return value if dtype == F32 else value.op(f"cvt.rzi.{'u' if dtype == U32 else 's'}32.f32")

    def _is_paired(self, node: Node) -> bool:
        """Whether a 16-bit value only exists two to a register."""
        if isinstance(node, Load):
            return node.dtype.itemsize == 2 and self._is_vector(node)
        return isinstance(node, MatrixLoad) or (
            isinstance(node, Apply) and node.dtype in PAIRED and node.op in _FLOAT
        )

    def _has_pairs(self, node: Node) -> bool:
        if isinstance(node, Apply) and node.op == "cast":
            return self(formats.cast(node.args[0], F32)).shape[2] == 2
        return self._is_paired(node)

    def pair(self, node: Node) -> Reg:
        """A 16-bit value with the thread's two adjacent elements in one register."""
        return self._once(node, "pair", lambda: self._pair(node))

    def _pair(self, node: Node) -> Reg:
        match node:
            case MatrixLoad(dtype, number):
                return self.names["fragments"].pairs(number, *self.names["unit"], dtype)
            case Load() if self._is_vector(node):
                return self.words(node)
            case Apply(dtype, "cast", (x,)) if dtype in (BF16, F16):
                wide = self(formats.cast(x, F32))
                return fragments.pack(wide.take(2, 0), wide.take(2, 1), dtype)
            case Apply(_, "select", (condition, a, b)):
                holds = self(condition)
                picks = holds.take(2, 0).where(0x10, 0x54) | holds.take(2, 1).where(0x3200, 0x7600)
                return self.pair(a).op("prmt.b32", self.pair(b), picks)
            case Apply(dtype, op, args) if self._is_paired(node):
                return self.machine.op(f"{_FLOAT[op]}.{PAIRED[dtype]}", *map(self.pair, args))
        value = self(node)
        return value.take(2, 0).op("prmt.b32", value.take(2, 1), 0x5410)

    def _reduce(self, node: Reduce) -> Reg:
        """First within the thread, then between the threads that hold the rest of the run."""
        name = instruction(node.op, node.dtype)
        groups = self.names["j"].shape[0]
        value = self(node.value)
        if node.lane == "i":
            value = value.spread((value.shape[0], 2, value.shape[2]))
            return fragments.across(fragments.fold(value, name, 1), name, fragments.COLUMN)
        value = value.spread((groups, 2, 2))
        span, lanes = max(node.run // 8, 1), fragments.ROW[: min(node.run, 8) // 4]
        own = (fragments.fold(value.take(0, at, span), name, 0) for at in range(0, groups, span))
        runs = [fragments.across(fragments.fold(x, name, 2), name, lanes) for x in own]
        return runs[0] if node.whole else join([run.spread((span, 2, 1)) for run in runs], 0)
