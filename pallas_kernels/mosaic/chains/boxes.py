"""Finds the TMA box of a load: a view of its array in which all past an extent is outside."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from analysis import dtypes
from analysis.ir.gemm import Array
from analysis.ir.index import ZERO, Index, coordinate, substitute, unflatten
from analysis.ir.nodes import Load
from pallas_kernels.mosaic.plan.tiles import Layout
from pallas_kernels.mosaic.plan.traffic import LINE
from pallas_kernels.tiling.schedule import ceil_div


@dataclasses.dataclass(frozen=True)
class TensorBox:
    """A tile of input `array`, seen as `[any, height, groups, width]`.

    The tile's rows run along `height`, and its columns along `width`. A head's features are then a
    whole last axis and a sequence a whole second one, so TMA gives zeros past either.

    Attributes:
        lanes: the lanes along the tile's rows and along its columns. A vector has only the second.
        corner: the coordinates of its first element in that view.
    """

    array: int
    itemsize: int
    lanes: tuple[str, str]
    view: tuple[int, int, int]
    corner: tuple[Index, ...]
    layout: Layout


def _extent(load: Load, lane: str) -> tuple[int, Index] | None:
    """The extent to which the load's guard holds a lane, and the coordinate that it bounds."""
    for condition in load.guard.conditions:
        if lane in condition.names:
            return condition.offset + 1, condition.offset - condition
    return None


def _width(columns: int, itemsize: int) -> int:
    """The bytes of a row in shared memory: one swizzle pattern, or whole lines."""
    size = columns * itemsize
    return 32 if size <= 32 else 64 if size <= 64 else ceil_div(size, LINE) * LINE


def _vector(load: Load, array: Array, lane: str, extent: int) -> TensorBox | None:
    size, corner = load.dtype.itemsize, load.address - coordinate(lane, extent)
    is_aligned = corner.alignment * size % 16 == 0 and array.nbytes % 16 == 0
    if lane in corner.names or not is_aligned or load.guard.conditions or extent > 256:
        return None
    start = (ZERO, ZERO, ZERO, corner)
    layout = Layout(0, 1, extent * size)
    return TensorBox(load.array, size, ("", lane), (1, 1, array.size), start, layout)


def _matrix(
    load: Load, array: Array, down: str, across: str, lanes: Mapping[str, int], padded: bool
) -> TensorBox | None:
    size, address = load.dtype.itemsize, load.address
    row, column = coordinate(down, lanes[down]), coordinate(across, lanes[across])
    corner = substitute(address, {down: ZERO, across: ZERO})
    stride = address.part(down).alignment
    if not stride or address is not corner + row * stride + column or array.size % stride:
        return None
    width, at_column = _extent(load, across) or (stride, None)
    height, at_row = _extent(load, down) or (array.size // stride, None)
    guards = (at_row is not None) + (at_column is not None)
    if padded:
        at_column = address.part(across, *["tile_n"] * (across == "j"))
    if at_column is None:
        is_inside = (corner % stride).bounds[1] + lanes[across] <= stride
    else:
        is_inside = stride % width == 0 and (address - at_column).alignment % width == 0
    if not is_inside or width * size % 16 or corner.alignment * size % 16 or corner.bounds[0] < 0:
        return None
    # Past its extent a coordinate would carry into the next, so each is put in after the others.
    starts = [substitute(at or ZERO, {down: ZERO, across: ZERO}) for at in (at_row, at_column)]
    rest = corner - starts[0] * stride - starts[1]
    if array.size % (height * stride) or (at_row and (rest // stride).alignment % height):
        return None
    view = (height, stride // width, width)
    batch, top, group, left = unflatten(rest, (array.size // (height * stride), *view))
    if len(load.guard.conditions) > guards:
        return None
    layout = Layout(0, lanes[down], _width(lanes[across], size))
    start = batch, top + starts[0], group, left + starts[1]
    return TensorBox(load.array, size, (down, across), view, start, layout)


def find_box(
    load: Load, array: Array, lanes: Mapping[str, int], padded: bool = False
) -> TensorBox | None:
    """The box of a tiled load, if it has one. A `padded` array has zeros to the end of each row."""
    own = [lane for lane in lanes if lane in load.address.names]
    if dtypes.bits(array.dtype) < 8:
        return None
    if own == ["j"]:
        return _vector(load, array, "j", lanes["j"])
    if len(own) != 2:
        return None
    boxes = (_matrix(load, array, down, across, lanes, padded) for down, across in (own, own[::-1]))
    return next(filter(None, boxes), None)
