"""A consumer's epilogue: computes each output from the accumulators, and stores it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from analysis.ir.guard import ALWAYS
from analysis.ir.nodes import Load, Node
from pallas_kernels.mosaic.machine.instructions import Memory, Reg, join, static
from pallas_kernels.mosaic.plan.routes import accumulators, global_loads
from pallas_kernels.mosaic.plan.tiles import Layout
from pallas_kernels.mosaic.plan.traffic import LINE, PANEL, PREFETCHED, runs
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.mosaic.roles.pipeline import Ring
from pallas_kernels.mosaic.roles.staging import Staging, read_panel
from pallas_kernels.tiling.program import Store
from pallas_kernels.tiling.tiler import lanes_of

_EARLY_REGISTERS = 32

# Where the ring holds the panel of a load that starts at a column: its layout, and its stage.
type _Arrived = dict[tuple[Load, int], tuple[Layout, Reg]]
# For each accumulator's number, and each row sum's name, its fragment of each block of 64 rows.
type Registers = dict[int | str, list[Reg]]


class Writeback:
    """Works on panels of 64 rows by up to 64 columns, so that few registers are live at once."""

    def __init__(self, ring: Ring, top: Reg, rows: Sequence[Reg]) -> None:
        m, plan = ring.machine, ring.plan
        self._ring, self._plan, self._top = ring, plan, top
        columns, self._width = plan.config.block_n, plan.traffic.width
        self._has_room = accumulators(plan.fusion, plan.config) <= 128
        panels = [
            (first, fragments.columns(m, first, self._width))
            for first in range(0, columns, self._width)
        ]
        self._panels = [
            (block, first, {"i": row, "j": lane, "along": ("j", columns)})
            for (block, row), (first, lane) in itertools.product(enumerate(rows), panels)
        ]
        self._prefetched = [
            load
            for load in global_loads([store.value for store in plan.outputs.stores])
            if len(lanes_of(load)) == 2 and runs(load.address, columns)
            if "accumulator" not in load.names and load not in plan.brought
        ]
        panel_bytes = 64 * self._width * sum(load.dtype.itemsize for load in self._prefetched)
        self._lead = max(PREFETCHED // max(panel_bytes, 1), 1)  # In panels.

    def _prefetch(self, scope: Scope, loads: Iterable[Load], number: int) -> None:
        """Asks L2 for the lines of a panel, with a thread for each row."""
        if number >= len(self._panels):
            return
        m, (block, first, _) = scope.machine, self._panels[number]
        for load in loads:
            size, is_asked = load.dtype.itemsize, m.thread.op("setp.lt.u32", 64)
            starts = m.constant(0) + static(range(first, first + self._width, LINE // size))
            lines = scope.bind(i=self._top + m.thread % 64 + 64 * block, j=starts, along=("", 0))
            mask = lines.mask(load.guard)
            at = lines(load.address)
            m.prefetch(Memory(load.array, size), at, is_asked & mask if mask else is_asked)

    def load_early(self, scope: Scope) -> None:
        """Starts loads now, so that the main loop hides their latency.

        Rows and columns go to registers while there is room, and the first panels of tiles that
        the ring does not bring go to L2.
        """
        plan = self._plan
        for number in range(min(self._lead, len(self._panels))):
            self._prefetch(scope, self._prefetched, number)
        rows, columns = plan.config.rows, plan.config.block_n
        budget = _EARLY_REGISTERS * self._has_room
        for load in global_loads([store.value for store in plan.outputs.stores]):
            lanes, size = lanes_of(load), load.dtype.itemsize
            if "accumulator" in load.names or load in plan.brought:
                continue
            cost = columns * size // 16 if "j" in lanes else rows // 32
            if len(lanes) < 2 and cost <= budget:
                budget -= cost
                for _, _, names in self._panels:
                    scope.bind(**names).words(load, early=True)

    def _scopes(self, registers: Registers) -> list[tuple[int, int, dict[str, Any]]]:
        def accumulator(block: int, first: int, number: int) -> Reg:
            return registers[number][block].take(0, first // 8, self._width // 8)

        def held(block: int, first: int) -> dict[str, Any]:
            rows = {name: x[block] for name, x in registers.items() if isinstance(name, str)}
            return rows | {"accumulator": functools.partial(accumulator, block, first)}

        return [(block, first, names | held(block, first)) for block, first, names in self._panels]

    def evaluate(self, scope: Scope, node: Node, registers: Registers) -> list[Reg]:
        """The whole tile of a value, for each block of 64 rows."""
        panels: dict[int, list[Reg]] = {}
        for block, _, names in self._scopes(registers):
            panel = scope.bind(**names)(node).spread((self._width // 8, 2, 2))
            panels.setdefault(block, []).append(panel)
        return [join(row, 0) for row in panels.values()]

    def run(self, scope: Scope, place: list[Reg], registers: Registers) -> list[Reg]:
        """Takes the tile's closing steps from the ring, and makes its stores."""
        ring, m, (slot, parities) = self._ring, scope.machine, place
        arrived: _Arrived = {}
        held = []
        for step in self._plan.closing:
            parities = ring.wait(ring.full(slot, m.warpgroup), slot, parities)
            arrived |= {panel: (layout, ring.stage(slot)) for panel, layout in step.items()}
            held.append(slot)
            slot = ring.after(slot)
        for guard, stores in self._plan.branches.items():
            work = functools.partial(self._store_all, scope, registers, stores, arrived)
            if guard is ALWAYS:
                work()
            else:
                m.when(scope(guard), work)
        for used in held:
            m.arrive(ring.empty(used))
        return [slot, parities]

    def _store_all(
        self, scope: Scope, registers: Registers, stores: Sequence[Store], arrived: _Arrived
    ) -> None:
        scope, plan = scope.nested(), self._plan
        m, panels = scope.machine, self._scopes(registers)
        top = self._top + m.thread // 32 * 16
        staging = Staging(m, plan.staging, top)
        loads = global_loads([store.value for store in stores])
        brought = [load for load in loads if load in plan.brought]
        own = [x for x in loads if x in plan.traffic.line_loads and x not in brought]

        def starts(first: int) -> range:
            """A panel that holds a statistic's whole rows is several lines wide."""
            return range(first, first + self._width, PANEL)

        @functools.cache
        def lines(number: int) -> dict[Load, list[list[Reg]]]:
            block, first, _ = panels[number]
            return {
                x: [staging.start_load(scope, x, block, at) for at in starts(first)] for x in own
            }

        for number, (block, first, names) in enumerate(panels):
            self._prefetch(scope, filter(loads.__contains__, self._prefetched), number + self._lead)
            panel, current = scope.bind(**names), lines(number)
            if len(own) * self._width <= 2 * PANEL and self._has_room:
                # The next panel's loads start now too.
                lines(min(number + 1, len(panels) - 1))
            for load in brought:
                parts = [read_panel(*arrived[load, at], top + 64 * block) for at in starts(first)]
                panel.provide(load, join(parts, 0))
            for load, words in current.items():
                panel.provide(load, join(list(map(staging.finish_load, words)), 0))
            for load in filter(loads.__contains__, plan.traffic.overwritten):
                panel.words(load)
            for store in stores:
                memory = Memory(plan.first_output + store.buffer, store.value.dtype.itemsize)
                if store in plan.traffic.line_stores and store.adds:
                    staging.add(panel, store, memory, first, self._width, block)
                elif store.adds:
                    value = panel(store.value).spread((self._width // 8, 2, 2))
                    at, mask = panel(store.address), panel.mask(store.guard)
                    m.add(memory, at, value, store.value.dtype, mask)
                elif store in plan.traffic.line_stores:
                    staging.store(panel, store, memory, names["along"], first, self._width, block)
                else:
                    at, mask = panel(store.address), panel.mask(store.guard)
                    m.store(memory, at, memory.itemsize, [panel(store.value)], mask)
