"""The algebra that frees a sum over a row from that row's own statistics.

Five identities hold for any weights `w` and `u`, row values `r` and `e`, and shift `s`:

1. `sum(r * w) = r * sum(w)`
2. `sum(exp(x - s) * w) = exp(top - s) * sum(exp(x - top) * w)`, where `top = max(x)`
3. `sum_n((g . v[n]) * w[n]) = g . sum_n(w[n] * v[n])`
4. `max(x - s) = max(x) - s`
5. `sum(w + r * u) = sum(w + e * u) + (r - e) * sum(u)`

The first two move a softmax past the product that follows it, so that one sweep finds the maximum,
the denominator and the product. The fourth serves scores that are shifted twice, as by hand and
then by `jax.nn.softmax`.

The third finds the row term `r` of a softmax's gradient from that product. But the product was
rounded, so this is only an estimate `e`, and the queries' gradient would multiply its error by the
mean of the keys. By the fifth, one sweep works with `e`, finds `r` meanwhile, and corrects its
result. With no estimate, the two sums on the right would be large and cancel.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping

from analysis import dtypes
from analysis.chains.plane import FLOATS
from analysis.chains.reading import as_type, widened
from analysis.dtypes import F16, F32
from analysis.ir.chain import Decay, Inner, Total
from analysis.ir.nodes import Apply, Constant, Node, constant, select, unwidened
from analysis.ir.simplify import is_constant, negated, replaced, simplified
from analysis.ir.terms import Term

_ONE = constant(1, F32)


@dataclasses.dataclass(frozen=True)
class Factors:
    """A weight as a product of powers, which is zero wherever one of `masks` fails."""

    powers: Mapping[Node, int]
    masks: tuple[Node, ...]

    def split(self, over: Collection[str]) -> tuple[dict[Node, int], dict[Node, int]]:
        """The factors that are the same along a row, and the others."""
        row = {x: power for x, power in self.powers.items() if x.names.isdisjoint(over)}
        return row, {x: power for x, power in self.powers.items() if x not in row}


def factorise(weight: Node, through_casts: bool) -> Factors:
    """With `through_casts`, a rounding to 16 bits is left out: a product will round again."""
    powers: collections.Counter[Node] = collections.Counter()
    masks: dict[Node, None] = {}

    def visit(node: Node) -> None:
        match node:
            case Apply(_, "mul", (x, y)):
                visit(x)
                visit(y)
            case Apply(_, "div", (x, y)):
                visit(x)
                powers[y] -= 1
            case Apply(_, "neg", (x,)):
                visit(x)
                powers[constant(-1, F32)] += 1
            case Apply(_, "integer_pow", (x,), (power,)) if power < 0:
                powers[x] += power
            case Apply(_, "select", (holds, x, zero)) if is_constant(zero, 0):
                masks[holds] = None
                visit(x)
            case Apply(_, "select", (holds, zero, x)) if is_constant(zero, 0):
                masks[negated(holds)] = None
                visit(x)
            case Apply(dtype, "convert" | "product", (x,)) if x.dtype in FLOATS and (
                node.op == "product" or through_casts or dtypes.holds(dtype, x.dtype)
            ):
                visit(x)
            case _:
                powers[node] += 1

    visit(weight)
    return Factors({x: power for x, power in powers.items() if power}, tuple(masks))


def _product(powers: Mapping[Node, int], start: Node = _ONE) -> Node:
    above = [widened(x) for x, power in powers.items() for _ in range(power)]
    below = [widened(x) for x, power in powers.items() for _ in range(-power)]
    factors = [x for x in (start, *above) if x is not _ONE] or [_ONE]
    result = functools.reduce(Node.__mul__, factors)
    return functools.reduce(lambda x, y: x.apply("div", y), below, result)


def _masked(weight: Node, masks: Collection[Node]) -> Node:
    return functools.reduce(lambda x, holds: simplified(select(holds, x, 0)), masks, weight)


def _slope(node: Node, x: Node, over: Collection[str]) -> float | None:
    """The constant `c` for which `node` is `c * x` plus a row value, if there is one."""

    def scaled(inner: Node, factor: float) -> float | None:
        slope = _slope(inner, x, over)
        return None if slope is None else slope * factor

    match node:
        case _ if node is x:
            return 1.0
        case Apply(_, "add" | "sub", (inner, shift)) if shift.names.isdisjoint(over):
            return scaled(inner, 1)
        case Apply(_, "add", (shift, inner)) if shift.names.isdisjoint(over):
            return scaled(inner, 1)
        case Apply(_, "mul", (inner, Constant() as c)) | Apply(_, "mul", (Constant() as c, inner)):
            return scaled(inner, c.value)
        case Apply(_, "div", (inner, Constant() as c)) if c.value:
            return scaled(inner, 1 / c.value)
        case Apply(dtype, "convert", (inner,)) if dtypes.holds(dtype, inner.dtype):
            return scaled(inner, 1)
    return None


def _shifted(
    factor: Node, masks: Collection[Node], maxima: Mapping[Node, Total]
) -> tuple[Decay, Node] | None:
    """Identity 2: an exponential as a `Decay`, times a row value."""
    if not isinstance(factor, Apply) or factor.op not in ("exp", "exp2"):
        return None
    for body, top in maxima.items():
        spellings = [body, unwidened(body)]
        match body:  # Where the weight is not masked, a masked maximum is of the same values.
            case Apply(_, "select", (holds, x, fill)) if is_constant(fill, -math.inf):
                spellings += [x] * (holds in masks)
        for x in spellings:
            slope = _slope(factor.args[0], x, top.over)
            if slope is not None and 0 < slope < math.inf:
                decay = Decay(F32, top.weight, slope * (math.log(2) if factor.op == "exp2" else 1))
                return decay, replaced(factor, {x: as_type(top, x.dtype)})
    return None


def moved_maximum(total: Total, maxima: Mapping[Node, Total]) -> Node | None:
    """Identity 4: a maximum, from one of the `maxima` that the same sweep finds."""
    for body, top in maxima.items():
        for x in (body, unwidened(body)):
            slope = _slope(total.weight, x, total.over)
            if slope is not None and 0 < slope < math.inf:
                return replaced(total.weight, {x: as_type(top, x.dtype)})
    return None


def carried(
    total: Total, is_pending: Callable[[Node], bool], maxima: Mapping[Node, Total]
) -> Node | None:
    """A sum, with the statistics that are still being found taken out of its weight.

    `maxima` are the rows' maxima that the same sweep finds. None if some statistic has to stay.
    """
    factors = factorise(total.weight, through_casts=total.values is not None)
    row, varying = factors.split(total.over)
    weight: dict[Node, int] = {}
    for factor, power in varying.items():
        if is_pending(factor):
            found = _shifted(factor, factors.masks, maxima) if power == 1 else None
            if found is None or any(isinstance(x, Decay) for x in weight):
                return None
            factor, scale = found
            row[scale] = row.get(scale, 0) + 1
        weight[factor] = power
    is_bounded = any(isinstance(x, Decay) for x in weight)
    if any(map(is_pending, factors.masks)):
        return None
    if total.values and total.values.dtype == F16 and not is_bounded:
        return None  # Weights that are not normalised yet could leave the range of f16.
    masked = _masked(_product(weight), factors.masks)
    scale = _product(row)
    if factors.masks:
        # A row with nothing selected sums to zero, even if its row factor is not finite.
        selected = Total(F32, "any", _masked(_ONE, factors.masks), None, "", total.over)
        scale = select(selected.compare("gt", 0), scale, 0)
    return Total(F32, "add", masked, total.values, total.axis, total.over) * scale


def _is_finite(node: Node) -> Node:
    return node.apply("abs").compare("lt", math.inf)


def through_product(weight: Node, product: Total, result: Node) -> Node | None:
    """Identity 3: nearly the sum of `weight` over a row, from an earlier `product`'s `result`."""
    ours, theirs = factorise(weight, False), factorise(product.weight, True)
    (row, varying), (known_row, known) = ours.split(product.over), theirs.split(product.over)
    extra = [x for x, power in varying.items() if power != known.get(x)]
    if len(extra) != 1 or set(ours.masks) != set(theirs.masks) or len(varying) != len(known) + 1:
        return None
    (inner,) = extra
    if not isinstance(inner, Inner) or varying[inner] != 1 or product.values is None:
        return None
    sides = {unwidened(inner.lhs): inner.rhs, unwidened(inner.rhs): inner.lhs}
    other = sides.get(unwidened(product.values))
    if other is None or inner.axis != product.axis or not other.names.isdisjoint(product.over):
        return None
    for factor, power in known_row.items():
        # The result has this factor in it already. Dividing by one that is zero would lose the sum.
        is_safe = isinstance(factor, Constant) and factor.value and math.isfinite(factor.value)
        if not is_safe and row.get(factor, 0) / power < 1:
            return None
        row[factor] = row.get(factor, 0) - power
    estimate = _product(row, Inner(F32, widened(other), widened(result), inner.axis))
    # A masked infinity can spoil the result and not the sum. Any finite estimate will do there.
    return select(_is_finite(estimate), estimate, 0)


