"""Which elements of a 64-row block each thread holds, and how they are read from a tile.

wgmma gives thread `t` of a warp rows `t // 4` and `t // 4 + 8` of the warp's 16, and two adjacent
columns of every 8. Matrix loads move 16-bit elements. When a tile of narrower ones has its rows
along k, a transposing load hands each thread 2 or 4 neighbouring rows at once. Nothing is shuffled
to undo that: the rows are just numbered differently, for every load and store of the kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from analysis import dtypes
from analysis.dtypes import BF16, E4M3, F4, F16, FP8, DType
from pallas_kernels.mosaic.machine.instructions import Machine, Reg, join, static
from pallas_kernels.mosaic.plan.tiles import Tile

PAIRED = {BF16: "bf16x2", F16: "f16x2"}
ROW, COLUMN = (1, 2), (4, 8, 16)  # The distances between the lanes of a warp that share one.


def _nibbles(m: Machine, block: int, blocks: int) -> tuple[Reg, Reg]:
    """Which 32 rows of 4-bit elements a warp loads, and which 2 of each 4 it takes for `block`.

    The other 2 are for its next block, or if there is just one block, for the next warp.
    """
    warp = m.thread // 32
    return (warp // 2, warp % 2) if blocks == 1 else (warp + block // 2 * 4, m.constant(block % 2))


def rows(m: Machine, block: int, order: int = 16, blocks: int = 1) -> Reg:
    """The thread's two rows in `block` of `blocks`, when rows are dealt by `order`-bit elements."""
    warp, group = m.thread // 32, m.thread % 32 // 4
    if order == 16:
        return warp * 16 + group + static([0, 8], 1) + 64 * block
    if order == 8:
        return warp * 16 + group * 2 + static([0, 1], 1) + 64 * block
    run, half = _nibbles(m, block, blocks)
    return run * 32 + group * 4 + half * 2 + static([0, 1], 1)


def columns(m: Machine, first: int, count: int) -> Reg:
    return m.thread % 4 * 2 + static(range(first, first + count, 8)) + static([0, 1], 2)


def wide_columns(m: Machine, first: int, count: int) -> Reg:
    """The thread's columns of a 32-bit left operand: one of every four."""
    return m.thread % 4 + static(range(first, first + count, 4))


