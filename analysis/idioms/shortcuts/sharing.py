"""Thin products of one large array are one product, which reads that array once.

The low-rank adapters of one input are such products, and so are their gradients. Each costs what
it takes to read the large operand, and the small ones cost little to put side by side.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.idioms.matching import is_plain
from analysis.idioms.shortcuts.labelled import Labelled, Product, contract
from analysis.idioms.shortcuts.narrowing import LAUNCH_BYTES
from analysis.idioms.shortcuts.thin import matrix_vector
from analysis.program.graph import Graph, Op, Value
from analysis.reasons import Reason
from analysis.rules.products import Role

EFFECT = "it joins other thin products of the same array, which is then read once"
LEAST_BYTES = LAUNCH_BYTES  # Of the shared array.
MOST_SHARE = 1 / 4  # Of that, for all the small operands and results together.
# Joined results are stored, and all at once, where each might have ended in a reducing epilogue.
_MOST_BYTES = 4 * LAUNCH_BYTES
_LOOKAHEAD = 400  # Operations. A bound keeps planning linear.
_JOINED = "joined"  # The label of the axis along which the small operands lie side by side.


@dataclasses.dataclass(frozen=True)
class _Thin:
    """A product, and which of its operands is the large one. Labels are that one's axes."""

    product: Product
    side: int

    @staticmethod
    def of(op: Op) -> _Thin | None:
        if op.dead or not (product := Product.of(op)) or not is_plain(op) or not product.summed:
            return None
        thin = _Thin(product, int(op.inputs[1].nbytes > op.inputs[0].nbytes))
        if thin.large.nbytes < LEAST_BYTES or thin.nbytes > thin.room or matrix_vector(op):
            return None
        return thin

    @property
    def large(self) -> Value:
        return self.product.op.inputs[self.side]

    @property
    def small(self) -> Value:
        return self.product.op.inputs[1 - self.side]

    @property
    def nbytes(self) -> int:
        return self.small.nbytes + self.product.op.output.nbytes

    @property
    def room(self) -> float:
        """The most bytes for a group's small operands and results."""
        return min(MOST_SHARE * self.large.nbytes, _MOST_BYTES)

    @property
    def kind(self) -> Hashable:
        """What products must have in common to be joined."""
        op = self.product.op
        uses = tuple(name if name in "bk" else "" for name, _ in self.product.roles[self.side])
        precision = op.params["precision"] and op.params["precision"][:: 1 - 2 * self.side]
        return self.large, uses, self.small.dtype, op.output.dtype, precision

    def _labels(self, roles: Sequence[Role]) -> tuple[Hashable, ...]:
        large = self.product.roles[self.side]
        return tuple(large.index(role) if role in large else role for role in roles)

    @property
    def small_labels(self) -> tuple[Hashable, ...]:
        return self._labels(self.product.roles[1 - self.side])

    @property
    def result_labels(self) -> tuple[Hashable, ...]:
        return self._labels(self.product.result)

    @property
    def own(self) -> dict[Hashable, int]:
        """The axes that only the small operand has, with their sizes."""
        sizes = zip(self.small_labels, self.small.shape, strict=True)
        return {label: size for label, size in sizes if not isinstance(label, int)}


def _one_product(group: Sequence[_Thin], large: jax.Array, *smalls: jax.Array) -> list[jax.Array]:
    first = group[0]
    shared = [label for label in first.small_labels if label not in first.own]
    columns = []
    for thin, small in zip(group, smalls, strict=True):
        ordered = Labelled(small, thin.small_labels).arranged([*shared, *thin.own])
        columns.append(ordered.reshape(*ordered.shape[: len(shared)], -1))
    # The first operand keeps its minor axis, so that no copy need transpose it.
    labels = (_JOINED, *shared) if first.small_labels[-1] in shared else (*shared, _JOINED)
    pieces = [Labelled(x, (*shared, _JOINED)).arranged(labels) for x in columns]
    joined = Labelled(jnp.concatenate(pieces, labels.index(_JOINED)), labels)
    lhs, rhs = [Labelled(large, tuple(range(large.ndim))), joined][:: 1 - 2 * first.side]
    kept, op = [x for x in first.result_labels if x not in first.own], first.product.op
    whole = contract(lhs, rhs, tuple(kept), op.params["precision"], op.output.dtype)

    results, start, axis = [], 0, whole.labels.index(_JOINED)
    for thin in group:
        stop = start + math.prod(thin.own.values())
        piece = lax.slice_in_dim(whole.array, start, stop, axis=axis)
        shape = *piece.shape[:axis], *thin.own.values(), *piece.shape[axis + 1 :]
        spelt = *whole.labels[:axis], *thin.own, *whole.labels[axis + 1 :]
        results.append(Labelled(piece.reshape(shape), spelt).arranged(thin.result_labels))
        start = stop
    return results


def _is_near(value: Value, ops: Collection[Op], room: float) -> bool:
    """Whether those of `ops` that lead to `value` make at most `room` bytes."""
    pending, seen = [value], set[Op]()
    while pending and room >= 0:
        if (op := pending.pop().op) and op in ops and op not in seen:
            seen.add(op)
            pending += op.inputs
            room -= _made(op)
    return room >= 0


def _made(op: Op) -> int:
    return sum(value.nbytes for value in op.outputs if value.dtype in dtypes.NAMES)


def _gather(ops: Sequence[Op], first: _Thin) -> tuple[list[_Thin], set[Op], int]:
    """The products of `ops` that can join the first, what needs them, and where the last ends.

    Either a later product must run early, or what needs an earlier one must wait. One of the two
    has to be little work, or the arrays of both would be in memory at once.
    """
    group, waiting, end = [first], {ops[0]}, 1
    room, delayed, window = first.room - first.nbytes, 0, set(ops)
    for place, op in enumerate(ops[1:], 1):
        if op.effects:  # Nothing is moved across it.
            break
        if any(value.op in waiting for value in op.inputs):
            waiting.add(op)
            delayed += _made(op)
            continue
        thin = _Thin.of(op) if first.large in op.inputs else None
        if not thin or thin.kind != first.kind or thin.nbytes > room:
            continue
        if delayed <= first.room or _is_near(thin.small, window, first.room):
            group.append(thin)
            waiting.add(op)
            room, end = room - thin.nbytes, place + 1
    return group, waiting, end


def join_thin_products(graph: Graph) -> list[Reason]:
    """Rewrites `graph`, and says which products were joined."""
    taken: list[Reason] = []
    pending, graph.ops = graph.ops[::-1], []
    while pending:
        first = _Thin.of(pending[-1])
        ahead = pending[: -_LOOKAHEAD - 1 : -1] if first else []
        group, waiting, end = _gather(ahead, first) if first else ([], set(), 1)
        if len(group) < 2:
            graph.ops.append(pending.pop())
            continue
        # What the later products read moves before them all, and is visited next.
        before, first_new = [op for op in ahead[:end] if op not in waiting], len(graph.ops)
        operands = group[0].large, *(thin.small for thin in group)
        results = graph.trace(ahead[0], functools.partial(_one_product, group), *operands)
        for thin, result in zip(group, results, strict=True):
            op = thin.product.op
            taken.append(Reason(op.name, str(op), op.line, EFFECT))
            graph.replace(op.output, result)
        after = [op for op in ahead[:end] if op in waiting]
        pending[-end:] = [*before, *graph.ops[first_new:], *after][::-1]
        del graph.ops[first_new:]
    graph.prune()
    return taken
