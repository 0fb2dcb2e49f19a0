"""A sum of products is one product of their operands side by side, and so shares an accumulator."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis.dtypes import BF16, F16
from analysis.idioms.matching import DEPTH, Replacement, is_plain, is_private, made_by
from analysis.program.graph import Op, Value
from analysis.rules import products

ADDITIONS = ("add", "add_any")
# A product this shallow costs less than writing and reading its result. A deeper one hides that
# under its arithmetic, and is better free to run in cuBLAS.
_SHALLOW = 256
_MOST_PRODUCTS = 8  # Each is a loop of its own in the kernel.


def terms_of(op: Op, depth: int = DEPTH) -> list[Value]:
    """What an addition sums, with the terms of the additions that only it uses."""
    terms = []
    for value in op.inputs:
        inner = made_by(value, *ADDITIONS) if is_private(value) and depth else None
        terms += terms_of(inner, depth - 1) if inner else [value]
    return terms


def _product(term: Value) -> tuple[Op, float] | None:
    """The 16-bit product that a term is, and the constant that scales it."""
    scale = 1.0
    if (times := made_by(term, "mul")) and is_private(term):
        term, factor = sorted(times.inputs, key=lambda value: value.scalar is not None)
        if factor.scalar is None or not 2**-16 <= abs(scale := float(factor.scalar)) <= 2**16:
            return None
    op = made_by(term, "dot_general")
    if not op or not is_private(term) or not is_plain(op) or op.params["precision"] is not None:
        return None
    types = {value.dtype for value in op.inputs}
    # A scale moves to an operand only where that has its range, and is rounded no more coarsely.
    is_allowed = types in ({BF16}, {F16}) if scale == 1 else types == {term.dtype} == {BF16}
    return (op, scale) if is_allowed and products.axes(op).digits["k"] else None


def _as_matrices(op: Op, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Both operands with the batch first, and the contracted axes as one, last."""
    axes, ordered = products.axes(op), []
    for x, roles, own in zip(operands, (axes.lhs, axes.rhs), "mn", strict=True):
        order = [
            roles.index((name, i)) for name in f"b{own}k" for i in range(len(axes.digits[name]))
        ]
        ordered.append(lax.transpose(x, order).reshape(*axes.digits["b"], *axes.digits[own], -1))
    return ordered


def _one_product(found: Sequence[tuple[Op, float]], *args: jax.Array) -> jax.Array:
    pairs = []
    for i, (op, scale) in enumerate(found):
        x, y = _as_matrices(op, args[2 * i : 2 * i + 2])
        pairs.append((x, y) if scale == 1 else (x, y * scale))
    lhs, rhs = (jnp.concatenate(side, axis=-1) for side in zip(*pairs, strict=True))
    first = found[0][0]
    batch = tuple(range(len(products.axes(first).digits["b"])))
    numbers = ((lhs.ndim - 1,), (rhs.ndim - 1,)), (batch, batch)
    total = lax.dot_general(lhs, rhs, numbers, preferred_element_type=first.output.dtype)
    return functools.reduce(lax.add, args[2 * len(found) :], total)


def summed_products(op: Op) -> Replacement:
    """`x @ w + h @ b` is `[x, h] @ [w; b]`, whatever else is added to them."""
    if is_private(op.output) and op.output.users[0].name in ADDITIONS:
        return None  # It is part of a longer sum.
    terms = terms_of(op)
    found = {term: product for term in terms if (product := _product(term))}
    if not 2 <= len(found) <= _MOST_PRODUCTS:
        return None

    def kind(term: Value) -> object:
        product, _ = found[term]
        return product.inputs[0].dtype, [products.axes(product).digits[name] for name in "bmn"]

    def depth(term: Value) -> int:
        return products.axes(found[term][0]).extent("k")

    deepest, *others = sorted(found, key=depth, reverse=True)
    joined = [deepest, *(x for x in others if depth(x) <= _SHALLOW and kind(x) == kind(deepest))]
    if len(joined) < 2 or deepest.shape != op.output.shape:
        return None
    operands = [value for term in joined for value in found[term][0].inputs]
    rest = [term for term in terms if term not in joined]
    return functools.partial(_one_product, [found[term] for term in joined]), [*operands, *rest]
