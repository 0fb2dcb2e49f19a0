"""Finds the ties among a chain's values.

Each of a chain's kernels computes the scores, so it must do without any *tie*: a jump on whose very
edge some score lies, because it meets a statistic that is that score.
"""

from __future__ import annotations

import collections

from analysis import dtypes
from analysis.grow.observed import ADDITIONS, EXACT, MULTIPLICATIONS, TIES
from analysis.ir.chain import Inner, Total
from analysis.ir.nodes import Apply, Constant, Node, unwidened
from analysis.ir.terms import find, walk


def possible_ties(roots: object) -> list[Apply]:
    """The nodes of a chain that apply an operation that `may_tie` to its scores."""

    def jumps(node: Apply) -> bool:
        first, *others = node.args
        if node.op == "convert":
            return dtypes.is_float(first.dtype) and not dtypes.is_float(node.dtype)
        return node.op in TIES and others != [first]  # That is a test for NaN.

    return [node for node in find(roots, Apply) if jumps(node) and find(node, Inner)]


def is_clear_of_edge(tie: Apply) -> bool:
    """Whether a score that equals a statistic is no nearer to this jump than any other.

    Their difference is 0 and its exponential is 1, so other thresholds are safe. So are totals.
    """
    thresholds = [abs(x.value) for x in tie.args if isinstance(x, Constant)]
    is_weight = any(x.op in ("exp", "exp2") and find(x, Inner) for x in find(tie, Apply))
    return bool(find(tie, Total)) or any(x > 1 or (is_weight and 0 < x < 1) for x in thresholds)


def has_same_steps(scores: object, kernels: object) -> bool:
    """Whether all `kernels` of a chain compute `scores` alike.

    Each joins a multiplication with the addition after it, unless it has another use for that.
    """
    uses = collections.Counter(child for term in walk(kernels) for child in term.children)
    addends = (x for node in find(scores, Apply) if node.op in ADDITIONS for x in node.args)
    shared = (unwidened(x) for x in addends if uses[x] > 1)
    return not any(
        isinstance(x, Apply) and x.op in MULTIPLICATIONS and find(x, Inner) for x in shared
    )


def subtracted_from_scores(tie: Apply) -> list[Node]:
    """What the scores meet in a difference under `tie`, if no arithmetic has made it."""

    def is_unchanged(node: Node) -> bool:
        steps = (x.op for x in find(node, Apply) if dtypes.is_float(x.dtype))
        return all(op in EXACT or op in ("select", "convert", "product") for op in steps)

    pairs = (node.args for node in find(tie, Apply) if node.op == "sub" and find(node, Inner))
    return [x for pair in pairs for x in pair if not find(x, Inner) and is_unchanged(x)]
