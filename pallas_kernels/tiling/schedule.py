"""Schedulers: which tile a block computes, and over which stretch of k.

A schedule is a list of named integers, each an index map of the block's `tile` number and of those
before it, and the product's coordinates in terms of them and of the lanes `i` and `j`. Dense,
split-k and grouped products differ only here, and both emitters evaluate the same maps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax

from analysis.dtypes import I32
from analysis.ir.gemm import Array, GemmFusion
from analysis.ir.guard import ALWAYS, Guard, where, within
from analysis.ir.index import ZERO, Index, Read, coordinate, unflatten
from analysis.ir.nodes import Load, Position, holding, select
from analysis.program.extents import offsets_from_extents
from pallas_kernels.config import Config
from pallas_kernels.tiling.split_k import SPLIT
from pallas_kernels.tiling.tile_table import tile_table

LANES = {"m": "i", "n": "j"}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def choose(guard: Guard, then: Index, otherwise: Index, extent: int) -> Index:
    chosen = select(holding(guard), Position(I32, then), Position(I32, otherwise))
    return Index.of(Read(chosen, 0, extent - 1))


@dataclasses.dataclass(frozen=True)
class KRange:
    """The k of step 0 and the end of k, and the steps that a block takes: `count` from `first`."""

    start: Index
    stop: Index
    first: Index
    count: Index
    typical_count: float


class Schedule:
    """The tiles of `fusion`. With `paired` "m" or "n", a tile is two blocks, told apart by `peer`.

    Attributes:
        tiles: how many there are, or for ragged rows how many there can be.
        busy: how many of them have work, which may depend on data.
        names: the named integers, in order.
        at, valid: the coordinates, and for m and n the guard that keeps them in the product.
        table: for a ragged product, the type of the extra input that `make_table` computes.
    """

    def __init__(self, fusion: GemmFusion, config: Config, paired: str = "") -> None:
        self.fusion, self.config = fusion, config
        self.names: list[tuple[str, Index]] = []
        self.table: Array | None = None
        partition = fusion.partition
        self._ragged = partition.axis if partition else None
        self._block = {"m": config.block_m, "n": config.block_n}
        extents = fusion.extents
        span = {a: size * (2 if a == paired else 1) for a, size in self._block.items()}
        counts = {a: ceil_div(extents[a], span[a]) for a in "mn"}
        major, minor = "nm" if self._ragged == "n" else "mn"
        band = min(config.band, counts[major])
        if self._ragged == major:
            # Each component, and the rows before and after them all, may end in a partial tile.
            most = min(counts[major] + extents["g"] + 1, extents[major])
            counts[major] = ceil_div(most, band) * band
        groups = extents["g"] if self._ragged == "k" else 1
        shape = (fusion.b, groups, config.split_k, counts["m"] * counts["n"])
        self.tiles = shape[0] * shape[1] * shape[2] * shape[3]
        self.busy = Index.of(self.tiles)

        b, g, split, place = unflatten(coordinate("tile", self.tiles), shape)
        self.at = {"b": self._name("b", b, fusion.b), "g": self._name("g", g, groups)}
        self._split = self._name(SPLIT, split, config.split_k)
        places = _banded(self._name("place", place, shape[3]), counts[major], counts[minor], band)
        self.valid: dict[str, Guard] = {}
        for axis, number in zip((major, minor), places, strict=True):
            number = self._name(f"tile_{axis}", number, counts[axis])
            peer = coordinate("peer", span[axis] // self._block[axis]) * self._block[axis]
            lane = peer + coordinate(LANES[axis], self._block[axis])
            if axis == self._ragged:
                self._span = span[axis]
                start, stop = self._grouped(number, counts[axis])
                if fusion.b == 1 and config.split_k == 1:
                    bands = (self._entry(Index.of(3), counts[axis]) + band - 1) // band
                    self.busy = bands * band * counts[minor]
            else:
                start, stop = number * span[axis], Index.of(extents[axis])
            self.at[axis] = start + lane
            self.valid[axis] = where([stop - 1 - start - lane])
        self._k_range: tuple[Index, Index] | None = None
        if partition and self._ragged == "k":
            rows = fusion.inputs[partition.array].shape[:-1]
            self.table = Array((*rows, groups + 1), I32)
            entry = partition.row * (groups + 1) + self.at["g"]
            self._k_range = (
                self._name("k_start", self._entry(entry, fusion.k), fusion.k + 1),
                self._name("k_stop", self._entry(entry + 1, fusion.k), fusion.k + 1),
            )

    def _name(self, name: str, value: Index, extent: int) -> Index:
        if extent > 1:
            self.names.append((name, value))
        return coordinate(name, extent)

    def _entry(self, address: Index, greatest: int) -> Index:
        return Index.of(Read(Load(I32, len(self.fusion.inputs), address, ALWAYS), 0, greatest))

    def _grouped(self, slot: Index, slots: int) -> tuple[Index, Index]:
        """Looks a tile up in the table: its component, and its first and last row."""
        partition = self.fusion.partition
        assert partition is not None
        groups, rows = partition.groups, self.fusion.extents[partition.axis]
        self.table = Array((*self.fusion.inputs[partition.array].shape[:-1], slots, 4), I32)
        entry = (partition.row * slots + slot) * 4
        # One more than the component, or zero for rows that belong to none.
        owner = self._name("owner", self._entry(entry, groups), groups + 1)
        self._owned = Index.of(Read(Position(I32, owner), 0, 1))
        self.at["g"] = self._name(
            "g", Index.of(Read(Position(I32, owner - 1), 0, groups - 1)), groups
        )
        start = self._name("start", self._entry(entry + 1, rows), rows + 1)
        return start, self._name("stop", self._entry(entry + 2, rows), rows + 1)

    def k_range(self, extent: int) -> KRange:
        """This block's part of a loop over `extent` values of k."""
        block_k, splits = self.config.block_k, self.config.split_k
        steps = ceil_div(extent, block_k)
        if self._k_range:
            start, stop = self._k_range
            padded = Read(Position(I32, stop - start + block_k - 1), 0, extent + block_k - 1)
            # An average component, whose last step is half empty.
            typical = steps / self.fusion.extents["g"] / splits + 0.5
            return KRange(start, stop, *self._share(Index.of(padded) // block_k), typical)
        first, last = ((self._split + n) * steps // splits for n in (0, 1))
        count = last - first
        if self._ragged:
            count = choose(where([self._owned - 1]), count, ZERO, steps + 1)
        return KRange(ZERO, Index.of(extent), first, count, ceil_div(steps, splits))

    def _share(self, steps: Index) -> tuple[Index, Index]:
        """This block's first step and its count, of a number of steps that is data."""
        splits, most = self.config.split_k, steps.bounds[1]
        if splits == 1:
            return ZERO, steps
        first, last = (
            Index.of(Read(Position(I32, self._split + n) * Position(I32, steps), 0, splits * most))
            // splits
            for n in (0, 1)
        )
        return first, Index.of(Read(Position(I32, last - first), 0, most))

    def make_table(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The extra input, if there is one. It is computed on the device, so nothing waits."""
        partition = self.fusion.partition
        if partition is None or self.table is None:
            return []
        given, cumulative = inputs[partition.array], partition.cumulative
        if partition.axis == "k":
            return [given if cumulative else offsets_from_extents(given, self.fusion.k)]
        rows, slots = self.fusion.extents[partition.axis], self.table.shape[-2]
        tables = jax.vmap(lambda row: tile_table(row, cumulative, rows, self._span, slots))
        return [tables(given.reshape(-1, given.shape[-1])).reshape(self.table.shape)]


def _banded(place: Index, majors: int, minors: int, band: int) -> tuple[Index, Index]:
    """Tiles in bands: all of `band` major tiles for one minor tile, then for the next."""
    number, within_band = place // (band * minors), place % (band * minors)
    major, minor = number * band + within_band % band, within_band // band
    if not (last := majors % band):
        return major, minor
    whole = within(number, 0, majors // band)
    return (
        choose(whole, major, number * band + within_band % last, majors),
        choose(whole, minor, within_band // last, minors),
    )
