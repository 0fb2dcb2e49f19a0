"""Decides, for a fusion and a config, how each operand reaches the tensor cores.

- DIRECT: wgmma reads the operand's tile as it was loaded.
- REGISTERS: a 16-bit or f32 left operand is computed in registers, from tiles and global memory.
- STAGED: any other is computed likewise and written to shared memory. It is general, and slow.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence

from analysis import dtypes
from analysis.dtypes import BF16, F16, F32, FP8, U32, DType
from analysis.idioms.nibbles import as_nibble
from analysis.ir.gemm import GemmFusion
from analysis.ir.guard import ALWAYS
from analysis.ir.index import coordinate
from analysis.ir.nodes import Apply, Load, Node, convert, select, unwidened
from analysis.ir.terms import Term, find, rewrite, walk
from analysis.reasons import Refusal
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.machine.instructions import WARPGROUP
from pallas_kernels.mosaic.plan.runs import once_for_unit
from pallas_kernels.mosaic.plan.tiles import (
    Layout,
    Tile,
    TileLoad,
    find_interleaved_tile,
    find_tile,
    interleave,
)
from pallas_kernels.mosaic.plan.traffic import STAGING, Traffic
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.gemm_program import gemm_program, k_loops
from pallas_kernels.tiling.outputs import Outputs
from pallas_kernels.tiling.program import Peer, branches
from pallas_kernels.tiling.schedule import Schedule, ceil_div
from pallas_kernels.tiling.tiler import KLoop, running_sums

# For aligning the ring, for its barriers, and for Mosaic's one static byte. Each takes a whole KiB,
# and Mosaic does not count its own: a kernel that leaves it no room compiles, and fails to launch.
RESERVED = 3072
MAX_ELEMENTS = 2**31 - 2**24  # Of an array, so that a tile past its end still has 32-bit addresses.
MAILBOX = 16 + 64 * 4  # A barrier, and a value for each of 64 rows.
_MAX_ACCUMULATOR_REGISTERS = 192


class Route(enum.Enum):
    DIRECT = enum.auto()
    REGISTERS = enum.auto()
    STAGED = enum.auto()


class MatrixLoad(Node):
    """The left operand's tile number `tile`, read with ldmatrix and widened to 16 bits."""

    tile: int

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({"i", "lane", "stage"})


@dataclasses.dataclass(frozen=True)
class Operand:
    """Attributes:
    node: how to compute it, unless it is direct.
    layout: where wgmma finds it: in the stage if direct, in the warpgroup's scratch if staged.
    """

    route: Route
    dtype: DType
    node: Node | None = None
    layout: Layout | None = None
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Product:
    """Adds `a @ b` to `count` accumulators from `first`, whose right operands lie side by side.

    If two are interleaved instead, so are their sums, until the loop ends.
    """

    a: Operand
    b: Operand
    first: int
    count: int = 1
    is_interleaved: bool = False


def _is_narrow(rhs: Iterable[Node]) -> bool:
    return all(dtypes.holds(BF16, unwidened(node).dtype) for node in rhs)


def splits_f32(fusion: GemmFusion) -> bool:
    """Whether it is f32 times bf16. That is two bf16 products, more exact than one of TF32."""
    return fusion.operand_type == F32 and _is_narrow(fusion.operands("rhs"))


def _terms(k: KLoop, full_f32: bool) -> list[tuple[int, Node, Node]]:
    """The products of a loop, each with the number of its accumulator."""
    loop = k.loop
    pairs = list(enumerate(zip(loop.lhs, loop.rhs, strict=True)))
    if loop.lhs[0].dtype != F32 or full_f32 or not _is_narrow(loop.rhs):
        return [(number, a, b) for number, (a, b) in pairs]
    products = []
    for number, (a, b) in pairs:
        # Just under `a` in size, so that both parts have its sign and an infinity in either operand
        # meets no zero and no opposite.
        bits = (a.apply("reinterpret", dtype=U32) - 1) & 0xFFFF0000
        high = select(a.compare("eq", 0), a, bits.apply("reinterpret", dtype=F32))
        products += [
            (number, convert(x, BF16), convert(unwidened(b), BF16)) for x in (high, a - high)
        ]
    return products


