"""Plans shared memory for a chain: which loads come by TMA, how often, and into how many stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

from analysis import dtypes
from analysis.dtypes import F32
from analysis.ir.chain import Chain
from analysis.ir.guard import ALWAYS
from analysis.ir.index import coordinate
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import find, rewrite
from analysis.reasons import Refusal
from pallas_kernels.chains.program import ChainProgram
from pallas_kernels.config import ChainConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.chains.boxes import TensorBox, find_box
from pallas_kernels.mosaic.plan.routes import MAX_ELEMENTS, RESERVED
from pallas_kernels.mosaic.plan.tiles import Layout, TileLoad
from pallas_kernels.mosaic.plan.traffic import STAGING
from pallas_kernels.tiling.program import Bind, Contract, Loop, Statement, statements
from pallas_kernels.tiling.schedule import ceil_div


class HopperProgram(ChainProgram):
    """wgmma reads a right operand as TMA brings it. XLA first copies any other into such a form.

    An f32 left operand is in registers. The threads hold its columns in another order than TF32
    wgmma expects, so the right operand's copy is put in that order too.
    """

    def __init__(self, chain: Chain, config: ChainConfig, device: Device, rounds_f32: bool) -> None:
        self._rounds_f32 = rounds_f32
        super().__init__(chain, config, persistent_blocks=device.cores)

    def lane_extent(self, extent: int) -> int:
        return ceil_div(extent, 16) * 16

    def _is_box(self, node: Node, rank: int) -> bool:
        if not isinstance(node, Load) or node.array >= len(self.chain.inputs):
            return False
        box = find_box(self.tiled(node), self.chain.inputs[node.array], self.schedule.lanes)
        return box is not None and sum(map(bool, box.lanes)) == rank

    def _rounded(self, node: Node) -> Node:
        return node.apply("tf32") if node.dtype == F32 and self._rounds_f32 else node

    def left_operand(self, node: Node) -> Node:
        return self._rounded(node)

    def multiplies_in_place(self, load: Load) -> bool:
        return load.dtype != F32 and self._is_box(load, 2)

    def right_operand(self, node: Node, depth: str, across: str) -> Node:
        if node.dtype != F32 and self._is_box(node, 2):
            return node
        is_f32 = node.dtype == F32  # TF32 wgmma takes only operands whose rows run along the depth.
        rows, columns = (depth, across) if depth == "n" and not is_f32 else (across, depth)
        load = self.prepass.load(self._rounded(node), {rows: 1, columns: 8}, interleaved=is_f32)
        self.padded[load.array] = columns
        return load

    def reads_in_place(self, column: Node) -> bool:
        loads = find(column, Load)
        is_cast = len(loads) == 1 and column.children in ((loads[0],), loads[0].children)
        return is_cast and loads[0].dtype.itemsize > 1 and self._is_box(loads[0], 1)


@dataclasses.dataclass(eq=False)
class Feed:
    """A tile that TMA brings into a ring of `depth` stages, one `layout` after another.

    Attributes:
        loops: those at each of whose steps it is loaded. None stands for the tile's own body, and
            with no loop at all it is loaded once for the whole kernel.
        barriers: the number of its first barrier. Each stage has a `full` and an `empty` one.
    """

    number: int
    load: Load
    box: TensorBox
    layout: Layout
    loops: list[Loop | None] = dataclasses.field(default_factory=list)
    depth: int = 1
    barriers: int = 0

    @property
    def size(self) -> int:
        return self.layout.end - self.layout.offset


class FeedPlan:
    """Raises `Refusal` if the kernel cannot exist.

    Attributes:
        feeds: by the load that each stands for.
        rings: the sets of loops that load something. Feeds of one set share a count of steps.
        scratch, barriers, verdicts: where the warps' staging, the barriers, and the warps' words
            on a second attempt are.
    """

    def __init__(self, built: HopperProgram, device: Device) -> None:
        self.program, self.config = built.program, built.config
        self.consumers = self.config.block_m // 64
        if (
            max(array.size for array in (*self.program.inputs, *self.program.outputs))
            >= MAX_ELEMENTS
        ):
            raise Refusal("Mosaic kernels index with 32 bits")
        self._used = {s: find(s, Load) for s in statements(self.program.body)}
        self.feeds: dict[Load, Feed] = {}
        self._find_feeds(built.padded)
        self._place(self.program.body, None, {load for load in self.feeds if self._moves(load)})
        self._lay_out(device)
        self.rings = list(dict.fromkeys(tuple(x.loops) for x in self.feeds.values() if x.loops))
        self.views = list(dict.fromkeys((x.box.array, x.box.view) for x in self.feeds.values()))
        self.first_view = len(self.program.inputs)
        self.first_output = self.first_view + len(self.views)
        self.blocks = min(device.cores, self.program.tiles)
        self._in_tiles = {load: self._tile_load(feed) for load, feed in self.feeds.items()}

    def _find_feeds(self, padded: Container[int]) -> None:
        program = self.program
        for load in find(program.body, Load):
            box = find_box(load, program.inputs[load.array], program.lanes, load.array in padded)
            if box:
                self.feeds[load] = Feed(len(self.feeds), load, box, box.layout)
        for product in (s for s in statements(program.body) if isinstance(s, Contract)):
            direct = [product.rhs, *[product.lhs] * isinstance(product.lhs, Load)]
            if not all(operand in self.feeds for operand in direct):
                raise Refusal("TMA cannot load one of its operands")

    def _moves(self, load: Load) -> bool:
        return bool(load.address.names - self.program.lanes.keys())

    def _place(self, body: Sequence[Statement], loop: Loop | None, loads: set[Load]) -> None:
        """Gives each load to the outermost body in which its address stays the same."""
        loops = [statement for statement in body if isinstance(statement, Loop)]
        own = {load for statement in body for load in self._used[statement]} & loads
        for inner in loops:
            inside = list(statements([inner]))
            bound = {s.counter for s in inside if isinstance(s, Loop)}
            bound |= {s.name for s in inside if isinstance(s, Bind)}
            moving = {load for load in loads if load.names & bound}
            self._place(inner.body, inner, moving)
            own -= moving
        for load in own:
            self.feeds[load].loops.append(loop)

    def _lay_out(self, device: Device) -> None:
        feeds, stages = list(self.feeds.values()), self.config.stages
        staging = 4 * self.consumers * STAGING.end
        room = device.shared_memory - RESERVED - staging
        for feed in feeds:
            is_streamed = any(loop and "tile_n" in feed.load.names for loop in feed.loops)
            feed.depth = stages if is_streamed else 1
        room -= sum(feed.depth * feed.size for feed in feeds)
        if room < 0:
            raise Refusal(f"the tiles of {self.config} do not fit in shared memory")
        # What is left lets the producer start on the next tile early.
        once_a_tile = [feed for feed in feeds if feed.loops and feed.depth == 1]
        if size := sum(feed.size for feed in once_a_tile):
            for feed in once_a_tile:
                feed.depth = min(1 + room // size, max(stages, 2))
        offset = barriers = 0
        for feed in feeds:
            feed.layout, feed.barriers = dataclasses.replace(feed.layout, offset=offset), barriers
            offset, barriers = offset + feed.depth * feed.size, barriers + 2 * feed.depth
        self.scratch, self.barriers = offset, offset + staging
        self.turns, self.finished = (
            barriers,
            barriers + self.consumers,
        )  # Two more kinds of barrier.
        self.verdicts = self.barriers + ceil_div(8 * (self.finished + 1), 16) * 16
        self.shared_memory = self.barriers + 1024
        if self.verdicts + 16 * self.consumers > self.shared_memory:
            raise Refusal("it loads too many tiles")

    def _tile_load(self, feed: Feed) -> TileLoad:
        row, column = (coordinate(x, self.program.lanes.get(x, 1)) for x in feed.box.lanes)
        address = row * (8 * feed.layout.width // dtypes.bits(feed.load.dtype)) + column
        return TileLoad(feed.load.dtype, feed.number, address, ALWAYS)

    def from_tiles(self, node: Node) -> Node:
        """`node` with its loads taken from shared memory, where they are brought there."""
        return rewrite(node, self._in_tiles.get)

    def used_by(self, statement: Statement) -> list[Feed]:
        return [self.feeds[load] for load in self._used[statement] if load in self.feeds]

    def spans(self, body: Sequence[Statement], loop: Loop | None) -> dict[Feed, tuple[int, int]]:
        """The feeds that a body loads, each with the first and the last statement that uses it."""
        found: dict[Feed, tuple[int, int]] = {}
        for place, statement in enumerate(body):
            for feed in self.used_by(statement):
                if loop in feed.loops:
                    found[feed] = found.get(feed, (place,))[0], place
        return found

    def read_by_threads(self, feed: Feed) -> bool:
        """Whether TMA's refill must follow a proxy fence."""
        return any(
            feed.load in self._used[s]
            and not (isinstance(s, Contract) and feed.load in (s.lhs, s.rhs))
            for s in statements(self.program.body)
            if not isinstance(s, Loop)
        )