def _coefficient(weight: Node, x: Node) -> Node | None:
    """The `u` for which `weight` is `w + x * u`, but for rounding, if it has that form."""

    @functools.cache
    def has_x(node: Term) -> bool:
        return node is x or any(map(has_x, node.children))

    @functools.cache
    def visit(node: Node) -> Node | None:
        if node is x:
            return constant(1, x.dtype)
        if not isinstance(node, Apply) or node.dtype not in FLOATS:
            return None
        parts = {arg: visit(arg) for arg in node.args if has_x(arg)}
        if not all(parts.values()):
            return None
        zero = constant(0, node.dtype)
        match node.op, node.args:
            case "add" | "add_any" | "sub", (a, b) if not has_x(b):
                return parts[a]
            case "add" | "add_any", (a, b) if not has_x(a):
                return parts[b]
            case "add" | "add_any" | "sub" | "neg" | "convert" | "product", args:
                args = tuple(parts.get(arg) or zero for arg in args)
            case "select", (holds, a, b):
                args = holds, parts.get(a) or zero, parts.get(b) or zero
            case "mul" | "div", (a, b) if not has_x(b) or (node.op == "mul" and not has_x(a)):
                args = parts.get(a) or a, parts.get(b) or b
            case _:
                return None
        return simplified(Apply(node.dtype, node.op, args, node.params))

    return visit(weight)


def corrected(total: Total, statistic: Node, estimate: Node) -> Node | None:
    """Identity 5: a sum that uses `estimate` for `statistic`, plus what that leaves out."""
    if total.values and total.values.dtype == F16:
        return None  # The coefficient alone could leave the range of f16.
    if (coefficient := _coefficient(total.weight, statistic)) is None:
        return None
    nearly, change = (
        Total(F32, "add", weight, total.values, total.axis, total.over)
        for weight in (replaced(total.weight, {statistic: estimate}), coefficient)
    )
    # As written, an infinite statistic is subtracted from the term that made it so, giving NaN.
    error = select(_is_finite(statistic), statistic - estimate, math.nan)
    # In a row with no key the statistic may be NaN, and a mask keeps it out of every term.
    return nearly + select(change.compare("ne", 0), error * change, 0)