class Stretch:
    """One k loop of the kernel: its tiles, and the products and the rows' terms of each step."""

    def __init__(self, plan: KernelPlan, k: KLoop) -> None:
        self._plan, config = plan, plan.config
        self.k = k
        self.tiles: list[Tile] = []
        self.zeroed: set[int] = set()  # Tiles that must hold zeros past the end of k.
        self.scratch = 0
        self._found: dict[tuple[Load, str], int | None] = {}
        self._extents = {"i": config.block_m, "j": config.block_n, "lane": config.block_k}
        self._operand = functools.cache(self._route)
        terms = _terms(k, plan.full_f32)
        lefts = [self._operand(a, "i") for _, a, _ in terms]
        self.products: list[Product] = []
        waiting = [(number, a, b) for a, (number, _, b) in zip(lefts, terms, strict=True)]
        while waiting:
            if both := self._interleaved(waiting[:2]):
                self.products.append(both)
                del waiting[:2]
                continue
            number, a, node = waiting.pop(0)
            b = self._operand(node, "j")
            if self.products and self._continues(last := self.products[-1], a, b, number):
                self.products[-1] = dataclasses.replace(last, count=last.count + 1)
            else:
                self.products.append(Product(a, b, number))
        self.row_terms = [self._row_term(term) for term in k.loop.row_terms]

    @property
    def unit_k(self) -> int:
        """How much of k the left operands are computed for at a time. A step has two or more."""
        config = self._plan.config
        if all(product.a.route is not Route.REGISTERS for product in self.products):
            return config.block_k
        return min(config.unit_k, config.block_k * config.rows // 128)

    @property
    def known_steps(self) -> int | None:
        """How many steps each tile takes, if each takes all of k."""
        config = self._plan.config
        is_known = config.split_k == 1 and not self._plan.fusion.partition
        return ceil_div(self.k.loop.extent, config.block_k) if is_known else None

    @property
    def last_depth(self) -> int:
        """How much of k the last step must multiply, in whole wgmmas. The rest of it is padding."""
        block_k, depth = self._plan.config.block_k, 32 // self.products[0].a.dtype.itemsize
        return ceil_div((self.k.loop.extent - 1) % block_k + 1, depth) * depth

    def in_unit(self, operand: Operand, first: int) -> Node | None:
        """An operand for the unit from `first`. What a group of k shares, each row loads once."""
        if operand.route is not Route.REGISTERS:
            return operand.node

        def once(term: Term) -> Term | None:
            if not isinstance(term, Load) or reads_tiles(term) or "lane" not in term.address.names:
                return None
            return once_for_unit(term, first, self.unit_k)

        return rewrite(operand.node, once)

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(x for product in self.products for x in (product.a, product.b)))

    @property
    def computed(self) -> list[Node]:
        """All that the threads compute in a step."""
        return [*filter(None, (operand.node for operand in self.operands)), *self.row_terms]

    @property
    def size(self) -> int:
        return self.tiles[-1].layout.end if self.tiles else 0

    @property
    def multiplies_copies(self) -> bool:
        """Whether wgmma reads a tile that threads may have written, which takes a proxy fence."""
        boxes = (self.tiles[number].box for number in self.zeroed)
        return not all(box and box.zero_tail for box in boxes)

    def _continues(self, last: Product, a: Operand, b: Operand, number: int) -> bool:
        """Whether one wider wgmma can do both products."""
        first, layout = last.b.layout, b.layout
        if (
            last.is_interleaved
            or a != last.a
            or {b.route, last.b.route} != {Route.DIRECT}
            or not first
            or not layout
        ):
            return False
        return (
            number == last.first + last.count
            and b.transposed == last.b.transposed
            and (b.transposed or layout.width == layout.swizzle)
            and layout.offset == first.offset + last.count * first.rows * first.width
            and (last.count + 1) * self._extents["j"] <= 256
        )

    def _interleaved(self, terms: Sequence[tuple[int, Operand, Node]]) -> Product | None:
        """One product for two whose right operands are the even and the odd columns of a tile."""
        if len(terms) < 2 or len(self._plan.fusion.loops) > 1 or self._extents["j"] > 128:
            return None
        (first, a, even), (second, other, odd) = terms
        if second != first + 1 or a != other or not interleave(even, odd):
            return None
        assert isinstance(even, Load)
        shape = self._extents["lane"], 2 * self._extents["j"]
        tile = find_interleaved_tile(even, self.k, *shape, self.size, self._plan.lengths)
        if tile is None:
            return None
        self.zeroed.add(len(self.tiles))
        self.tiles.append(tile)
        b = Operand(Route.DIRECT, tile.dtype, layout=tile.layout, transposed=True)
        return Product(a, b, first, 2, is_interleaved=True)

    def _tile(self, load: Load, lane: str) -> int | None:
        if (load, lane) not in self._found:
            extents = {name: self._extents[name] for name in (lane, "lane")}
            tile = find_tile(load, self.k, extents, self.size, self._plan.lengths)
            self._found[load, lane] = len(self.tiles) if tile else None
            self.tiles += [tile] if tile else []
        return self._found[load, lane]

    def _route(self, node: Node, lane: str) -> Operand:
        dtype, plan = node.dtype, self._plan
        if (
            isinstance(node, Load)
            and (dtype != F32 or node.array in plan.rounded)
            and (number := self._tile(node, lane)) is not None
        ):
            tile = self.tiles[number]
            transposed = tile.lanes[0] == "lane"
            tail = self.k.valid["k"]
            by_guard = tile.by_threads and set(tail.conditions) <= set(
                self.k(node).guard.conditions
            )
            zero_tail = by_guard or (tile.box is not None and tile.box.zero_tail)
            if tile.is_plain and zero_tail and (dtype.itemsize == 2 or not transposed):
                self.zeroed.add(number)
                return Operand(Route.DIRECT, dtype, layout=tile.layout, transposed=transposed)
        in_registers = lane == "i" and dtype in (BF16, F16, F32)
        tiled = self._reading_tiles(node, lane, dtype if in_registers and dtype != F32 else None)
        lowered = Numerics(tiled).paired(tiled, frozenset({lane, "lane"}))
        if dtype == F32 and not plan.full_f32:
            lowered = lowered.apply("tf32") if in_registers else formats.tf32(lowered)
        if self.k.valid["k"] is not ALWAYS:
            lowered = self.k.zero_tail(lowered)
        if in_registers:
            return Operand(Route.REGISTERS, dtype, lowered)
        rows = plan.config.rows if lane == "i" else ceil_div(self._extents["j"], 64) * 64
        layout = Layout(self.scratch, rows, self._extents["lane"] * dtype.itemsize)
        self.scratch = layout.end
        return Operand(Route.STAGED, dtype, lowered, layout)

    def _row_term(self, term: Node) -> Node:
        dtype = self.products[0].a.dtype
        tiled = self._reading_tiles(term, "i", dtype if dtype in (BF16, F16) else None)
        return self.k.zero_tail(Numerics(tiled).wide(tiled))

    def _tile_of_nibbles(self, codes: Term) -> int | None:
        """The tile of words that a left operand's `codes` are taken from, in order along k."""
        if not isinstance(codes, Node) or (found := as_nibble(codes)) is None:
            return None
        (words, place), kind = found, codes.dtype
        count = dtypes.bits(words.dtype) // 4
        if self.k(place) is not coordinate("lane", self._extents["lane"]) % count:
            return None
        number = self._tile(words, "i")
        if number is None or (tile := self.tiles[number]).codes not in (None, kind):
            return None
        is_regular = tile.lanes == ("lane", "i") and tile.repeats == (count, 1)
        if not is_regular or not self._plan.claim_rows(16):
            return None
        self.tiles[number] = dataclasses.replace(tile, codes=kind)
        return number

    def _reading_tiles(self, node: Node, lane: str, fragments: DType | None) -> Node:
        """`node` tiled, with its loads taken from tiles where they have one."""

        def from_tile(term: Term) -> Term | None:
            widens = (
                isinstance(term, Apply) and term.op == "convert" and dtypes.is_float(term.dtype)
            )
            load = unwidened(term) if isinstance(term, Apply) and widens else term
            if fragments and widens and (number := self._tile_of_nibbles(load)) is not None:
                assert isinstance(term, Node)
                return convert(MatrixLoad(fragments, number), term.dtype)
            if not isinstance(load, Load) or (number := self._tile(load, lane)) is None:
                return None
            tile, bits = self.tiles[number], dtypes.bits(load.dtype)
            if fragments and tile.is_plain and isinstance(term, Node):
                if load.dtype in (BF16, F16) and self._plan.claim_rows(16):
                    return convert(MatrixLoad(load.dtype, number), term.dtype)
                order = bits if tile.lanes[0] == "lane" else 16
                if (
                    widens
                    and bits <= 8
                    and load.dtype != dtypes.BOOL
                    and self._plan.claim_rows(order)
                ):
                    return convert(MatrixLoad(fragments, number), term.dtype)
            if load is not term:
                return None
            pack = 2 if bits == 4 else 1
            row, column = (
                coordinate(a, self._extents.get(a, 1)) // n
                for a, n in zip(tile.lanes, tile.repeats, strict=True)
            )
            address = (row * (tile.layout.width // tile.itemsize) + column) * pack
            return TileLoad(load.dtype, number, address + self.k(load.address) % pack, ALWAYS)

        return self.k(node, from_tile)


def accumulators(fusion: GemmFusion, config: MosaicConfig) -> int:
    """The registers of a thread that hold the products."""
    return config.rows * config.block_n * fusion.products // WARPGROUP


def fits_registers(fusion: GemmFusion, config: MosaicConfig) -> bool:
    """Whether the products fit, beside their running sums."""
    copies = 1 + running_sums(fusion)
    # Four warpgroups start with too few registers for one wide wgmma.
    too_wide = config.rings > 1 and config.block_n * fusion.products > 128
    return accumulators(fusion, config) * copies <= _MAX_ACCUMULATOR_REGISTERS and not too_wide


def stages(config: MosaicConfig, stage: float, scratch: int, device: Device) -> int:
    """How many steps of `stage` bytes are in flight, if each consumer has `scratch` bytes."""
    room = device.shared_memory - RESERVED - 2 * scratch - 8 * STAGING.end
    return min(config.stages, int(room // max(stage * config.rings, 1)))


class KernelPlan:
    """Everything about a kernel that is known before it runs. Raises `Refusal` if it cannot exist.

    Attributes:
        row_order: the bits of the elements by which rows are dealt to threads (see `fragments`).
        rounded: the inputs that hold operands just as the tensor cores are to take them.
        full_f32: f32 operands are not rounded, as on a CPU.
        stage, stages: the bytes of one step's tiles, and how many steps are in flight.
        closing, brought: the steps that follow a tile's k loops, and the epilogue's loads in them.
        exchanges: how often a consumer trades values with the cluster's other block, for each tile.
        first_view, first_output: where those start among the kernel's arguments.
    """

    def __init__(
        self,
        fusion: GemmFusion,
        config: MosaicConfig,
        device: Device,
        lengths: Mapping[int, int],
        rounded: Container[int],
        full_f32: bool,
    ) -> None:
        self.fusion, self.config, self.lengths, self.full_f32 = fusion, config, lengths, full_f32
        self.rounded = rounded
        self.alternates = config.pingpong and config.rings == 1
        self.warpgroups = 2 + config.rings
        self.promotes = fusion.operand_type in FP8  # Their tensor cores keep fewer bits than f32.
        if not fits_registers(fusion, config):
            raise Refusal(f"the accumulators of a {config} tile do not fit in registers")
        self.schedule = Schedule(fusion, config, config.cluster)
        self.row_order: int | None = None
        self._route_operands()
        self.outputs = Outputs(self.schedule, self._run)
        self.program = gemm_program(self.schedule, list(self.stretch_of), self.outputs)
        self.branches = branches(self.program.body)
        if max(array.size for array in (*fusion.inputs, *self.outputs.buffers)) >= MAX_ELEMENTS:
            raise Refusal("Mosaic kernels index with 32 bits")
        self.traffic = Traffic(self.outputs, config, self.row_order == 16)
        self.exchanges = self._count_exchanges()
        self._lay_out_shared_memory(device)
        self._plan_loads()
        self.blocks = 2 if config.cluster else 1
        self.clusters = min(device.cores // self.blocks, self.schedule.tiles)

    def _route_operands(self) -> None:
        def route(row_order: int | None) -> None:
            self.row_order = row_order
            loops = k_loops(self.schedule)
            self.stretch_of = {loop: Stretch(self, loop.stretch) for loop in loops if loop.stretch}
            self.stretches = list(self.stretch_of.values())

        route(None)
        lefts = (product.a for stretch in self.stretches for product in stretch.products)
        if (self.row_order or 16) < 16 and any(a.route is Route.DIRECT for a in lefts):
            route(16)  # wgmma reads a direct operand's rows in their natural order.
        self.row_order = self.row_order or 16

    def _count_exchanges(self) -> int:
        """Each is counted on to happen once for every tile, in both blocks."""
        elsewhere = [stores for guard, stores in self.branches.items() if guard is not ALWAYS]
        if find((elsewhere, list(self.outputs.summed.values())), Peer):
            raise Refusal("two blocks would share a statistic in a branch or a loop")
        return len(find(self.branches.get(ALWAYS), Peer)) * (self.config.rows // 64)

    def _lay_out_shared_memory(self, device: Device) -> None:
        """The rings, each consumer's scratch, each warp's staging, the barriers, the mailboxes."""
        mail = 2 * self.exchanges * MAILBOX  # For each consumer.
        self.stage = max((stretch.size for stretch in self.stretches), default=0)
        self.scratch = max((stretch.scratch for stretch in self.stretches), default=0)
        self.stages = stages(self.config, self.stage, self.scratch + mail, device)
        if self.full_f32:  # It may stage more than the GPU would, and a CPU has the room.
            self.stages = max(self.stages, 2)
        if self.stages < 2:
            raise Refusal(f"two steps of a {self.config} tile do not fit in shared memory")
        self.spare = self.config.rings * self.stages * self.stage  # Where the scratch starts.
        self.staging = self.spare + 2 * self.scratch
        self.barriers = self.staging + 8 * STAGING.end
        self.mailboxes = self.barriers + 512
        self.shared_memory = self.mailboxes + 2 * mail

    def _plan_loads(self) -> None:
        """What the ring brings to the epilogue, TMA's views, and whether threads copy any tile."""
        # A stage held through an epilogue would stall the other consumer of a ping-pong pair.
        most = 0 if self.config.pingpong else self.stages - 1
        self.closing = self.traffic.closing_steps(self.stage, most)
        self.brought = {load: self.traffic.boxes[load] for step in self.closing for load, _ in step}
        tiles = [(t, n in s.zeroed) for s in self.stretches for n, t in enumerate(s.tiles)]
        views = [(tile.array, tile.box.stride) for tile, _ in tiles if tile.box]
        views += [(load.array, box.stride) for load, box in self.brought.items()]
        self.views = list(dict.fromkeys(views))
        self.first_view = len(self.program.inputs)
        self.first_output = self.first_view + len(self.views)
        self.copies = any(not t.box or (zeroed and not t.box.zero_tail) for t, zeroed in tiles)
        # TMA may refill a stage that threads have read or written only across a proxy fence.
        computed = [stretch.computed for stretch in self.stretches]
        self.fences_refills = self.copies or bool(self.brought) or reads_tiles(computed)

    def claim_rows(self, order: int) -> bool:
        """Whether rows can go to threads as a matrix load of `order`-bit elements deals them."""
        self.row_order = self.row_order or order
        return self.row_order == order

    def _run(self, axis: str, size: int | None) -> int:
        if axis == "n":
            return self.config.block_n if size is None else math.gcd(size, self.config.block_n, 256)
        return 16 if self.row_order == 16 and (size or 16) % 16 == 0 else 1


def reads_tiles(roots: object) -> bool:
    return any(isinstance(t, MatrixLoad | TileLoad) for t in walk(roots))


def global_loads(roots: object) -> list[Load]:
    """The loads under `roots` that need nothing from shared memory."""
    return [load for load in find(roots, Load) if not reads_tiles(load)]
