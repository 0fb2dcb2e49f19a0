"""Reductions in the middle of an epilogue, as a norm or a short softmax has.

Where a tile holds whole rows, a row's statistic is known at every element of the row. It, and what
is computed from it alone, is pushed like any other value. Work that broadcasts it has no place of
its own, so that is pulled, by the elements of the product that meet it.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence

from analysis.dtypes import F32
from analysis.grow.piece import Piece
from analysis.grow.reader import rounded
from analysis.ir.guard import Guard, where
from analysis.ir.index import Index, coordinate, substitute
from analysis.ir.nodes import Node, Statistic, convert, select
from analysis.program.graph import Op
from analysis.rules import reductions
from analysis.rules.movement import Coordinates


def _reduced(op: str, nodes: Sequence[Node], along: Index, run: int) -> Node:
    """Pieces of one row lie in several accumulators where its axis is folded."""
    values = nodes if op == "add" else map(rounded, nodes)
    joined = functools.reduce(lambda x, y: x.apply(op, y), values)
    return Statistic(joined.dtype, op, joined, along, run) if run > 1 else joined


def _statistic(op: Op, nodes: Sequence[Node], along: Index, run: int) -> Node:
    reduced = _reduced(reductions.KINDS[op.name], nodes, along, run)
    if op.name != "exp_sum":
        return reduced
    top = convert(reduced, F32)
    shift = select(top.apply("abs").compare("lt", math.inf), top, 0)
    terms = [(convert(rounded(node), F32) - shift).apply("exp") for node in nodes]
    return _reduced("add", terms, along, run)


def in_tile(
    op: Op, pieces: Sequence[Piece], extents: Mapping[str, int], ragged: str | None
) -> tuple[list[Piece], Guard] | None:
    """The pieces of a reduction's result, if each of its rows is a run of m or of n.

    The guard holds at the first element of each run.
    """
    rows: dict[tuple[Guard, Coordinates], list[Node]] = collections.defaultdict(list)
    for piece in pieces:
        kept = tuple(c for d, c in enumerate(piece.at) if d not in op.params["axes"])
        rows[piece.guard, kept].append(piece.node)
    count, *others = set(map(len, rows.values()))
    run, rest = divmod(op.inputs[0].size // op.output.size, count)
    for axis in "nm":
        if others or rest or axis == ragged or extents[axis] % run:
            continue
        cut = coordinate(axis, extents[axis] // run) * run + coordinate("element", run)
        # No two coordinates have one element, so a run that keeps its row is all of that row.
        places = substitute(tuple((guard, *kept) for guard, kept in rows), {axis: cut})
        if not any("element" in term.names for place in places for term in place):
            along = coordinate(axis, extents[axis])
            found = [Piece(*place, _statistic(op, xs, along, run)) for place, xs in rows.items()]
            return found, where([-(along % run)])
    return None
