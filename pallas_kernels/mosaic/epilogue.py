"""A consumer's epilogue: computes each output from the accumulators, and stores it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from analysis.guard import ALWAYS
from analysis.index import Index, coordinate, substitute
from analysis.nodes import Load
from analysis.terms import find
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.evaluate import Scope
from pallas_kernels.mosaic.machine import Machine, Memory, Reg, join, static
from pallas_kernels.mosaic.plan import Plan, global_loads
from pallas_kernels.mosaic.tiles import Layout, contiguous
from pallas_kernels.outputs import Reduce, Store
from pallas_kernels.program import lanes_of

_LINE = 128  # Bytes.
_STAGED = Layout(0, 16, _LINE)
_EARLY_REGISTERS = 32


def has_lines(plan: Plan, store: Store) -> bool:
    """Whether the rows of a tile are runs of whole lines in memory."""
    size, columns = store.value.dtype.itemsize, plan.config.block_n
    fits = plan.row_order == 16 and size > 1 and columns * size % _LINE == 0
    return fits and _runs(store.address, columns)


def comes_in_lines(plan: Plan, load: Load) -> bool:
    """Whether a panel of a load is read as whole lines, by the reverse of a store's way."""
    plain = _panel_width(plan) == 64 and plan.row_order == 16 and load.dtype.itemsize == 2
    is_tile = len(lanes_of(load)) == 2 and "accumulator" not in load.names
    return plain and is_tile and contiguous(load.address, load.guard, "j", plan.config.block_n, 8)


def _panel_width(plan: Plan) -> int:
    whole = any(node.lane == "j" for node in find(plan.outputs.stores, Reduce))
    return plan.config.block_n if whole or plan.config.block_n % 64 else 64


