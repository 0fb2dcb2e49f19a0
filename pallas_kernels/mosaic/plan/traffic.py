"""Decides how an epilogue's tiles travel between memory and registers.

A thread holds two adjacent columns of every eight, so by itself it touches a sliver of each line of
memory, and waits for each load. There are two better ways:

- Rows that are runs in memory pass through the warp's staging, and move as whole lines.
- A tile that is a box of a matrix follows the k loop through the ring, and is there when it ends.
"""

from __future__ import annotations

from collections.abc import Sequence

from analysis.ir.gemm import Array
from analysis.ir.index import ZERO, Index, coordinate, substitute
from analysis.ir.nodes import Load
from analysis.ir.terms import find
from pallas_kernels.config import MosaicConfig
from pallas_kernels.mosaic.plan.tiles import Box, Layout, box_of, contiguous
from pallas_kernels.tiling.outputs import Outputs
from pallas_kernels.tiling.program import Reduce, Store, branches
from pallas_kernels.tiling.tiler import lanes_of

LINE = 128  # Bytes.
STAGING = Layout(0, 16, LINE)  # Where a warp keeps one line of each of its rows.
PANEL = 64  # Columns: a line of 16-bit elements.
# The bytes that a consumer asks L2 for ahead of its use. With much more from every SM, those lines
# and the operands evict each other.
PREFETCHED = 32 << 10

# Where a stage holds panels, each known by its load and its first column.
type Step = dict[tuple[Load, int], Layout]


def runs(address: Index, columns: int, lane: str = "j") -> bool:
    """Whether each 8 columns are adjacent in memory."""
    element = coordinate("element", 8)
    address = substitute(address, {lane: coordinate(lane, columns // 8) * 8 + element})
    return "element" not in (address - element).names


def _box(load: Load, array: Array, config: MosaicConfig) -> Box | None:
    """The box of a tiled `load`, if no element that is wanted lies outside its matrix."""
    row, column = coordinate("i", config.block_m), coordinate("j", config.block_n)
    box = box_of(load.address, row, column, load.dtype.itemsize)
    if box is None or box.corner.bounds[0] < 0 or array.size % box.stride:
        return None
    room = box.stride - 1 - box.corner % box.stride - column
    inside = any((room - least).bounds[0] >= 0 for least in (ZERO, *load.guard.conditions))
    return box if inside else None


class Traffic:
    """The loads and stores of `outputs`. Both ways need rows that are dealt to threads `in_order`.

    Attributes:
        width: the columns that the epilogue computes at a time.
        line_loads, line_stores: those that can pass through the staging.
        boxes: the loads that the ring could bring.
        overwritten: the loads of arrays whose buffers are outputs too.
    """

    def __init__(self, outputs: Outputs, config: MosaicConfig, in_order: bool) -> None:
        self._config, columns = config, config.block_n
        stores = [store for branch in branches(outputs.stores).values() for store in branch]
        whole = any(node.lane == "j" for node in find((stores, [*outputs.summed.values()]), Reduce))
        loads = find([store.value for store in stores], Load)
        self.overwritten = [load for load in loads if load.array in outputs.aliases.values()]
        # Those are all in registers at once. Half a panel of 32-bit results is still a line.
        is_crowded = len(self.overwritten) > 1 and all(s.value.dtype.itemsize == 4 for s in stores)
        self.width = columns if whole or columns % PANEL else PANEL // 2 if is_crowded else PANEL

        def is_tile(load: Load) -> bool:
            size = load.dtype.itemsize
            plain = size > 1 and len(lanes_of(load)) == 2 and "accumulator" not in load.names
            return plain and contiguous(load.address, load.guard, "j", columns, 16 // size)

        def has_lines(store: Store) -> bool:
            size = store.value.dtype.itemsize
            terms = (*(atom for atom, _ in store.address.terms), *store.guard.conditions)
            if store.adds and any(len(lanes_of(term)) > 1 for term in terms):
                return False  # Rows are merged by their keys, so those must not vary along a row.
            return size > 1 and columns * size % LINE == 0 and runs(store.address, columns)

        tiles = list(filter(is_tile, loads)) if in_order and self.width % PANEL == 0 else []
        self.line_loads = [load for load in tiles if load.dtype.itemsize == 2]
        self.line_stores = list(filter(has_lines, stores)) if in_order else []
        # TMA's view would be a second argument for one buffer, and XLA would copy it.
        constant = (load for load in tiles if load not in self.overwritten)
        self.boxes = {x: box for x in constant if (box := _box(x, outputs.inputs[x.array], config))}

    def closing_steps(self, stage: int, most: int) -> list[Step]:
        """Up to `most` steps of `stage` bytes, which bring each box that they have room for."""
        steps: list[Step] = []
        for load in self.boxes:
            more = self._with(load, steps, stage)
            if len(more) <= most and all(x.end <= stage for step in more for x in step.values()):
                steps = more
        return steps

    def _with(self, load: Load, steps: Sequence[Step], stage: int) -> list[Step]:
        steps = [dict(step) for step in steps] or [{}]
        shape = self._config.block_m, PANEL * load.dtype.itemsize
        for first in range(0, self._config.block_n, PANEL):
            layout = Layout(max((x.end for x in steps[-1].values()), default=0), *shape)
            if layout.end <= stage:
                steps[-1][load, first] = layout
            else:
                steps.append({(load, first): Layout(0, *shape)})
        return steps
