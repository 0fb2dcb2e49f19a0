"""Moves a warp's 16 rows of a panel between shared memory and its threads' fragments."""

from __future__ import annotations

from analysis.ir.guard import Guard
from analysis.ir.nodes import Load
from pallas_kernels.mosaic.machine.instructions import Machine, Memory, Reg, join, static
from pallas_kernels.mosaic.plan.tiles import Layout, contiguous
from pallas_kernels.mosaic.plan.traffic import LINE, PANEL, STAGING
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.evaluate import Scope, instruction
from pallas_kernels.tiling.program import Store

_DROPPED = 2**31  # The key of a row that goes nowhere. No address is so large.


def _matrix_rows(layout: Layout, base: Reg, top: Reg | int) -> Reg:
    """What each lane gives ldmatrix or stmatrix, for the 16-bit rows from `top`."""
    lane = base.machine.thread % 32
    starts = static(range(0, layout.width, 32))
    return layout.address(base, lane % 16 + top, lane // 16 * 16 + starts)


def _wide_pairs(layout: Layout, base: Reg, top: Reg | int, columns: int) -> Reg:
    """Where the thread's pairs of 32-bit elements are, in the rows from `top`."""
    m = base.machine
    rows = m.thread % 32 // 4 + top + static([0, 8], 1)
    return layout.address(base, rows, fragments.columns(m, 0, columns).take(2, 0) * 4)


def read_pairs(layout: Layout, base: Reg, top: Reg | int) -> Reg:
    """The thread's pairs of 16-bit elements, in a warp's rows from `top`."""
    words = base.machine.load_matrices(_matrix_rows(layout, base, top), False)
    return join(words, 1).reshaped(layout.width // 16, 2, 1)


def read_panel(layout: Layout, base: Reg, top: Reg | int) -> Reg:
    """The thread's words of the rows from `top`, as a load from global memory would give them."""
    m = base.machine
    if layout.width > LINE:
        return join(m.load(None, _wide_pairs(layout, base, top, PANEL), 8), 2)
    return read_pairs(layout, base, top)


class Staging:
    """Turns fragments into whole lines and back, for a warp whose first row of a tile is `top`."""

    def __init__(self, m: Machine, offset: int, top: Reg) -> None:
        self._machine, self._top = m, top
        self._base = m.shared + (m.warpgroup * 4 + m.thread // 32) * STAGING.end + offset

    def _cells(self, size: int, count: int) -> tuple[Reg, Reg]:
        """Deals the lines to the lanes, as rows and columns of `count` elements of `size` bytes."""
        lane, columns = self._machine.thread % 32, LINE // size
        across = min(columns // count, 32)
        return (
            lane // across + static(range(0, STAGING.rows, 32 // across)),
            lane % across * count + static(range(0, columns, across * count), 1),
        )

    def _at(self, scope: Scope, block: int, row: Reg, column: Reg, lane: str = "j") -> Scope:
        return scope.bind(i=self._top + row + 64 * block, along=("", 0), **{lane: column})

    def start_load(self, scope: Scope, load: Load, block: int, first: int) -> list[Reg]:
        """The thread's share of the lines of a panel."""
        row, column = self._cells(2, 8)
        at, memory = self._at(scope, block, row, column + first), Memory(load.array, 2)
        return self._machine.load(memory, at(load.address), 16, at.mask(load.guard), early=True)

    def finish_load(self, words: list[Reg]) -> Reg:
        """What `start_load` gave, as the thread's own pairs."""
        m, (row, column) = self._machine, self._cells(2, 8)
        m.synchronise_warp()
        m.store(None, STAGING.address(self._base, row, column * 2), 16, words)
        m.synchronise_warp()
        return read_panel(STAGING, self._base, 0)

    def store(
        self,
        scope: Scope,
        store: Store,
        memory: Memory,
        along: tuple[str, int],
        first: int,
        width: int,
        block: int = 0,
    ) -> None:
        """Stores `width` columns of a lane, from `first`, a line at a time."""
        m, size, (lane, extent) = self._machine, memory.itemsize, along
        columns = LINE // size
        count = next(
            n
            for n in (8, 4, 2, 1)
            if n * size <= 16 and contiguous(store.address, store.guard, lane, extent, n)
        )
        row, column = self._cells(size, count)
        value = scope.pair(store.value) if size == 2 else scope(store.value)
        value = value.spread((width // 8, 2, size // 2))
        for start in range(0, width, columns):
            self._fill(value.take(0, start // 8, columns // 8), size)
            words = m.load(None, STAGING.address(self._base, row, column * size), count * size)
            at = self._at(scope, block, row, column + (first + start), lane)
            m.store(memory, at(store.address), count * size, words, at.mask(store.guard))

    def add(
        self, scope: Scope, store: Store, memory: Memory, first: int, width: int, block: int
    ) -> None:
        """Adds `width` columns from `first` to memory, with one atomic line for each run of rows.

        Each lane walks down one column and sums the rows that go to one place, as those of sorted
        keys do.
        """
        m, dtype, columns = self._machine, store.value.dtype, LINE // 4
        row, column = self._cells(4, 1)
        by_row = Guard(tuple(c for c in store.guard.conditions if "i" in c.names))
        rows = self._at(scope, block, row, column)
        keys = rows(store.address.part("i")).spread(row.shape)
        if (kept := rows.mask(by_row)) is not None:
            keys = kept.where(keys, _DROPPED)
        above, below = (keys.take(0, start, STAGING.rows - 1) for start in (0, 1))
        joins = above.op("setp.eq.u32", below)
        ends = join([joins ^ True, m.constant(True)], 0)
        value = scope(store.value).spread((width // 8, 2, 2))
        for start in range(0, width, columns):
            self._fill(value.take(0, start // 8, columns // 8), 4)
            (terms,) = m.load(None, STAGING.address(self._base, row, column * 4), 4)
            sums = [terms.take(0, 0)]
            for r in range(1, STAGING.rows):
                total = sums[-1].op(instruction("add", dtype), terms.take(0, r))
                sums.append(joins.take(0, r - 1).where(total, terms.take(0, r)))
            at = rows.bind(j=column + (first + start))
            mask = at.mask(store.guard)
            m.add(memory, at(store.address), join(sums, 0), dtype, ends & mask if mask else ends)

    def _fill(self, line: Reg, size: int) -> None:
        m = self._machine
        m.synchronise_warp()
        if size == 2:
            words = [line.reshaped(4, 4, 1).take(1, i) for i in range(4)]
            m.store_matrices(_matrix_rows(STAGING, self._base, 0), words)
        else:
            at = _wide_pairs(STAGING, self._base, 0, LINE // size)
            m.store(None, at, 8, [line.take(2, 0), line.take(2, 1)])
        m.synchronise_warp()
