"""Which tile of rows a block of a chain computes, and which tiles of columns it visits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from analysis.dtypes import I32
from analysis.ir.chain import Chain, is_short
from analysis.ir.gemm import Array
from analysis.ir.guard import ALWAYS, Guard, where, within
from analysis.ir.index import ZERO, Index, Read, Var, coordinate, flatten, unflatten
from analysis.ir.nodes import Load
from analysis.ir.terms import Term, rewrite
from pallas_kernels.chains import skipping
from pallas_kernels.chains.skipping import TileTable
from pallas_kernels.config import ChainConfig
from pallas_kernels.tiling.program import Bind
from pallas_kernels.tiling.schedule import ceil_div, choose

# Entries of the batch run together if their columns' operands take at most this much of L2.
_SECTION_BYTES = 24 << 20
# To load the operands of a tile's rows takes about as long as to sweep this many columns.
_LOADING_COLUMNS = 128


def _imbalance(batch: int, rows: int, members: int, blocks: int) -> float:
    """The busiest block's work over the mean, if a row's work falls evenly with its rank."""
    work = np.tile(np.arange(rows, 0, -1).repeat(members), (batch // members, 1))
    work[-2::-2] = work[-2::-2, ::-1]
    turns = np.pad(work.ravel(), (0, -work.size % blocks)).reshape(-1, blocks)
    totals = turns[::2].sum(0) + turns[1::2].sum(0)[::-1]
    return totals.max() / totals.mean()


def _members(batch: int, rows: int, fitting: int, blocks: int) -> int:
    """The entries of a section: the `fitting` that L2 holds, or more to even out the blocks."""
    divisors = [count for count in range(1, min(batch, 1024) + 1) if batch % count == 0]
    least = max(count for count in divisors if count <= max(fitting, 1))
    if not blocks or batch * rows > 64 * blocks:
        return least
    uneven = {n: _imbalance(batch, rows, n, blocks) for n in divisors if n >= least}
    return next(count for count in uneven if uneven[count] <= 1.02 * min(uneven.values()))


def looped_digits(chain: Chain, config: ChainConfig, blocks: int) -> dict[str, int]:
    """The digits of the batch that one tile goes through, as its rows' operands stay the same.

    Loading those can take longer than a sweep over few columns does.
    """
    if chain.keeps_n or config.split > 1 or any(total.op != "add" for total in chain.totals):
        return {}
    varying = frozenset().union(*(inner.lhs.names for inner in chain.inners))
    digits = {name: size for name, size in chain.batch_digits.items() if name not in varying}

    def duration(entries: int) -> int:
        """The busiest block's time, in columns, if a tile goes through so many entries."""
        tiles = chain.b // entries * ceil_div(chain.m, config.block_m)
        return ceil_div(tiles, blocks) * (entries * chain.r * chain.n + _LOADING_COLUMNS)

    return digits if blocks and duration(math.prod(digits.values())) < duration(1) else {}


@dataclasses.dataclass(frozen=True)
class Visits:
    """A loop over tiles of columns: how many, and which one at each `step`."""

    count: Index
    tile: Index


