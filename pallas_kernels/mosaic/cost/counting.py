"""Counts the `Work` of a Hopper kernel from its plan."""

from __future__ import annotations

from collections.abc import Sequence

from analysis import dtypes
from analysis.dtypes import DType
from analysis.ir.gemm import GemmFusion
from analysis.ir.guard import ALWAYS
from analysis.ir.index import ZERO, Read, substitute
from analysis.ir.nodes import Load
from analysis.ir.pointers import fragments
from analysis.ir.terms import find
from pallas_kernels.cost.timing import SECTOR
from pallas_kernels.cost.work import Side, Work, instructions
from pallas_kernels.mosaic.plan.routes import KernelPlan, MatrixLoad, Operand, Route, Stretch
from pallas_kernels.mosaic.plan.tiles import Tile, TileLoad, contiguous
from pallas_kernels.mosaic.plan.traffic import LINE
from pallas_kernels.tiling.program import Reduce, Store
from pallas_kernels.tiling.tiler import lanes_of

# Instructions' worth of time for one element.
_GATHER = 20  # Of an operand, from global memory.
# If no neighbour shares its sector. L1 takes a cycle for it, in which an SM issues for 128 threads.
_LONE_GATHER = 128
_LOOKUP = 5  # From a table so small that a warp reads it in one access.
_SHARED_LOAD, _STORE = 1.5, 1.5
_MERGING_ROWS = 4  # Of a sum by key: a load, a sum, a select and the atomic.
_DEINTERLEAVING = 8  # Two shuffles and six selects, for an even and an odd column.
_HANDING_OVER = {Route.DIRECT: 0, Route.REGISTERS: 0.4, Route.STAGED: 4}
# For a `MatrixLoad`, beyond the one that every node counts as: of fp8, and by bits of other types.
_WIDENING_FP8, _WIDENING = 3.0, {16: -0.8, 8: 1.2, 4: 0.6}

_STRADDLED_LINE = 0.4  # The extra bytes for each of a row that crosses lines, but not sectors.
_EXCHANGE = 0.6  # Scattered accesses' worth of time to reduce an element across threads.


def _widening(dtype: DType) -> float:
    return _WIDENING_FP8 if dtype in dtypes.FP8 else _WIDENING[dtypes.bits(dtype)]


def _straddles(tile: Tile) -> float:
    """How badly a tile's rows cross lines of the cache: 1 if even its 32-byte sectors."""
    if tile.layout.rows == 1:
        return 0
    alignment = substitute(tile.address, {"column": ZERO}).alignment * tile.itemsize
    return 0 if alignment % tile.layout.swizzle == 0 else 1 if alignment % 32 else _STRADDLED_LINE


def _stored_share(store: Store, columns: int) -> float:
    """The share of its elements that a thread stores. Four threads hold a run that is reduced."""
    first, *_ = fragments(store.address, "j", columns) or [None]
    return min(4 / first.count, 1) if first and not first.stride else 1


def _epilogue(plan: KernelPlan, stores: Sequence[Store]) -> tuple[float, float, float]:
    """For each element of a tile: instructions, accesses not in whole lines, and loads."""
    values = [store.value for store in stores]
    count, columns = instructions(values), plan.config.block_n
    loads = [x for x in find(values, Load) if len(lanes_of(x)) > 1 and x not in plan.brought]
    # A thread reads two adjacent elements at once, and four threads then a whole sector of f32.
    scattered = sum(
        1 / (load.dtype.itemsize + 1)
        if contiguous(load.address, load.guard, "j", columns, 2)
        else 0.5
        for load in loads
        if load not in plan.traffic.line_loads
    )
    for store in stores:
        lanes = lanes_of(store.address)
        if len(lanes) > 1:
            share = _stored_share(store, columns)
            count += share * (_STORE + _MERGING_ROWS * store.adds)
            aligned = contiguous(store.address, store.guard, "j", columns, 4)
            scattered += share if store not in plan.traffic.line_stores else 0 if aligned else 0.5
        elif any(x.lane == "i" and "j" in lanes_of(x) for x in find(store.value, Reduce)):
            scattered += _EXCHANGE  # Rows are spread over threads.
    return count, scattered, len(loads)


