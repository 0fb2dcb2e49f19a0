"""Writes terms as Triton source: one line for each distinct value."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from analysis import dtypes
from analysis.dtypes import BOOL, F32, DType
from analysis.ir.guard import ALWAYS, NEVER, Guard
from analysis.ir.index import Div, Index, Mod, Read, Var
from analysis.ir.nodes import Accumulator, Apply, Constant, Holds, Load, Position
from analysis.ir.terms import Term
from analysis.rules.elementwise import LIBRARY
from pallas_kernels.tiling.program import Reduce, Register, Variable

_TYPES = {
    BOOL: "int1",
    dtypes.E4M3: "float8e4nv",
    dtypes.E5M2: "float8e5",
}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "unsigned_div": "//", "and": "&", "or": "|",
    "xor": "^", "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">",
    "ge": ">=",
}  # fmt: skip
_CALLS = {
    "abs": "tl.abs",
    "fma": "tl.fma",
    "select": "tl.where",
    "max": "maximum",
    "min": "minimum",
}
_QUICK = {
    "quick_exp2": "ex2.approx.ftz",
    "quick_tanh": "tanh.approx",
    "quick_reciprocal": "rcp.approx.ftz",
}


def type_name(dtype: DType) -> str:
    return f"tl.{_TYPES.get(dtype, dtype.name)}"


def register_name(register: Register) -> str:
    return register.name if isinstance(register, Variable) else f"acc{register.number}"


def needs_64_bits(index: Index) -> bool:
    reach = abs(index.offset) + sum(abs(s) * max(map(abs, atom.bounds)) for atom, s in index.terms)
    return reach >= 2**31


class Source:
    """The body of a kernel. `shape` gives the extent of each lane."""

    def __init__(self, shape: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._shape = shape
        self._lanes = frozenset({*shape, *(f"{lane}_t" for lane in shape)})
        self._names: dict[Term, str] = {}
        self._indent = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def assign(self, name: str, text: str) -> None:
        """Gives a variable a new value. Terms of its old value will be computed again."""
        self.line(f"{name} = {text}")
        self._forget([name])

    def _forget(self, names: Collection[str]) -> None:
        self._names = {t: text for t, text in self._names.items() if t.names.isdisjoint(names)}

    @contextlib.contextmanager
    def block(self, header: str, changing: Collection[str] = ()) -> Iterator[None]:
        """A loop or a branch. Values first computed inside it are forgotten after it."""
        self.line(header)
        self._forget(changing)
        outer, self._indent = dict(self._names), self._indent + 1
        yield
        self._names, self._indent = outer, self._indent - 1

    def __call__(self, term: Term) -> str:
        """The name of a variable, or a literal, that holds `term`."""
        if term not in self._names:
            text = self._spell(term)
            if not text.isidentifier() and not text.lstrip("-").isdigit():
                self.line(f"v{len(self.lines)} = {text}")
                text = f"v{len(self.lines) - 1}"
            self._names[term] = text
        return self._names[term]

    def _spell(self, term: Term) -> str:
        match term:
            case Var(name):
                return name
            case Div(number, divisor) | Mod(number, divisor):
                return f"{self(number)} {'//' if isinstance(term, Div) else '%'} {divisor}"
            case Read(value, lo, hi):
                return f"tl.minimum(tl.maximum({self(value)}, {lo}), {min(hi, 2**31 - 1)})"
            case Index():
                return self._sum(term)
            case Guard(conditions):
                return " & ".join(map(self._at_least_zero, conditions))
            case Holds(_, guard):
                return self(guard)
            case Position(_, index):
                return f"tl.cast({self(index)}, tl.int32)"
            case Constant(dtype):
                return _constant(term.value, dtype)
            case Accumulator() | Variable():
                return register_name(term)
            case Load(_, array, address, guard):
                mask = "" if guard is ALWAYS else f", mask={self.mask(guard)}, other=0"
                return f"tl.load({self.pointer(f'in{array}', address, guard.names)}{mask})"
            case Reduce():
                return self._reduce(term)
            case Apply(dtype, op, args):
                return self._apply(dtype, op, [self(arg) for arg in args])
        raise TypeError(f"no Triton source for {term!r}")

    def mask(self, guard: Guard) -> str:
        return "tl.full([], False, tl.int1)" if guard is NEVER else self(guard)

    def pointer(self, base: str, address: Index, spread: frozenset[str]) -> str:
        """`base + address`, the part that lanes share first, over at least the lanes `spread`."""
        lanes = address.part(*self._lanes)
        parts = [self(part) for part in (address - lanes, lanes) if part.terms or part.offset]
        unmasked = sorted(spread & self._lanes - address.names)
        return " + ".join([base, *parts, *(f"0 * {lane}" for lane in unmasked)])

    def _sum(self, index: Index) -> str:
        wide = needs_64_bits(index)
        parts = []
        for atom, stride in sorted(index.terms, key=lambda term: len(term[0].names & self._lanes)):
            name = f"tl.cast({self(atom)}, tl.int64)" if wide else self(atom)
            parts.append(name if stride == 1 else f"{name} * {stride}")
        if index.offset or not parts:
            parts.append(str(index.offset))
        return " + ".join(parts)

    def _at_least_zero(self, condition: Index) -> str:
        """As `lanes < bound` or `lanes >= bound`, the forms Triton sees as a vector's mask."""
        lanes = condition.part(*self._lanes)
        if lanes.terms and lanes.terms[0][1] < 0:
            return f"({self(-lanes)} < {self(condition - lanes + 1)})"
        return f"({self(lanes)} >= {self(lanes - condition)})"

    def _apply(self, dtype: DType, op: str, args: list[str]) -> str:
        if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        if op in ("cast", "bitcast"):
            return f"tl.cast({args[0]}, {type_name(dtype)}{', bitcast=True' * (op == 'bitcast')})"
        if op in _QUICK:
            code = f'"{_QUICK[op]}.f32 $0, $1;", "=f,f", [{args[0]}]'
            return f"tl.inline_asm_elementwise({code}, tl.float32, is_pure=True, pack=1)"
        return f"{f'libdevice.{op}' if op in LIBRARY else _CALLS[op]}({', '.join(args)})"

    def _reduce(self, node: Reduce) -> str:
        axis = int(node.lane != "i")
        across = node.lane if axis else "j"
        shape = (self._shape["i"], self._shape[across] if across in node.names | {node.lane} else 1)
        combine = {"add": "add", "max": "maximum", "min": "minimum"}[node.op]
        value = f"tl.broadcast_to({self(node.value)}, {shape})"
        if node.whole:
            return f"tl.reduce({value}, {axis}, {combine}, keep_dims=True)"
        runs = (*shape[:axis], shape[axis] // node.run, node.run, *shape[axis + 1 :])
        reduced = f"tl.reduce(tl.reshape({value}, {runs}), {axis + 1}, {combine}, keep_dims=True)"
        return f"tl.reshape(tl.broadcast_to({reduced}, {runs}), {shape})"


def _constant(value: Any, dtype: DType) -> str:
    if dtypes.is_float(dtype) and (not math.isfinite(value) or repr(value) == "-0.0"):
        # These have no literal, or lose their sign in `tl.full`.
        bits = f"tl.full([], {np.float32(value).view(np.uint32)}, tl.uint32)"
        special = f"tl.cast({bits}, tl.float32, bitcast=True)"
        return special if dtype == F32 else f"tl.cast({special}, {type_name(dtype)})"
    return f"tl.full([], {value!r}, {type_name(dtype)})"