def fold(x: Reg, name: str, axis: int) -> Reg:
    """Reduces a thread's own registers along an axis, by the instruction `name`."""
    while (size := x.shape[axis]) > 1:
        half = x.take(axis, 0, size // 2).op(name, x.take(axis, size // 2, size // 2))
        x = join([half, x.take(axis, size - 1)], axis) if size % 2 else half
    return x


def across(x: Reg, name: str, distances: Sequence[int]) -> Reg:
    """Reduces over the lanes at those distances, each of which gets the result."""
    return functools.reduce(lambda y, d: y.op(name, x.machine.shuffle(y, d)), distances, x)


def deinterleaved(x: Reg) -> tuple[Reg, Reg]:
    """The even columns of a fragment, and the odd ones, each as a fragment of half its width.

    A thread already has one of each in every group. It trades the bit of a column's number that
    tells two groups apart for each bit of its place among the four threads of its row.
    """
    m, groups = x.machine, x.shape[0]

    def half(parity: int) -> Reg:
        low, high = (
            join([x.take(0, g).take(2, parity) for g in range(e, groups, 2)], 0) for e in (0, 1)
        )
        for distance in reversed(ROW):
            is_first = (m.thread & distance).op("setp.eq.u32", 0)
            traded = m.shuffle(is_first.where(high, low), distance)
            low, high = is_first.where(low, traded), is_first.where(traded, high)
        return join([low, high], 2)

    return half(0), half(1)


def twice(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(np.uint16)) * 0x10001


def pack(low: Reg, high: Reg, dtype: DType) -> Reg:
    """Two f32 values rounded to a 16-bit type, in one register."""
    return high.op(f"cvt.rn.{PAIRED[dtype]}.f32", low)


def unpack(pair: Reg, dtype: DType) -> tuple[Reg, Reg]:
    if dtype == BF16:
        return pair << 16, pair & 0xFFFF0000
    return pair.op("cvt.f32.f16"), pair.op("cvt.f32.f16.high")


def widen(codes: Reg, source: DType, target: DType) -> Reg:
    """The low bits of each half of a register, as two values of `target`.

    An integer is dropped into the last places of a float whose last place is 1, and that float's
    own value is then subtracted. The conversion unit would be eight times slower.
    """
    kind, bits = PAIRED[target], dtypes.bits(source)
    places = 7 if target == BF16 else 10
    if source in FP8:
        name = "e4m3x2" if source == E4M3 else "e5m2x2"
        halves = codes.op("prmt.b32", 0, 0x4420).op(f"cvt.rn.f16x2.{name}")
        return halves if target == F16 else pack(*unpack(halves, F16), BF16)
    if source == F4:
        tiny = (codes & 0x00070007) << places - 1 | (codes & 0x00080008) << 12
        return tiny.op(f"mul.rn.{kind}", twice(2.0 ** (126 if target == BF16 else 14), target))
    unit, signed = twice(2**places, target), dtypes.is_signed(source)
    if bits > places:  # bf16 has room for 7 bits, so the eighth goes by itself: 128, or 256 if set.
        low, top = (codes.op("lop3.and_xor", mask, unit) for mask in (0x007F007F, 0x00800080))
        if signed:
            return low.op("sub.rn.bf16x2", top)
        return low.op("sub.rn.bf16x2", twice(256, BF16)).op("add.rn.bf16x2", top)
    bias = signed << bits - 1
    biased = codes.op("lop3.and_xor", (2**bits - 1) * 0x10001, unit | bias * 0x10001)
    return biased.op(f"sub.rn.{kind}", twice(2**places + bias, target))


def _widen_nibbles(words: Reg, source: DType, target: DType) -> Reg:
    """Both 4-bit codes in the thread's own byte of each word, as two values of `target`."""
    own = words.machine.thread % 4
    if target != F16 or source == F4:
        return widen(words.op("prmt.b32", 0, own + 0x4440) * 0x1001, source, target)
    # The high code need not move. It goes into a float whose last place is a sixteenth.
    bias = 8 * dtypes.is_signed(source)
    low, high = (twice(2**places + bias, F16) & 0xFFFF for places in (10, 6))
    offsets, doubled = low | high << 16, words.op("prmt.b32", 0, own * 0x101 + 0x4040)
    return doubled.op("lop3.and_xor", 0x00F0000F, offsets).op("sub.rn.f16x2", offsets)


class TileReader:
    """Reads fragments of one step's tiles, for the warpgroup whose rows start at `top`.

    Shared memory is read once, in `words`, which may be called well before the values are wanted.
    """

    def __init__(self, tiles: Sequence[Tile], stage: Reg, top: Reg, blocks: int) -> None:
        self._tiles, self._stage, self._top, self._blocks = tiles, stage, top, blocks
        self._slice = functools.cache(self._load)

    def _load(self, number: int, block: int, first: int) -> Reg:
        """One load's worth of a block: 32 values of k for 4 bits or transposed 8, else 16."""
        tile, stage, top = self._tiles[number], self._stage, self._top
        m, layout, bits = stage.machine, tile.layout, dtypes.bits(tile.dtype)
        warp, lane = m.thread // 32, m.thread % 32
        transposed = tile.lanes[0] == "lane"
        if tile.codes:  # Each byte of a word is one thread's pair.
            pair = m.thread % 4 + static([first // 2, first // 2 + 4])
            byte = (top + rows(m, block)) * tile.itemsize + pair % tile.itemsize
            return m.load(None, layout.address(stage, pair // tile.itemsize, byte), 1)[0]
        if bits == 16:
            down, along = top + warp * 16 + (lane & 8) + 64 * block, lane // 16 * 8 + first
            row, element = (along, down) if transposed else (down, along)
            words = m.load_matrices(layout.address(stage, row + lane % 8, element * 2), transposed)
            return join(words, 1).reshaped(2, 2, 1)
        if transposed:
            cell = _nibbles(m, block, self._blocks)[0] if bits == 4 else warp + 4 * block
            byte = (top * bits) // 8 + cell * 16
            return join(m.load_matrices(layout.address(stage, lane + first, byte), True), 0)
        if bits == 4:  # The four threads of a row all read its words, and each takes a byte.
            at = layout.address(stage, top + rows(m, block), m.constant(first // 2))
            return join(m.load(None, at, 16), 0)
        byte = m.thread % 4 * 2 + static([first, first + 8])
        return m.load(None, layout.address(stage, top + rows(m, block), byte), 2)[0]

    def words(self, number: int, block: int, first: int, count: int) -> Reg:
        """The raw registers that hold `count` values of k from `first`, for each group of 8."""
        tile, bits = self._tiles[number], dtypes.bits(self._tiles[number].dtype)
        transposed = tile.lanes[0] == "lane"
        depth = 32 if bits == 4 or (bits == 8 and transposed and not tile.codes) else 16
        if bits == 4 and transposed:
            block -= block % 2  # Two blocks come from the same bytes.
        starts = range(first, first + count, 16)
        return join(
            [self._slice(number, block, k - k % depth).take(0, k % depth // 8, 2) for k in starts],
            0,
        )

    def pairs(self, number: int, block: int, first: int, count: int, target: DType) -> Reg:
        """Those values in the 16-bit type `target`, two to a register."""
        tile, words = self._tiles[number], self.words(number, block, first, count)
        if tile.codes:
            return widen(words * 0x1001, tile.codes, target)
        if (bits := dtypes.bits(tile.dtype)) == 16:
            return words
        if tile.lanes[0] == "lane":
            first_bit = _nibbles(words.machine, block, self._blocks)[1] * (8 if bits == 4 else 0)
            codes = words >> first_bit + static([0, bits], 1)
            return widen(codes, tile.dtype, target)
        if bits == 4:
            return _widen_nibbles(words, tile.dtype, target)
        return widen(words.op("prmt.b32", 0, 0x4140), tile.dtype, target)
