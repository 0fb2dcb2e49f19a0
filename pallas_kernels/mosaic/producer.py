"""The producer: the warpgroup that fills the ring with tiles."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from analysis.index import Index, substitute
from pallas_kernels.mosaic.evaluate import Scope
from pallas_kernels.mosaic.machine import WARPGROUP, Machine, Memory, Reg, static
from pallas_kernels.mosaic.pipeline import Ring, k_loop
from pallas_kernels.mosaic.plan import Stretch
from pallas_kernels.mosaic.tiles import Tile
from pallas_kernels.numerics import Numerics
from pallas_kernels.schedule import LANES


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


class _Loader:
    """Loads the tiles of one k loop."""

    def __init__(self, ring: Ring, stretch: Stretch, first_view: int) -> None:
        self._ring, self._stretch, self._first_view = ring, stretch, first_view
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
        load = functools.partial(self._load, scope, ring.stage(slot), ring.full(slot, consumer))
        if self._tails:
            last = Index.of(ring.plan.config.block_k - 1)
            whole = substitute(self._stretch.k.valid["k"], {"lane": last})
            is_whole = scope(whole)
            m.when(is_whole, lambda: load(self._copied))
            m.when(is_whole ^ True, lambda: load(self._copied | self._tails))
        else:
            load(self._copied)
        return [ring.after(slot), parities]

    def _load(self, scope: Scope, stage: Reg, full: Reg, copied: Collection[int]) -> None:
        m, scope, tiles = scope.machine, scope.nested(), self._stretch.tiles
        fetched = [tile for number, tile in enumerate(tiles) if number not in copied]
        m.expect(full, sum(tile.layout.rows * tile.layout.width for tile in fetched))
        for tile in fetched:
            self._fetch(scope, tile, stage, full)
        for number in sorted(copied):
            self._copy(scope.bind(**self._cells[number]), tiles[number], stage)
        if self._ring.plan.copies:
            m.arrive_after_copies(full)

    def _fetch(self, scope: Scope, tile: Tile, stage: Reg, full: Reg) -> None:
        plan, layout, box = self._ring.plan, tile.layout, tile.box
        assert box is not None
        corner = _lowered(box.corner)
        row, column = scope(corner // box.stride), scope(corner % box.stride)
        view = self._first_view + plan.views.index((tile.array, box.stride))
        both = bool(plan.config.cluster) and LANES[plan.config.cluster] not in tile.lanes
        width = layout.swizzle // tile.itemsize
        for chunk in range(layout.width // layout.swizzle):
            to = stage + layout.offset + chunk * layout.chunk
            at = row, column + chunk * width
            scope.machine.fetch(
                to, view, at, (layout.rows, width), full, both and layout.rows % 16 == 0
            )

    def _copy(self, scope: Scope, tile: Tile, stage: Reg) -> None:
        row, layout = scope.names["row"], tile.layout
        address, guard = _lowered((tile.address, tile.guard))
        to = layout.address(stage, row, scope.names["column"] * tile.itemsize)
        scope.machine.copy(to, Memory(tile.array, tile.itemsize), scope(address), scope.mask(guard))


def produce(ring: Ring, scope: Scope, first_view: int) -> None:
    """Loads every step of every tile of this block, in the order that the consumers want them."""
    m, plan = ring.machine, ring.plan
    loaders = [_Loader(ring, stretch, first_view) for stretch in plan.stretches]

    def turn(number: Reg, place: list[Reg]) -> list[Reg]:
        tile = ring.tile(scope, number)

        def part(r: Reg, place: list[Reg]) -> list[Reg]:
            inner = tile.nested(r=r)
            return functools.reduce(
                lambda at, loader: loader.run(inner, number & 1, at), loaders, place
            )

        return m.loop(m.constant(plan.fusion.r), place, part)

    def work() -> None:
        _, parities = m.loop(ring.turns(scope), [m.constant(0)] * 2, turn)
        # A block must outlive the other block's arrivals at its barriers.
        for slot in map(m.constant, range(plan.stages if plan.blocks > 1 or plan.copies else 0)):
            ring.wait(ring.empty(slot), slot, parities)

    m.when(m.thread.op("setp.lt.u32", WARPGROUP if plan.copies else 32), work)
