"""A chain's values in basic operations, and the cheaper forms that hold inside a mask."""

from __future__ import annotations

import math
from collections.abc import Callable

from analysis.dtypes import BOOL, F16, F32, DType
from analysis.ir.chain import Decay, Inner, Total, is_short
from analysis.ir.nodes import Apply, Constant, Node, constant
from analysis.ir.simplify import is_constant
from analysis.ir.terms import Term, find, rewrite, walk
from analysis.rules.elementwise import LOG2E
from pallas_kernels.scalar.numerics import Numerics

# Kernels expect a row's shift, such as its greatest score, to be within this of zero. It makes a
# weight under a large negative fill exactly zero, and lets one FMA scale and shift a score. Rows
# where it fails are found, by the table of tiles or by a second attempt, and computed as written.
SHIFT_BOUND = 2.0**13


class ChainNumerics(Numerics):
    """Lowers the operands of a chain's own nodes too."""

    def _leaf(self, node: Node) -> Node:
        match node:
            case Inner(_, lhs, rhs, axis):
                return Inner(F32, self.in_memory(lhs), self.in_memory(rhs), axis)
            case Decay(_, value, slope):
                return Decay(F32, self.wide(value), slope)
            case Total(_, op, weight, values, axis, over):
                return Total(
                    F32, op, self.wide(weight), values and self.in_memory(values), axis, over
                )
        return super()._leaf(node)


def is_score(node: Term) -> bool:
    """Whether a value differs at every score."""
    return {"m", "n"} <= node.names or ("n" in node.names and bool(find(node, Inner)))


def _scaled_exp(x: Node) -> Node:
    """`exp(x)`, with one multiplication for the change of base and the constant factors of `x`."""
    rate = LOG2E
    while isinstance(x, Apply) and x.op == "mul":
        inner, factor = sorted(x.args, key=lambda arg: isinstance(arg, Constant))
        if not (isinstance(factor, Constant) and 1e-30 < abs(rate * factor.value) < 1e30):
            break
        x, rate = inner, rate * factor.value
    return (x * rate).apply("quick_exp2")


def for_speed[T](roots: T, is_coarse: bool) -> T:
    """Takes work out of the scores.

    They use the GPU's own exponential, and multiply by the reciprocal of a row or a column. A
    constant factor of a weight multiplies the finished total, unless the weight must fit in f16.
    If `is_coarse`, tanh need only have a small absolute error, as under the exponential of a weight
    that is rounded to 16 bits.
    """

    def rule(term: Term) -> Term | None:
        match term:
            case Apply(_, "exp", (x,)) if is_score(x):
                return _scaled_exp(rewrite(x, rule))
            case Apply(_, "tanh", (x,)) if is_coarse and is_score(x):
                inner, scale = unscaled(rewrite(x, rule))
                rising = (inner * (2 * LOG2E * scale)).apply("quick_exp2")
                return (rising + 1).apply("quick_reciprocal").apply("fma", -2, 1)
            case Apply(_, "add", (Apply(_, "div") as x, y)) if is_score(x):
                match rewrite((x, y), rule):
                    case Apply(_, "mul", (a, b)), c:
                        return a.apply("fma", b, c)
            case Apply(_, "div", (x, Constant() as y)) if 1e-30 < abs(y.value) < 1e30:
                return rewrite(x, rule) * (1 / y.value)
            case Apply(_, "div", (x, y)) if (is_score(x) and not is_score(y)) or any(
                map(is_short, x.names - y.names)
            ):
                return rewrite(x, rule) * constant(1, F32).apply("div", rewrite(y, rule))
            case Total(_, "add", weight, Node() as values, axis, over) if values.dtype != F16:
                plain, scale = unscaled(rewrite(unrounded(weight, values.dtype), rule))
                total = Total(F32, "add", plain, values, axis, over)
                return total if scale == 1 else total * scale
        return None

    return rewrite(roots, rule)


def unrounded(weight: Node, dtype: DType) -> Node:
    """A weight without its last rounding to `dtype`, which the product will do again."""
    match weight:
        case Apply(_, "cast", (Apply(narrow, "cast", (wide,)),)) if narrow == dtype:
            return wide if wide.dtype == F32 else weight
    return weight


def scales(node: Node) -> tuple[Node, list[float]]:
    """`node` as a value times positive constants, in the order in which they multiply it."""
    match node:
        case Apply(_, "mul", (x, Constant() as c)) | Apply(_, "mul", (Constant() as c, x)):
            if 0 < c.value < 1e30:
                inner, earlier = scales(x)
                return inner, [*earlier, c.value]
    return node, []


def unscaled(node: Node) -> tuple[Node, float]:
    """`node` as a value times one positive constant, but for rounding."""
    inner, factors = scales(node)
    return inner, math.prod(factors, start=1.0)


def shifted_exp(value: Node, shift: Node, slope: float) -> Node:
    """`exp(slope * (value - shift))` in two instructions, for a shift within the bound."""
    inner, scale = unscaled(value)
    rate = slope * LOG2E
    return inner.apply("fma", scale * rate, shift * -rate).apply("quick_exp2")


def shifts(roots: object) -> dict[Node, tuple[Node, Node, float]]:
    """Each exponential of a score less a known shift, with the arguments of `shifted_exp`."""
    found = {}
    for term in find(roots, Apply):
        if term.op == "quick_exp2":
            match unscaled(term.args[0]):
                case Apply(_, "sub", (value, shift)), rate if is_score(value) and not is_score(
                    shift
                ):
                    found[term] = value, shift, rate / LOG2E
    return dict(found.items())


def masks(roots: object, hides: Callable[[Node, bool], bool]) -> dict[Node, bool]:
    """The conditions that mask scores, each with the value that keeps them.

    One that chooses between a score and a fill is a mask. So is one that chooses an addend or a
    factor, if `hides` says that no total gains anything where it has one of its values.
    """
    found: dict[Node, bool] = {}

    def assume(condition: Node, value: bool) -> None:
        match condition:
            case Apply(_, "xor", (inner, flip)) if is_constant(flip, True):
                assume(inner, not value)
            case Apply(_, op, parts) if op == ("and" if value else "or"):
                for part in parts:
                    assume(part, value)
            case _:
                # One that varies along a short axis belongs to a layer before the scores.
                if not find(condition, Inner) and not any(map(is_short, condition.names)):
                    found.setdefault(condition, value)

    for term in walk(roots):
        match term:
            case Apply(dtype, "select", (condition, then, otherwise)) if dtype != BOOL:
                kept = [bool(find(x, Inner)) for x in (then, otherwise)]
                if not any(kept) and is_score(condition):
                    kept = [hides(condition, False), hides(condition, True)]
                if kept[0] != kept[1]:
                    assume(condition, kept[0])
    return found
