"""Tiles: the loads of a k step that travel through shared memory, and how each gets there.

TMA fetches a tile that is a box of a matrix. Any other tile whose rows are runs of 16 aligned bytes
(gathered rows, a tail that must be zero) is copied by the producer's threads. What is neither is
read from global memory by whoever needs it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping

from analysis import dtypes
from analysis.dtypes import BF16, F16, F32, DType
from analysis.ir.guard import ALWAYS, Guard
from analysis.ir.index import ZERO, Index, Read, Var, coordinate, substitute
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import find
from pallas_kernels.mosaic.machine.instructions import Matrix, Reg, Static
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.schedule import ceil_div
from pallas_kernels.tiling.tiler import KLoop


class TileLoad(Load):
    """A load from shared memory: `array` is the number of a tile, and `address` is within it."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """`rows` rows of `width` bytes at `offset`, cut into chunks that are `swizzle` bytes wide."""

    offset: int
    rows: int
    width: int

    @property
    def swizzle(self) -> int:
        if self.rows == 1:  # A single row is not permuted, however wide.
            return self.width
        return next(size for size in (128, 64, 32) if self.width % size == 0)

    @property
    def chunk(self) -> int:
        return self.rows * self.swizzle

    @property
    def end(self) -> int:
        return self.offset + ceil_div(self.rows * self.width, 1024) * 1024

    def address(self, base: Reg, row: Reg, byte: Reg) -> Reg:
        """Where a byte of a row is. The hardware permutes 16-byte cells by the row's number."""
        size, m = self.swizzle, base.machine
        # Whole groups of 8 rows, and whole chunks, move an address without changing the pattern.
        rows: Static = row.offset // 8 * 8
        chunks: Static = byte.offset // size
        row, byte = (
            Reg(m, row.data, row.offset - rows),
            Reg(m, byte.data, byte.offset - chunks * size),
        )
        cell = ((row * size) >> 7 & size // 16 - 1) << 4
        inside = byte // size * self.chunk + row * size + (byte % size ^ cell)
        return base + inside + (self.offset + rows * size + chunks * self.chunk)

    def matrix(self, base: Reg, first: Reg | int, k_byte: int, transposed: bool) -> Matrix:
        """The wgmma operand whose rows start at `first` (a multiple of 64), at one step of k."""
        size = self.swizzle
        if transposed:
            start = base + first * (2 * self.chunk // size) + k_byte // 2 * size
        else:
            start = base + first * size + (k_byte // size * self.chunk + k_byte % size)
        return Matrix(start + self.offset, size, transposed, self.chunk if transposed else 16)


@dataclasses.dataclass(frozen=True)
class Box:
    """A tile as a box of its array, seen as a matrix with rows of `stride` elements."""

    stride: int
    corner: Index  # The address of the box's first element.
    zero_tail: bool = False  # Whether all past the end of k is outside the matrix, and so zero.


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile of input `array`. Addresses count elements of its memory type.

    Attributes:
        lanes: the lanes along its rows' numbers, and along each row. A vector has only the second.
        repeats: for each of those, how many consecutive lanes read one element.
        address, guard: as maps of `row` and `column`.
        by_threads: whether they are constant, or contiguous, over each 16 bytes.
        is_broadcast: whether the operand repeats the array's elements, by a fixed pattern.
        codes: the type of the nibbles, along k, if its elements are words of them.
    """

    array: int
    dtype: DType
    lanes: tuple[str, str]
    repeats: tuple[int, int]
    layout: Layout
    address: Index
    guard: Guard
    box: Box | None
    by_threads: bool
    is_broadcast: bool = False
    codes: DType | None = None

    @property
    def itemsize(self) -> int:
        return formats.memory_type(self.dtype).itemsize

    @property
    def is_plain(self) -> bool:
        """Whether each element of the operand has one place in the tile."""
        return all(self.lanes) and self.repeats == (1, 2 if dtypes.bits(self.dtype) == 4 else 1)


def contiguous(address: Index, guard: Guard, lane: str, extent: int, count: int) -> bool:
    """Whether each `count` lanes are one aligned vector, all inside `guard` or all outside it."""
    element = coordinate("element", count)
    address, guard = substitute(
        (address, guard), {lane: coordinate(lane, extent // count) * count + element}
    )
    start = address - element
    return "element" not in start.names | guard.names and start.alignment % count == 0


def box_of(address: Index, row: Index, column: Index, itemsize: int) -> Box | None:
    """The box of `address`, if it is one and is aligned as TMA needs."""
    stride = address.part(*row.names).alignment
    corner = substitute(address, dict.fromkeys(row.names | column.names, ZERO))
    aligned = stride and math.gcd(stride, corner.alignment) * itemsize % 16 == 0
    return Box(stride, corner) if aligned and address is corner + row * stride + column else None


def _repeat(address: Index, lane: str, extent: int) -> int:
    """How many consecutive lanes share an address."""
    if all(isinstance(atom, Var) for atom, _ in address.part(lane).terms):
        return 1
    for count in (8, 4, 2):
        split = coordinate(lane, extent // count) * count + coordinate("element", count)
        if extent > count and "element" not in substitute(address, {lane: split}).names:
            return count
    return 1


def _is_broadcast(load: Load, loop: KLoop, axis: str) -> bool:
    elements = loop.fusion.b * loop.fusion.extents[axis] * loop.loop.extent
    return 2 * loop.fusion.inputs[load.array].size <= elements and not find(load.address, Read)


def find_tile(
    load: Load, loop: KLoop, extents: Mapping[str, int], offset: int, lengths: Mapping[int, int]
) -> Tile | None:
    """The tile of an untiled `load`, placed at `offset`, if it can have one.

    `lengths` gives, for arrays whose rows were padded with zeros, their length before that.
    """
    tiled, pack = loop(load), 2 if dtypes.bits(load.dtype) == 4 else 1
    lanes = [x for x in extents if x in tiled.address.names or (x == "j" and loop.fusion.n == 1)]
    if len(lanes) == 1 and "k" in load.address.names:
        return _vector(load, tiled.address, lanes[0], extents[lanes[0]], loop, offset)
    if len(lanes) != 2 or "lane" not in lanes:
        return None
    itemsize = formats.memory_type(load.dtype).itemsize
    repeats = {lane: _repeat(tiled.address // pack, lane, extents[lane]) for lane in lanes}
    for across, along in itertools.permutations(lanes):
        rows, columns = (extents[lane] // repeats[lane] for lane in (across, along))
        row, column = coordinate("row", rows), coordinate("column", columns)
        places = {across: row * repeats[across], along: column * repeats[along]}
        address, guard = substitute((tiled.address // pack, tiled.guard), places)
        # A guard that cuts through a repeated element would lose the part of it that is wanted.
        if (
            rows % 8
            or columns * itemsize % 32
            or (load.address.bounds[0] < 0 and max(repeats.values()) > 1)
        ):
            continue
        layout = Layout(offset, rows, columns * itemsize)
        box = box_of(address, row, column, itemsize)
        box = box and _inside(box, load, loop, places, pack, lengths)
        by_threads = contiguous(address, guard, "column", columns, 16 // itemsize)
        if box or by_threads:
            order = (repeats[across], repeats[along])
            return Tile(
                load.array,
                load.dtype,
                (across, along),
                order,
                layout,
                address,
                guard,
                box,
                by_threads,
                _is_broadcast(load, loop, "m" if "i" in lanes else "n"),
            )
    return None


def interleave(even: Node, odd: Node) -> bool:
    """Whether two right operands of 16 bits are every other column of one matrix."""
    if not (isinstance(even, Load) and isinstance(odd, Load) and even.dtype in (BF16, F16)):
        return False
    is_next = even.array == odd.array and odd.address is even.address + 1
    return is_next and [stride for _, stride in even.address.part("n").terms] == [2]


def find_interleaved_tile(
    even: Load, loop: KLoop, rows: int, columns: int, offset: int, lengths: Mapping[int, int]
) -> Tile | None:
    """The box of `columns` that holds both of two operands that `interleave`, if TMA can end it.

    It needs no guard: a box is inside its matrix or zero, and columns past n reach no result.
    """
    row, column = coordinate("row", rows), coordinate("column", columns)
    places = {"lane": row, "j": column // 2}
    address = substitute(loop(even).address, places) + column % 2
    box = box_of(address, row, column, even.dtype.itemsize)
    box = box and _inside(box, even, loop, places, 1, lengths)
    if not box or not box.zero_tail:
        return None
    layout = Layout(offset, rows, columns * even.dtype.itemsize)
    return Tile(even.array, even.dtype, ("lane", "j"), (1, 1), layout, address, ALWAYS, box, False)


def _vector(
    load: Load, address: Index, lane: str, extent: int, loop: KLoop, offset: int
) -> Tile | None:
    """A row of scales that changes along k. In the ring, it costs a step no wait or register."""
    size, itemsize = loop.fusion.inputs[load.array].size, load.dtype.itemsize
    corner, (lo, hi) = address - coordinate(lane, extent), load.address.bounds
    aligned = math.gcd(corner.alignment, size, extent) * itemsize % 16 == 0
    if (
        load.dtype not in (F32, BF16, F16)
        or lane in corner.names
        or not aligned
        or lo < 0
        or hi >= size
    ):
        return None
    layout, box = Layout(offset, 1, extent * itemsize), Box(size, corner)
    address = corner + coordinate("column", extent)
    return Tile(
        load.array, load.dtype, ("", lane), (1, 1), layout, address, ALWAYS, box, by_threads=False
    )


def _inside(
    box: Box,
    load: Load,
    loop: KLoop,
    places: Mapping[str, Index],
    pack: int,
    lengths: Mapping[int, int],
) -> Box | None:
    """`box`, if no row of the tile runs over the end of a row of the matrix."""
    array, stride = loop.fusion.inputs[load.array], box.stride
    size, (lo, hi) = array.size // pack, load.address.bounds
    if size % stride or array.size % pack or lo < 0 or hi >= array.size:
        return None
    down, across = load.address // pack // stride, load.address // pack % stride
    if "column" in substitute(substitute(down, loop.at), places).names:
        return None
    k, extent = coordinate("k", loop.loop.extent), loop.loop.extent
    end = lengths.get(load.array, stride) if stride == array.shape[-1] else stride
    ends_with_k = across - k is Index.of(end - extent) or down - k is Index.of(
        size // stride - extent
    )
    ragged = loop.fusion.partition is not None and loop.fusion.partition.axis == "k"
    return Box(stride, box.corner, loop.valid["k"] is ALWAYS or (ends_with_k and not ragged))