class ChainSchedule:
    """Cuts a chain's coordinates into tiles. A short axis is one lane, of the same name.

    Attributes:
        lanes: the extent of each lane.
        looped: the digits of the batch that are loops inside a tile.
        binds: the integers that say which tile this is.
    """

    def __init__(
        self,
        chain: Chain,
        config: ChainConfig,
        table: TileTable | None,
        lane_extent: Callable[[int], int],
        blocks: int,
    ) -> None:
        """`blocks` is the size of a persistent grid, or zero."""
        self._chain, self._config, self._table, self._blocks = chain, config, table, blocks
        self.looped = {} if table else looped_digits(chain, config, blocks)
        self._entries = chain.b // math.prod(self.looped.values())
        short = {name: lane_extent(n) for name, n in chain.extents.items() if is_short(name)}
        self.lanes = {"i": config.block_m, "j": config.block_n, **short}
        self.counts = {
            "m": ceil_div(chain.m, config.block_m),
            "n": ceil_div(chain.n, config.block_n),
        }
        self._at = {name: coordinate(name, extent) for name, extent in short.items()}
        for axis, lane in ("mi", "nj"):
            start = coordinate(f"tile_{axis}", self.counts[axis]) * self.lanes[lane]
            self._at[axis] = start + coordinate(lane, self.lanes[lane])
        self.valid = {a: where([chain.extents[a] - 1 - at]) for a, at in self._at.items()}
        self._shares = self.counts["n"] if chain.keeps_n else config.split
        self.tiles = self._entries * self.counts["m"] * self._shares
        self.binds: list[Bind] = []

    def tiled[T](self, roots: T, arrays: Sequence[Array], padded: Mapping[int, str]) -> T:
        """Terms of the chain's coordinates as terms of a tile's, with loads that stay in bounds.

        `padded` gives, for some arrays, an axis that has room for whole tiles.
        """

        def rule(term: Term) -> Term | None:
            if isinstance(term, Var):
                return self._at.get(term.name)
            if not isinstance(term, Load):
                return None
            address, guard = rewrite(term.address, rule), ALWAYS
            for name in term.address.names & self.valid.keys() - {padded.get(term.array)}:
                guard &= self.valid[name]
            lo, hi = term.address.bounds
            if lo < 0 or hi >= arrays[term.array].size:
                guard &= within(address, 0, arrays[term.array].size)
            return Load(term.dtype, term.array, address, guard)

        return rewrite(roots, rule)

    def inside(self, names: frozenset[str]) -> Guard:
        """The guard that keeps those of `names` that are cut into tiles within their extents."""
        return where(c for name in names & self.valid.keys() for c in self.valid[name].conditions)

    def _bind(self, name: str, value: Index, extent: int) -> Index:
        if extent > 1:
            self.binds.append(Bind(name, value))
        return coordinate(name, extent)

    def place(self, shared: Sequence[str], streamed_bytes: int, table: int) -> None:
        """Binds the tile's coordinates. The columns' operands do not vary with digits in `shared`.

        Where rows differ in their work, a section of the batch goes through them together, by rank.
        Sections go up and down in turn, so that tiles which run at one time are about as long.
        """
        chain, rows, entries = self._chain, self.counts["m"], self._entries
        placed = (digit for digit in chain.batch_digits.items() if digit[0] not in self.looped)
        digits = dict(sorted(placed, key=lambda digit: digit[0] in shared))
        is_ranked = self._table is not None and self._table.rows > 1
        fitting = _SECTION_BYTES * chain.b // max(streamed_bytes, 1)
        members = _members(entries, rows, fitting, self._blocks) if is_ranked else 1
        shape = (entries // members, rows, members, self._shares)
        section, rank, member, share = unflatten(coordinate("tile", self.tiles), shape)
        entry = self._bind("entry", section * members + member, entries)
        for name, digit in zip(digits, unflatten(entry, list(digits.values())), strict=True):
            self._bind(name, digit, digits[name])
        share = self._bind("tile_n" if chain.keeps_n else "share", share, self._shares)
        if self._table:
            if is_ranked:
                is_rising = where([(shape[0] - 1 - section) % 2 - 1])
                rank = self._bind("rank", choose(is_rising, rows - 1 - rank, rank, rows), rows)
            at = [coordinate(name, size) for name, size in self._table.digits.items()]
            array = self._table.array
            row = flatten([*at, rank if is_ranked else ZERO, share, ZERO], array.shape)
            self._row, self._number = self._bind("row", row, array.size), table
            rank = self._entry(skipping.TILE, rows - 1) if is_ranked else rank
        self._bind("tile_m", rank, rows)

    def _entry(self, place: Index | int, greatest: int) -> Index:
        return Index.of(Read(Load(I32, self._number, self._row + place, ALWAYS), 0, greatest))

    def visits(self, retries: bool) -> tuple[Visits, Visits]:
        """The edge tiles and the interior ones. On a second attempt every tile is an edge."""
        count = self.counts["n"]
        step, is_second = coordinate("step", count), where([coordinate("attempt", 1 + retries) - 1])
        if self._table:
            edge, interior, every = (
                self._entry(field, count)
                for field in (skipping.EDGE, skipping.INTERIOR, skipping.EVERY)
            )
        else:
            tail = int(self.valid["n"] is not ALWAYS)
            edge, interior, every = map(Index.of, (tail, count - tail, count))
        if retries:
            edge = choose(is_second, every, edge, count + 1)
            interior = choose(is_second, ZERO, interior, count + 1)
        if edge.terms:
            edge, interior = (
                self._bind(name, value, count + 1)
                for name, value in (("edges", edge), ("interiors", interior))
            )
        if not self._table:
            return Visits(edge, count - 1 - step), Visits(interior, step)
        first, later = (self._entry(skipping.HEADER + at, count - 1) for at in (step, step + edge))
        return Visits(edge, first), Visits(interior, later)
