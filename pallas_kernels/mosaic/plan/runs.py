"""Loads of what a group of k shares, such as a scale, where the groups of a row lie side by side.

Those come in no tile, as a step takes only a few bytes of each row. Threads load their own, and
each load touches a sector for every row of the warp. So a step takes all its groups at once.
"""

from __future__ import annotations

from analysis.ir.index import ZERO, Index, coordinate, substitute
from analysis.ir.nodes import Load, Node

_SIZES = (4, 8, 16)  # The bytes of a vector.


class Run(Load):
    """`count` adjacent elements from an address that is a multiple of `count`, as one load."""

    count: int


class Element(Node):
    """One element of a run."""

    run: Run
    number: int


def once_for_unit(load: Load, first: int, width: int) -> Node | None:
    """A tiled `load` with no lane along k, if it is the same for `width` lanes from `first`."""
    address = substitute(load.address, {"lane": coordinate("lane", width) + first})
    if "lane" in address.names:
        return None
    start = substitute(load.address, {"lane": ZERO})
    least, greatest = (load.address - start).bounds
    count, place = greatest + 1, address - start
    is_vector = least == 0 and count > 1 and count * load.dtype.itemsize in _SIZES
    is_whole = start.alignment % count == 0 and "lane" not in load.guard.names
    if is_vector and is_whole and not place.terms:
        run = Run(load.dtype, load.array, start, load.guard, count)
        return Element(load.dtype, run, place.offset)
    return Load(load.dtype, load.array, address, substitute(load.guard, {"lane": Index.of(first)}))
