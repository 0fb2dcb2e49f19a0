"""Turns the program's operations into basic ones on registers, under the contract's rounding rules.

A 16-bit float is computed in f32 and left unrounded until it matters: at a narrowing cast, before
an operation that jumps (a comparison, a floor), and when it is stored. An f16 that would have
overflowed still becomes infinite.

The basic operations, which each emitter provides, are: add, sub, mul, div, unsigned_div, fma, abs,
max and min (which pass NaN on), and, or, xor, shl, shr, the comparisons, select, cast, bitcast,
quick_exp2, quick_tanh, quick_reciprocal, and the functions of `analysis.rules.elementwise.LIBRARY`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math

from analysis import dtypes
from analysis.dtypes import BF16, BOOL, F16, F32, FP8, I32, U8, DType
from analysis.ir.index import Read
from analysis.ir.nodes import Apply, Constant, Load, Node, Position, Statistic, constant, select
from analysis.ir.terms import Term, rewrite, walk
from analysis.rules import elementwise
from analysis.rules.elementwise import bitcast
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.formats import cast

_F16_OVERFLOW = 65520.0
# Basic operations that a GPU applies to two 16-bit floats at once, each with the roundings it adds.
_PAIRED = {"add": 1, "sub": 1, "mul": 1, "max": 0, "min": 0}
_MAX_PAIRED_ROUNDINGS = 3


@dataclasses.dataclass(frozen=True)
class _Register:
    node: Node
    exact: bool = True  # Whether the value is one that the program's type can hold.


class Numerics:
    """Lowers the nodes under `roots`. With `native_fp8`, the emitter converts 8-bit floats."""

    def __init__(self, roots: object, native_fp8: bool = False) -> None:
        self._native_fp8 = native_fp8
        self._done: dict[Node, _Register] = {}
        self._uses = collections.Counter(child for term in walk(roots) for child in term.children)

    def wide(self, node: Node) -> Node:
        """`node` in a register, perhaps with more bits than its type has."""
        return self._lower(node).node

    def exact(self, node: Node) -> Node:
        """`node` in a register, rounded to its type."""
        register = self._lower(node)
        return register.node if register.exact else formats.rounded(register.node, node.dtype)

    def in_memory(self, node: Node) -> Node:
        """`node` in the type that memory holds it in."""
        dtype = formats.memory_type(node.dtype)
        if dtype == node.dtype:
            return cast(self.wide(node), dtype)
        if isinstance(node, Load):
            return type(node)(
                dtype, node.array, self.indices(node.address), self.indices(node.guard)
            )
        return cast(formats.to_bits(self.exact(node), node.dtype), dtype)

    def indices[T](self, roots: T) -> T:
        """Index maps and guards, with the integers that they read lowered."""

        def rule(term: Term) -> Term | None:
            if isinstance(term, Read) and isinstance(term.value, Node):
                return term.rebuilt(self.wide(term.value), term.lo, term.hi)
            return None

        return rewrite(roots, rule)

    def paired(self, node: Node, lanes: frozenset[str]) -> Node:
        """`in_memory`, but a short 16-bit expression over all `lanes` is computed in its own type.

        That rounds after each operation, as XLA does, and takes a fifth of the instructions.
        """

        def is_paired(x: Term) -> bool:
            return (
                isinstance(x, Apply)
                and x.op in _PAIRED
                and x.dtype == node.dtype
                and lanes <= x.names
            )

        def is_row(x: Apply) -> bool:
            """One operation on rows along k, which rounds once however it is done."""
            leaves = all(isinstance(arg, Load | Constant) for arg in x.args)
            return leaves and x.op in _PAIRED and x.dtype == node.dtype and "lane" in x.names

        @functools.cache
        def build(x: Node) -> Node:
            if isinstance(x, Apply) and _is_stored(x):
                # One instruction rounds as f32 does. More could give the value other bits.
                (inner,) = x.args
                is_single = not any(isinstance(term, Apply) for term in inner.children)
                return build(inner) if is_single else self.in_memory(x)
            if not isinstance(x, Apply) or not (is_paired(x) or is_row(x)):
                return self.in_memory(x)
            free = tuple(not _is_stored(arg) for arg in x.args)
            return _contracted(Apply(x.dtype, x.op, tuple(map(build, x.args)), ()), free)

        roundings = sum(_PAIRED[x.op] for x in walk(node) if isinstance(x, Apply) and is_paired(x))
        short = node.dtype in (BF16, F16) and roundings <= _MAX_PAIRED_ROUNDINGS
        return build(node) if short else self.in_memory(node)

    def _lower(self, node: Node) -> _Register:
        if node not in self._done:
            match node:
                case Apply():
                    self._done[node] = self._apply(node)
                case Statistic():
                    self._done[node] = self._statistic(node)
                case _:
                    self._done[node] = _Register(self._leaf(node))
        return self._done[node]

    def _statistic(self, node: Statistic) -> _Register:
        terms = self._lower(node.value)
        reduced = Statistic(terms.node.dtype, node.op, terms.node, node.along, node.run)
        if node.op == "add":
            return self._computed(reduced, node.dtype)
        return _Register(reduced, terms.exact)

    def _leaf(self, node: Node) -> Node:
        dtype = formats.register_type(node.dtype)
        if isinstance(node, Constant):
            return constant(node.value, dtype)
        if not isinstance(node, Load):
            return cast(self.indices(node), dtype)
        address, guard = self.indices((node.address, node.guard))
        if formats.memory_type(node.dtype) == node.dtype:
            return cast(type(node)(node.dtype, node.array, address, guard), dtype)
        if dtypes.bits(node.dtype) == 4:
            byte = cast(type(node)(U8, node.array, address // 2, guard), I32)
            return formats.from_bits(byte >> Position(I32, address % 2 * 4), node.dtype)
        raw = type(node)(U8, node.array, address, guard)
        if node.dtype in FP8 and self._native_fp8:
            return cast(cast(bitcast(raw, node.dtype), F16), F32)
        return formats.from_bits(cast(raw, I32), node.dtype)

    def _apply(self, node: Apply) -> _Register:
        first, dtype = node.args[0], node.dtype
        match node.op:
            case "stored":
                return _Register(self.exact(first))
            case "convert":
                return self._convert(first, dtype)
            case "product":
                return self._computed(self.wide(first), dtype)
            case "reinterpret":
                return _Register(
                    formats.from_bits(formats.to_bits(self.exact(first), first.dtype), dtype)
                )
        row = elementwise.TABLE["select_n" if node.op == "select" else node.op]
        args = (first, *node.args[:0:-1]) if node.op == "select" else node.args
        operands = [self.exact(arg) if row.sharp else self.wide(arg) for arg in args]
        build = row.coarse if row.coarse and dtype == BF16 else row.build
        result = build(*operands, *node.params, *([dtype] if row.typed else []))
        if node.op in ("add", "add_any", "sub") and isinstance(result, Apply):
            result = _contracted(result, tuple(map(self._is_free, args)))
        if row.closed:
            return _Register(result, row.sharp or all(self._lower(arg).exact for arg in args))
        return self._computed(result, dtype)

    def _is_free(self, node: Node) -> bool:
        """Whether a product may go unrounded into a sum.

        One that is stored or used twice is rounded for both, or `y - y` might not be zero.
        """
        return self._uses[node] == 1 and not _is_stored(node)

    def _computed(self, x: Node, dtype: DType) -> _Register:
        """The result of arithmetic in `dtype`, which may have left that type's range."""
        if dtype in (F32, BOOL):
            return _Register(x)
        if not dtypes.is_float(dtype):
            return _Register(formats.wrap(x, dtype))
        if dtype == F16:
            x = select(x.apply("abs").compare("lt", _F16_OVERFLOW), x, x * math.inf)
        return _Register(x, False) if dtype in (BF16, F16) else _Register(formats.rounded(x, dtype))

    def _convert(self, x: Node, dtype: DType) -> _Register:
        source, target = x.dtype, formats.register_type(dtype)
        if source == BOOL:
            return _Register(select(self.wide(x), constant(1, target), 0))
        if dtype == BOOL:
            return _Register(self.exact(x).compare("ne", 0))
        if dtypes.holds(dtype, source):
            register = self._lower(x)
            return _Register(cast(register.node, target), register.exact or dtype == F32)
        if dtypes.is_float(dtype):
            wide = cast(self.exact(x), F32)
            if dtype != F32 and not dtypes.holds(F32, source):
                wide += 0.0  # XLA rounds twice here, and Triton would make one cast of the two.
            return _Register(formats.rounded(wide, dtype))
        if dtypes.is_float(source):
            return _Register(formats.saturated(self.exact(x), dtype))
        return _Register(formats.wrap(self.wide(x), dtype))


def _is_stored(node: Term) -> bool:
    return isinstance(node, Apply) and node.op == "stored"


def _contracted(node: Apply, free: tuple[bool, ...]) -> Node:
    """A sum with a product among its `free` operands, as one fused multiply-add."""
    if node.op not in ("add", "sub") or not dtypes.is_float(node.dtype):
        return node
    for i, term in enumerate(node.args):
        if free[i] and isinstance(term, Apply) and term.op == "mul":
            (x, y), other = term.args, node.args[1 - i]
            if node.op == "add":
                return x.apply("fma", y, other)
            x, y = (y, x) if isinstance(y, Constant) else (x, y)
            if i == 1 and isinstance(x, Constant):
                return constant(-x.value, x.dtype).apply("fma", y, other)
    return node