def _reading(load: Load, fusion: GemmFusion) -> float:
    """Instructions' worth of time for an element of a prologue's load."""
    if isinstance(load, TileLoad):
        return _SHARED_LOAD
    is_table = fusion.inputs[load.array].nbytes <= LINE and find(load.address, Read)
    if is_table:
        return _LOOKUP
    steps = (load.address.part(lane).alignment * load.dtype.itemsize for lane in lanes_of(load))
    return _LONE_GATHER if min(steps) >= SECTOR else _GATHER


def _prologue(operands: set[Operand], stretch: Stretch, fusion: GemmFusion) -> float:
    """Instructions for each element of `operands`."""
    nodes, tiles = [stretch.in_unit(operand, 0) for operand in operands], stretch.tiles
    if stretch.products[0].a in operands:
        nodes += [term + term for term in stretch.row_terms]  # Each is added to its sum.
    loads = [x for x in find(nodes, Load) if len(lanes_of(x)) > 1]
    reads = sum(_reading(load, fusion) for load in loads)
    widened = (tiles[x.tile] for x in find(nodes, MatrixLoad))
    reads += sum(_widening(tile.codes or tile.dtype) for tile in widened)
    return instructions(nodes) + reads + sum(_HANDING_OVER[operand.route] for operand in operands)


def _side(plan: KernelPlan, lane: str, block: int) -> Side:
    size = count = straddles = copied = strip = 0.0
    for stretch in plan.stretches:
        share = stretch.k.loop.extent / plan.fusion.k
        own = [tile for tile in stretch.tiles if lane in tile.lanes]
        for tile in own:
            each = share * tile.layout.rows * tile.layout.width / (block * plan.config.block_k)
            size, copied = size + each, copied + each * (tile.box is None)
        straddles += share * max(map(_straddles, own), default=0)
        strip = max([strip, *(t.layout.width / block for t in own if t.lanes[0] == "lane")])
        operands = {product.a if lane == "i" else product.b for product in stretch.products}
        count += share * _prologue(operands, stretch, plan.fusion)
    return Side(size, count, straddles, size and copied / size, strip)


def work(plan: KernelPlan) -> Work:
    stores = plan.outputs.stores
    # Of the branches that hold pieces of the product, a tile usually takes one.
    branches = plan.branches
    shares = [1 if guard is ALWAYS else 1 / len(branches.keys() - {ALWAYS}) for guard in branches]
    costs = [_epilogue(plan, branch) for branch in branches.values()]
    epilogue, scattered, loads = (
        sum(s * c[i] for s, c in zip(shares, costs, strict=True)) for i in range(3)
    )
    epilogue += instructions(list(plan.outputs.summed.values()))
    epilogue += _DEINTERLEAVING * sum(x.is_interleaved for s in plan.stretches for x in s.products)
    tiles = [tile for stretch in plan.stretches for tile in stretch.tiles]
    chases = any(tile.lanes[0] == "lane" and find(tile.address.part("row"), Load) for tile in tiles)
    passes = sum(product.count for product in plan.stretches[0].products) / plan.fusion.products
    crowded = bool(find(stores, Reduce)) and any(
        len(lanes_of(store.address)) > 1 for store in stores
    )
    serial = any(x.route is Route.STAGED for stretch in plan.stretches for x in stretch.operands)
    return Work(
        _side(plan, "i", plan.config.block_m),
        _side(plan, "j", plan.config.block_n),
        epilogue,
        plan.copies,
        serial or plan.promotes,
        chases,
        scattered,
        passes,
        crowded,
        loads,
        sum(load.dtype.itemsize for load in plan.brought),
    )
