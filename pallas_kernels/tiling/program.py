"""The tile program: all that a thread block does for one tile, as a value.

A program is a list of statements on tiles in registers. A tile's rows run along the lane `i`, and
its columns along one other lane. Triton's emitter, Mosaic's roles, the listing and the cost
model each interpret the statements, and none has a loop nest of its own.

    Bind      names an integer that is the same for the whole tile
    Assign    gives a register a new value
    Contract  multiplies two tiles on the tensor cores
    Sum       adds a tile's rows, along k, to a value of each row
    Loop      repeats statements, and carries the registers that they assign
    Store     writes a tile to memory, or adds it to what is there
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from analysis.dtypes import F32
from analysis.ir.gemm import Array
from analysis.ir.guard import NEVER, Guard
from analysis.ir.index import Index
from analysis.ir.nodes import Accumulator, Node
from pallas_kernels.tiling.tiler import KLoop, lanes_of


class Variable(Node):
    """A tile in registers, or with the one lane `i` a value for each row."""

    name: str
    lanes: tuple[str, ...]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({self.name, *self.lanes})


def row_sum(number: int) -> Variable:
    """Where a kernel keeps the fusion's `RowSum` of that number."""
    return Variable(F32, f"row_sum{number}", ("i",))


class Reduce(Node):
    """`op` over each run of `run` consecutive values of a lane, known to every lane of the run."""

    op: str
    value: Node
    lane: str
    run: int
    whole: bool  # The run is the whole tile, so the result does not vary with the lane.

    @functools.cached_property
    def names(self) -> frozenset[str]:
        lanes = {"i", self.lane} | lanes_of(self.value)
        names = self.value.names - {"accumulator"} | lanes
        return names - {self.lane} if self.whole else names


class Peer(Node):
    """A row's `value` in the other block of a cluster, which holds the other half of that row."""

    value: Node


type Register = Accumulator | Variable


@dataclasses.dataclass(frozen=True)
class Bind:
    name: str
    value: Index


@dataclasses.dataclass(frozen=True)
class Assign:
    target: Register
    value: Node


@dataclasses.dataclass(frozen=True)
class Contract:
    """Adds `lhs @ rhs` over the lane `depth` to `target`, or without `accumulate` replaces it."""

    target: Register
    lhs: Node
    rhs: Node
    depth: str = "lane"
    accumulate: bool = True


@dataclasses.dataclass(frozen=True)
class Sum:
    """Adds `term` over the lane along k to `target`."""

    target: Variable
    term: Node


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for `count` values of `counter`, from `first`.

    A loop over a `stretch` of k holds only contractions, and sums of rows. Their operands are still
    in the product's coordinates, as each back end has its own way to cut loads into tiles.
    """

    counter: str
    first: Index
    count: Index
    body: tuple[Statement, ...]
    stretch: KLoop | None = None

    @property
    def typical_count(self) -> float:
        """What `count` is likely to be, where it depends on the block or on data."""
        return self.stretch.typical_count if self.stretch else self.count.bounds[1]

    @property
    def assigned(self) -> list[Register]:
        """The registers that the body changes. The loop carries those that have a value already."""
        changes = (s for s in statements(self.body) if isinstance(s, Assign | Contract | Sum))
        return list(dict.fromkeys(statement.target for statement in changes))


@dataclasses.dataclass(frozen=True)
class Store:
    """Puts `value`, which has its memory type, in output number `buffer` where `guard` holds.

    One that `adds` does so atomically, to what is there.
    """

    buffer: int
    address: Index
    value: Node
    guard: Guard
    adds: bool = False


type Statement = Bind | Assign | Contract | Sum | Loop | Store


@dataclasses.dataclass(frozen=True)
class TileProgram:
    """What a block does for its `tile`, of which `busy` have work.

    Attributes:
        lanes: the extent of each lane.
        retry: if this holds in any row at the end, the tile is done again with `attempt` at 1.
        aliases: for each output that has the buffer of an input, that input. A block reads what it
            needs of those before it stores anything.
    """

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    lanes: Mapping[str, int]
    tiles: int
    busy: Index
    body: tuple[Statement, ...]
    retry: Node | None = None
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement in order, with those inside loops."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def executions(body: Sequence[Statement], times: float = 1) -> Iterator[tuple[Statement, float]]:
    """Each statement, with how often a typical block runs it."""
    for statement in body:
        yield statement, times
        if isinstance(statement, Loop):
            yield from executions(statement.body, times * statement.typical_count)


def branches(body: Sequence[Statement]) -> dict[Guard, list[Store]]:
    """The stores of `body`, under the part of their guards that is the same for a whole tile.

    A piece of the product that lies outside a tile is then not even computed.
    """
    found: dict[Guard, list[Store]] = {}
    for store in body:
        if isinstance(store, Store) and store.guard is not NEVER:
            uniform = Guard(tuple(c for c in store.guard.conditions if not lanes_of(c)))
            masked = Guard(tuple(c for c in store.guard.conditions if lanes_of(c)))
            found.setdefault(uniform, []).append(dataclasses.replace(store, guard=masked))
    return found
