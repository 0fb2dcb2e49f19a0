"""Folds constants in kernel values, so that one function has one spelling. Every rule is exact."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from analysis import dtypes
from analysis.dtypes import BF16, BOOL, F16, F32, I32
from analysis.ir.nodes import Apply, Constant, Node, constant, select
from analysis.ir.terms import Term, rewrite

_ARITHMETIC: dict[str, Callable[..., np.float32]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def is_constant(node: Node, value: float) -> bool:
    return isinstance(node, Constant) and node.value == value


def negated(condition: Node) -> Node:
    match condition:
        case Constant():
            return constant(not condition.value, BOOL)
        case Apply(_, "not", (inner,)):
            return inner
    return condition.apply("not")


def _chosen(condition: Node, then: Node, otherwise: Node) -> Node:
    match condition, then, otherwise:
        case Apply(_, "not", (inner,)), _, _:
            return _chosen(inner, otherwise, then)
        case _, Apply(_, "select", (same, inner, _)), _ if same is condition:
            return _chosen(condition, inner, otherwise)
        case _, _, Apply(_, "select", (same, _, inner)) if same is condition:
            return _chosen(condition, then, inner)
    if then.dtype == BOOL and is_constant(otherwise, False):
        return simplified(condition & then)
    if then.dtype == BOOL and is_constant(then, False):
        return simplified(negated(condition) & otherwise)
    return select(condition, then, otherwise)


def simplified(node: Node) -> Node:
    """`node`, whose operands are simplified already."""
    if not isinstance(node, Apply):
        return node
    dtype, args = node.dtype, node.args
    numbers = [arg.value for arg in args if isinstance(arg, Constant)]
    match node.op, args:
        case "select_n", (which, otherwise, then) if which.dtype == BOOL:
            return _chosen(which, then, otherwise)
        case "select", (which, then, otherwise):
            return _chosen(which, then, otherwise)
        case "not", (x,) if dtype == BOOL:
            return negated(x)
        case "xor", _ if dtype == BOOL and len(numbers) == 2:
            return constant(operator.xor(*numbers), BOOL)
        case "and" | "or", (x, y) if dtype == BOOL and (numbers or x is y):
            known, other = (x, y) if isinstance(x, Constant) else (y, x)
            return known if is_constant(known, node.op == "or") else other
        case "max", (x, y) if -math.inf in numbers:
            return y if is_constant(x, -math.inf) else x
        case "add", (x, y) if not dtypes.is_float(dtype) and 0 in numbers:
            return y if is_constant(x, 0) else x
        case "convert", (Constant(source),) if dtype in (F32, BF16, F16):
            if source == I32 or dtypes.holds(F32, source):
                with np.errstate(over="ignore"):
                    return constant(np.float32(numbers[0]).astype(dtype), dtype)
        case op, _ if op in _ARITHMETIC and dtype == F32 and len(numbers) == len(args):
            with np.errstate(all="ignore"):
                return constant(_ARITHMETIC[op](*map(np.float32, numbers)), F32)
    return node


def replaced[T](roots: T, known: Mapping[Node, Node]) -> T:
    """`roots` with each key of `known` replaced by its value, and simplified again."""
    done: dict[Term, Term] = dict(known.items())

    def rule(term: Term) -> Term | None:
        if term not in done and isinstance(term, Apply):
            done[term] = simplified(
                Apply(term.dtype, term.op, rewrite(term.args, rule), term.params)
            )
        return done.get(term)

    return rewrite(roots, rule)
