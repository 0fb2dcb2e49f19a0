"""The producer: the warpgroup that fills the ring with tiles."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from analysis.ir.index import Index, substitute
from pallas_kernels.mosaic.machine.instructions import WARPGROUP, Machine, Memory, Reg, static
from pallas_kernels.mosaic.plan.routes import Stretch
from pallas_kernels.mosaic.plan.tiles import Box, Layout, Tile
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.mosaic.roles.pipeline import Ring, k_loop
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.program import Loop, Statement
from pallas_kernels.tiling.schedule import LANES


def _lowered[T](roots: T) -> T:
    return Numerics(roots).indices(roots)


def _cells(m: Machine, tile: Tile) -> dict[str, Any]:
    """Deals a tile's 16-byte cells to the threads, a row of a chunk to neighbouring ones."""
    layout, across = tile.layout, tile.layout.swizzle // 16
    chunks = static(range(0, layout.width, layout.swizzle), 1) // tile.itemsize
    row = m.thread // across + static(range(0, layout.rows, WARPGROUP // across))
    return {
        # Threads that are left over copy a cell a second time.
        "row": row % layout.rows if layout.chunk % (16 * WARPGROUP) else row,
        "column": m.thread % across * (16 // tile.itemsize) + chunks,
    }


class _Stage:
    """An empty stage of the ring, to be filled for `consumer`."""

    def __init__(self, ring: Ring, slot: Reg, consumer: Reg) -> None:
        self._machine, self._plan = ring.machine, ring.plan
        self.address, self._full = ring.stage(slot), ring.full(slot, consumer)

    @contextlib.contextmanager
    def filling(self, fetched: Iterable[Layout]) -> Iterator[None]:
        """The stage is full once `fetched`, and what the threads copy meanwhile, have landed."""
        if self._plan.fences_refills:
            self._machine.fence_proxies()
        self._machine.expect(self._full, sum(layout.rows * layout.width for layout in fetched))
        yield
        if self._plan.copies:
            self._machine.arrive_after_copies(self._full)

    def fetch(
        self, scope: Scope, array: int, box: Box, layout: Layout, first: int = 0, both: bool = False
    ) -> None:
        """Has TMA fill `layout` from column `first` of a box. With `both`, in both blocks."""
        plan = self._plan
        row, column = scope(box.corner // box.stride), scope(box.corner % box.stride)
        view = plan.first_view + plan.views.index((array, box.stride))
        width = layout.swizzle // formats.memory_type(plan.fusion.inputs[array].dtype).itemsize
        shape, both = (layout.rows, width), both and layout.rows % 16 == 0
        for chunk in range(layout.width // layout.swizzle):
            to = self.address + layout.offset + chunk * layout.chunk
            at = row, column + (first + chunk * width)
            self._machine.fetch(to, view, at, shape, self._full, both)


class _Loader:
    """Loads the tiles of one k loop."""

    def __init__(self, ring: Ring, stretch: Stretch) -> None:
        self._ring, self._stretch = ring, stretch
        tiles = stretch.tiles
        self._copied = {n for n, tile in enumerate(tiles) if not tile.box}
        # In the last step of a k that TMA cannot end, the threads take over and write the zeros.
        self._tails = {n for n in stretch.zeroed if (box := tiles[n].box) and not box.zero_tail}
        self._cells = {
            n: _cells(ring.machine, tiles[n]) for n in sorted(self._copied | self._tails)
        }

    def run(self, scope: Scope, consumer: Reg, place: list[Reg]) -> list[Reg]:
        tiles = self._stretch.tiles
        uses = [(_lowered(tiles[n].address), self._cells[n]) for n in sorted(self._copied)]
        uses += [(_lowered(tile.box.corner), {}) for tile in tiles if tile.box]
        return k_loop(scope, self._stretch.k, uses, place, functools.partial(self._step, consumer))

    def _step(self, consumer: Reg, scope: Scope, number: Reg, place: list[Reg]) -> list[Reg]:
        ring, m, (slot, parities) = self._ring, scope.machine, place
        parities = ring.wait(ring.empty(slot), slot, parities)
        load = functools.partial(self._load, scope, _Stage(ring, slot, consumer))
        if self._tails:
            last = Index.of(ring.plan.config.block_k - 1)
            whole = substitute(self._stretch.k.valid["k"], {"lane": last})
            is_whole = scope(whole)
            m.when(is_whole, lambda: load(self._copied))
            m.when(is_whole ^ True, lambda: load(self._copied | self._tails))
        else:
            load(self._copied)
        return [ring.after(slot), parities]

    def _load(self, scope: Scope, stage: _Stage, copied: Collection[int]) -> None:
        scope, tiles, cluster = scope.nested(), self._stretch.tiles, self._ring.plan.config.cluster
        fetched = [tile for number, tile in enumerate(tiles) if number not in copied]
        with stage.filling(tile.layout for tile in fetched):
            for tile in fetched:
                assert tile.box is not None
                box = dataclasses.replace(tile.box, corner=_lowered(tile.box.corner))
                both = bool(cluster) and LANES[cluster] not in tile.lanes
                stage.fetch(scope, tile.array, box, tile.layout, both=both)
            for number in sorted(copied):
                self._copy(scope.bind(**self._cells[number]), tiles[number], stage.address)

    def _copy(self, scope: Scope, tile: Tile, stage: Reg) -> None:
        row, layout = scope.names["row"], tile.layout
        address, guard = _lowered((tile.address, tile.guard))
        to = layout.address(stage, row, scope.names["column"] * tile.itemsize)
        memory = Memory(tile.array, tile.itemsize)
        # L2 serves a line to one reader at a time, and every core wants a broadcast's few lines.
        scope.machine.copy(to, memory, scope(address), scope.mask(guard), cached=tile.is_broadcast)


def _close(ring: Ring, scope: Scope, consumer: Reg, place: list[Reg]) -> list[Reg]:
    """Loads what a tile's epilogue reads."""
    slot, parities = place
    for step in ring.plan.closing:
        parities = ring.wait(ring.empty(slot), slot, parities)
        stage = _Stage(ring, slot, consumer)
        with stage.filling(step.values()):
            for (load, first), layout in step.items():
                stage.fetch(scope, load.array, ring.plan.brought[load], layout, first)
        slot = ring.after(slot)
    return [slot, parities]


def produce(ring: Ring, scope: Scope) -> None:
    """Loads every step of every tile of this block, in the order that the consumers want them."""
    m, plan = ring.machine, ring.plan
    loaders = {loop: _Loader(ring, stretch) for loop, stretch in plan.stretch_of.items()}

    def follow(body: Sequence[Statement], at: Scope, consumer: Reg, place: list[Reg]) -> list[Reg]:
        """Of a tile program, the producer interprets only the loops, for their loads."""
        for loop in (statement for statement in body if isinstance(statement, Loop)):
            if loop.stretch:
                place = loaders[loop].run(at, consumer, place)
            else:
                place = m.loop(at(loop.count), place, functools.partial(step, loop, at, consumer))
        return place

    def step(loop: Loop, at: Scope, consumer: Reg, number: Reg, place: list[Reg]) -> list[Reg]:
        return follow(loop.body, at.nested(**{loop.counter: number}), consumer, place)

    def turn(number: Reg, place: list[Reg]) -> list[Reg]:
        tile, consumer = ring.tile(scope, number), number & 1
        return _close(ring, tile, consumer, follow(plan.program.body, tile, consumer, place))

    def work() -> None:
        _, parities = m.loop(ring.turns(scope), [m.constant(0)] * 2, turn)
        # A block must outlive the other block's arrivals at its barriers.
        for slot in map(m.constant, range(plan.stages if plan.blocks > 1 or plan.copies else 0)):
            ring.wait(ring.empty(slot), slot, parities)

    m.when(m.thread.op("setp.lt.u32", WARPGROUP if plan.copies else 32), work)