def _runs(address: Index, columns: int) -> bool:
    """Whether each 8 columns are adjacent in memory."""
    element = coordinate("element", 8)
    address = substitute(address, {"j": coordinate("j", columns // 8) * 8 + element})
    return "element" not in (address - element).names


class Epilogue:
    """Works on panels of 64 rows by up to 64 columns, so that few registers are live at once."""

    def __init__(
        self, m: Machine, plan: Plan, top: Reg, rows: Sequence[Reg], staging: Reg, first_output: int
    ) -> None:
        self._plan, self._top, self._staging, self._first_output = plan, top, staging, first_output
        columns = plan.config.block_n
        self._has_room = plan.rows * columns * plan.fusion.products <= 128 * 128
        self._width = _panel_width(plan)
        panels = [
            (first, fragments.columns(m, first, self._width))
            for first in range(0, columns, self._width)
        ]
        self._panels = [
            (block, first, {"i": row, "j": lane, "along": ("j", columns)})
            for (block, row), (first, lane) in itertools.product(enumerate(rows), panels)
        ]

    def load_early(self, scope: Scope) -> None:
        """Starts loads now, so that the main loop hides their latency.

        Rows and columns go to registers while there is room, and whole tiles to L2.
        """
        m, plan = scope.machine, self._plan
        budget = _EARLY_REGISTERS * self._has_room
        for load in global_loads([store.value for store in plan.outputs.stores]):
            lanes, size = lanes_of(load), load.dtype.itemsize
            if (
                "accumulator" not in load.names
                and len(lanes) == 2
                and _runs(load.address, plan.config.block_n)
            ):
                starts = m.constant(0) + static(range(0, plan.config.block_n, _LINE // size))
                lines = scope.bind(i=self._top + m.thread % plan.rows, j=starts, along=("", 0))
                m.prefetch(Memory(load.array, size), lines(load.address), lines.mask(load.guard))
            cost = (
                plan.config.block_n * load.dtype.itemsize // 16 if "j" in lanes else plan.rows // 32
            )
            if len(lanes) < 2 and "accumulator" not in load.names and cost <= budget:
                budget -= cost
                for _, _, names in self._panels:
                    scope.bind(**names).words(load, early=True)

    def _scopes(self, totals: Sequence[Reg]) -> list[tuple[int, int, dict[str, Any]]]:
        def accumulator(block: int, first: int, number: int) -> Reg:
            return totals[block].take(
                0, (number * self._plan.config.block_n + first) // 8, self._width // 8
            )

        return [
            (block, first, {**names, "accumulator": functools.partial(accumulator, block, first)})
            for block, first, names in self._panels
        ]

    def summands(self, scope: Scope, totals: Sequence[Reg]) -> list[list[Reg]]:
        """For each block, the panels of the values that are summed over `r`."""
        parts: list[list[Reg]] = [[] for _ in totals]
        for node in self._plan.outputs.summed:
            for block, _, names in self._scopes(totals):
                parts[block].append(scope.bind(**names)(node).spread((self._width // 8, 2, 2)))
        return parts

    def store(self, scope: Scope, totals: Sequence[Reg]) -> None:
        for guard, stores in self._plan.outputs.branches.items():
            work = functools.partial(self._store_all, scope, totals, stores)
            if guard is ALWAYS:
                work()
            else:
                scope.machine.when(scope(guard), work)

    def _store_all(self, scope: Scope, totals: Sequence[Reg], stores: Sequence[Store]) -> None:
        scope = scope.nested()
        m, panels = scope.machine, self._scopes(totals)
        values = [store.value for store in stores]
        loads = [load for load in global_loads(values) if comes_in_lines(self._plan, load)]
        row, column = m.thread % 32 // 8 + static(range(0, 16, 4)), m.thread % 8 * 8

        @functools.cache
        def lines(number: int) -> list[list[Reg]]:
            block, first, _ = panels[number]
            at = self._on_lines(scope, block, row, column + first)
            return [
                m.load(Memory(x.array, 2), at(x.address), 16, at.mask(x.guard), True) for x in loads
            ]

        for number, (block, first, names) in enumerate(panels):
            current = lines(number)
            if len(loads) <= 2 and self._has_room:  # The next panel's loads start now too.
                lines(min(number + 1, len(panels) - 1))
            for load, words in zip(loads, current, strict=True):
                m.synchronise("warp")
                m.store(None, _STAGED.address(self._staging, row, column * 2), 16, words)
                m.synchronise("warp")
                pairs = join(m.load_matrices(self._matrix_rows(m), False), 1)
                scope.bind(**names).provide(load, pairs.reshaped(8, 2, 1))
            for store in stores:
                memory = Memory(self._first_output + store.buffer, store.value.dtype.itemsize)
                panel = scope.bind(**names)
                if has_lines(self._plan, store):
                    self._store_lines(panel, store, memory, block, first)
                else:
                    at, mask = panel(store.address), panel.mask(store.guard)
                    scope.machine.store(memory, at, memory.itemsize, [panel(store.value)], mask)

    def _on_lines(self, scope: Scope, block: int, row: Reg, column: Reg) -> Scope:
        """A scope in which the thread is at `row` of its warp's 16, and at `column` of the tile."""
        i = self._top + scope.machine.thread // 32 * 16 + row + 64 * block
        return scope.bind(i=i, j=column, along=("", 0))

    def _matrix_rows(self, m: Machine) -> Reg:
        lane = m.thread % 32
        return _STAGED.address(
            self._staging, lane % 16, lane // 16 * 16 + static(range(0, _LINE, 32))
        )

    def _store_lines(
        self, scope: Scope, store: Store, memory: Memory, block: int, first: int
    ) -> None:
        """Passes each warp's 16 rows through shared memory, so that neighbours store neighbours."""
        m, size, layout = scope.machine, memory.itemsize, _STAGED
        columns, lane = _LINE // size, m.thread % 32
        extent = self._plan.config.block_n
        count = next(
            n
            for n in (8, 4, 2, 1)
            if n * size <= 16 and contiguous(store.address, store.guard, "j", extent, n)
        )
        across = min(columns // count, 32)  # Threads on one row.
        row = lane // across + static(range(0, 16, 32 // across))
        column = lane % across * count + static(range(0, columns, across * count), 1)
        value = scope.pair(store.value) if size == 2 else scope(store.value)
        value = value.spread((self._width // 8, 2, size // 2))
        for start in range(0, self._width, columns):
            line = value.take(0, start // 8, columns // 8)
            m.synchronise("warp")
            if size == 2:
                at = self._matrix_rows(m)
                m.store_matrices(at, [line.reshaped(4, 4, 1).take(1, i) for i in range(4)])
            else:
                own = (
                    lane // 4 + static([0, 8], 1),
                    fragments.columns(m, 0, columns).take(2, 0) * size,
                )
                m.store(
                    None, layout.address(self._staging, *own), 8, [line.take(2, 0), line.take(2, 1)]
                )
            m.synchronise("warp")
            words = m.load(None, layout.address(self._staging, row, column * size), count * size)
            lines = self._on_lines(scope, block, row, column + (first + start))
            m.store(memory, lines(store.address), count * size, words, lines.mask(store.guard))
