"""Bounds on a value over each tile of scores, by interval arithmetic.

Whatever varies only along the rows, or only along the columns, is computed exactly and then bounded
tile by tile. So one mechanism sees through comparisons of iotas, of documents, of lengths and of
positions, and through masks and biases that are given as arrays.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType

import jax
import numpy as np
from jax.typing import ArrayLike

from analysis import dtypes
from analysis.dtypes import BOOL, F32, U32
from analysis.ir.chain import Chain, Decay, Inner
from analysis.ir.nodes import Apply, Constant, Load, Node
from analysis.ir.terms import Term, find
from analysis.rules.elementwise import COMPARISONS
from pallas_kernels.chains.dense import Dense, Values
from pallas_kernels.chains.lowering import SHIFT_BOUND, is_score
from pallas_kernels.tiling.schedule import ceil_div

type Bounds = tuple[Values, Values]

# A product beyond this counts as infinite, and the contract lets a mask hide an infinity.
_LARGEST_PRODUCT = 2.0**64
_UNDERFLOW = -160.0  # Two to this power is zero in f32.
_EXACT_INTEGERS = 2.0**24


def is_worth_reading(node: Node, chain: Chain) -> bool:
    """Whether bounds cost much less than the scores do. Those of a dropout mask would not."""
    sizes = (chain.inputs[load.array].size for load in find(node, Load) if is_score(load))
    return all(2 * size <= chain.scores for size in sizes)


def is_product(node: Term) -> bool:
    """Whether a value is a product, perhaps times the scales of rows or columns that it reads."""
    match node:
        case Apply(_, "mul", operands):
            return any(
                is_product(x) and not is_score(y) and not isinstance(y, Constant)
                for x, y in (operands, operands[::-1])
            )
    return isinstance(node, Inner)


class Intervals:
    """Bounds are f32, with the axes `digits` and then the tiles of m and of n.

    Each is the worst case over the other digits. False is 0 and true is 1. A bound that is NaN
    fails every test, so nothing is concluded from it.
    """

    def __init__(
        self,
        chain: Chain,
        blocks: Mapping[str, int],
        digits: Collection[str],
        inputs: Sequence[jax.Array],
        xp: ModuleType,
    ) -> None:
        self._chain, self._blocks, self._digits, self._xp = chain, blocks, digits, xp
        extents = {**chain.batch_digits, **chain.outer_digits, "m": chain.m, "n": chain.n}
        self._dense = Dense(extents, inputs, xp)
        self._known: dict[Node, Bounds] = {}
        self._vanishing: dict[Node, Values] = {}

    def _between(self, lo: ArrayLike, hi: ArrayLike) -> Bounds:
        shape = [1] * (len(self._digits) + 2)
        return self._xp.full(shape, lo, F32), self._xp.full(shape, hi, F32)

    def assume(self, node: Node, lo: ArrayLike, hi: ArrayLike) -> None:
        self._known[node] = self._between(lo, hi)

    def __call__(self, node: Node) -> Bounds:
        if node not in self._known:
            lo, hi = (bound.astype(F32) for bound in self._bounds(node))
            if node.dtype != BOOL and not dtypes.is_float(node.dtype):  # It may have wrapped.
                least = 0 if node.dtype == U32 else -_EXACT_INTEGERS
                exact = (lo >= least) & (hi < _EXACT_INTEGERS) & (lo != -_EXACT_INTEGERS)
                lo, hi = self._xp.where(exact, lo, -np.inf), self._xp.where(exact, hi, np.inf)
            self._known[node] = lo, hi
        return self._known[node]

    def _over_tiles(self, node: Node) -> Bounds:
        xp, values = self._xp, self._dense(node).astype(F32)
        *lead, rows, columns = values.shape
        tiled: list[int] = []
        for size, block in ((rows, self._blocks["m"]), (columns, self._blocks["n"])):
            tiled += [ceil_div(size, block), min(size, block)]
        padding = [(0, tiled[0] * tiled[1] - rows), (0, tiled[2] * tiled[3] - columns)]
        values = xp.pad(values, [(0, 0)] * len(lead) + padding, "edge").reshape(*lead, *tiled)
        others = [d for d, name in enumerate(self._dense.extents) if name not in self._digits]
        axes = (*others[:-2], len(lead) + 1, len(lead) + 3)
        return values.min(axes), values.max(axes)

    def _bounds(self, node: Node) -> Bounds:
        xp = self._xp
        if is_product(node):
            return self._between(-_LARGEST_PRODUCT, _LARGEST_PRODUCT)
        is_leaf = not is_score(node) or isinstance(node, Load)
        if is_leaf and (bool(find(node, Inner)) or (xp is np and bool(find(node, Load)))):
            return self._unknown(node)
        if is_leaf and is_worth_reading(node, self._chain):
            return self._over_tiles(node)
        match node:
            case Apply(dtype, "cast", (x,)) if dtypes.is_float(dtype) or x.dtype != F32:
                lo, hi = self(x)
                is_float = dtypes.is_float(dtype)
                return (lo.astype(dtype), hi.astype(dtype)) if is_float else (lo, hi)
            case Apply(_, "select", (condition, x, y)):
                (always, ever), (a, b), (c, d) = map(self, (condition, x, y))
                then, otherwise = ever != 0, always != 1
                return (
                    xp.minimum(xp.where(then, a, np.inf), xp.where(otherwise, c, np.inf)),
                    xp.maximum(xp.where(then, b, -np.inf), xp.where(otherwise, d, -np.inf)),
                )
            case Apply(_, "fma", (x, y, z)):
                return self(x * y + z)
            case Apply(_, "abs", (x,)):
                lo, hi = self(x)
                return xp.maximum(xp.maximum(lo, -hi), 0), xp.maximum(-lo, hi)
            case Apply(_, "tanh" | "quick_tanh", _):
                return self._between(-1, 1)
            case Apply(_, "quick_exp2", _):
                return self._between(0, math.inf)
            case Apply(_, "quick_reciprocal", (x,)):
                lo, _ = self(x)
                return xp.where(lo > 0, 0, -np.inf), xp.where(lo > 0, 2 / lo, np.inf)
            case Apply(_, op, (x, y)) if op in COMPARISONS:
                return self._compared(op, self(x), self(y))
            case Apply(dtype, op, (x, y)) if found := self._binary(op, dtype == BOOL, x, y):
                return found
        return self._unknown(node)

    def _unknown(self, node: Node) -> Bounds:
        return self._between(*((0, 1) if node.dtype == BOOL else (-math.inf, math.inf)))

    def _binary(self, op: str, logical: bool, x: Node, y: Node) -> Bounds | None:
        xp, (a, b), (c, d) = self._xp, self(x), self(y)
        match op:
            case "add":
                return a + c, b + d
            case "sub":
                return a - d, b - c
            case "mul":
                corners = a * c, a * d, b * c, b * d
                return functools.reduce(xp.minimum, corners), functools.reduce(xp.maximum, corners)
            case "min" | "and" if logical or op == "min":
                return xp.minimum(a, c), xp.minimum(b, d)
            case "max" | "or" if logical or op == "max":
                return xp.maximum(a, c), xp.maximum(b, d)
            case "xor" if logical:
                return self._compared("ne", (a, b), (c, d))
        return None

    def _compared(self, op: str, x: Bounds, y: Bounds) -> Bounds:
        (a, b), (c, d) = (y, x) if op in ("gt", "ge") else (x, y)
        if op in ("lt", "gt"):
            return b < c, ~(a >= d)
        if op in ("le", "ge"):
            return b <= c, ~(a > d)
        equal, apart = (a == d) & (b == c), (b < c) | (d < a)
        return (equal, ~apart) if op == "eq" else (apart, ~equal)

    def is_always(self, condition: Node, value: bool) -> Values:
        return self(condition)[0 if value else 1] == value

    def is_far_below(self, value: Node, slope: float) -> Values:
        """Where `value` is negligible beside any maximum that is within the bound."""
        return self(value)[1] * slope < _UNDERFLOW - SHIFT_BOUND

    def vanishes(self, weight: Node) -> Values:
        """Where a weight is zero, or would be but for an infinity or a NaN in another factor."""
        if weight not in self._vanishing:  # Derivatives share their terms many times over.
            self._vanishing[weight] = self._vanishes(weight)
        return self._vanishing[weight]

    def _vanishes(self, weight: Node) -> Values:
        match weight:
            case Decay(_, value, slope):
                return self.is_far_below(value, slope)
            case Apply(_, "select", (condition, x, y)):
                return (self.is_always(condition, False) | self.vanishes(x)) & (
                    self.is_always(condition, True) | self.vanishes(y)
                )
            case Apply(_, "mul", (x, y)):
                return self.vanishes(x) | self.vanishes(y)
            case Apply(_, "add" | "sub", (x, y)):
                return self.vanishes(x) & self.vanishes(y)
            case Apply(_, "fma", (x, y, z)):
                return self.vanishes(x * y + z)
            case Apply(_, "cast" | "div", (x, *_)):
                return self.vanishes(x)
            case Apply(_, "quick_exp2", (x,)):
                return self(x)[1] < _UNDERFLOW
        is_mask = isinstance(weight, Constant) or (isinstance(weight, Load) and is_score(weight))
        lo, hi = self(weight) if is_mask else self._between(-1, 1)
        return (lo == 0) & (hi == 0)
