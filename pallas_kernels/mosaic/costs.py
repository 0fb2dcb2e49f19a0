"""The configs worth trying on Hopper, and a model of the time of each.

Times are in cycles of one core. The constants were fitted to measurements on an H100.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from analysis import dtypes
from analysis.dtypes import DType
from analysis.gemm import GemmFusion
from analysis.guard import ALWAYS
from analysis.index import ZERO, Read, substitute
from analysis.nodes import Load
from analysis.terms import find
from pallas_kernels import timing
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.plan import (
    Fragment,
    Operand,
    Plan,
    Route,
    accumulators,
    fits_registers,
    stages,
)
from pallas_kernels.mosaic.repack import unaligned_inputs
from pallas_kernels.mosaic.tiles import Tile, contiguous
from pallas_kernels.mosaic.traffic import LINE
from pallas_kernels.outputs import Reduce, Store
from pallas_kernels.program import lanes_of, oriented
from pallas_kernels.work import Side, Work, instructions

_STAGES = 8  # Or as many as fit.
_THROTTLED = 4e-4  # Seconds of products.
_GATHER = 20  # Instructions' worth of time for an element of an operand from global memory.
_LOOKUP = 5  # For one from a table so small that a warp reads it in one access.


FIT = {
    "clock": 0.785, "bandwidth": 0.996, "start": 1.75, "cluster_start": 1.99, "step": 147.0,
    "narrowest": 16.0, "straddle": 0.902, "issue": 2.01, "throughput": 1.15, "blocked16": 1.2,
    "blocked32": 0.985, "blocked64": 0.97, "serial": 194.0, "serial_issue": 10.0, "tma_rate": 52.6,
    "copying": 0.379, "interference": 0.283, "multicast": 0.291, "latency": 2390.0, "chase": 750.0,
    "tile": 289.0, "epilogue": 2.34, "shared_epilogue": 1.31, "scattered": 40.0, "store_rate": 68.4,
    "memory_rate": 84.5, "together": 1.41, "shared_rate": 141.0, "power": 0.000619,
    "cluster_step": 26.7, "uneven": 0.385, "hollow": 1.05, "taking_turns": 0.975, "ceaseless": 1.04,
    "beside": 0.096, "partial": 1.63, "panel": 948.0, "narrow": 0.11, "lookup": 842.0,
    "brought": 0.455,
}  # fmt: skip


def families(fusion: GemmFusion) -> Iterator[MosaicConfig]:
    """One config for each orientation and repacking. The others of its family do the same work."""
    for swap, repack in itertools.product((False, True), {False, bool(unaligned_inputs(fusion))}):
        turned = fusion.transposed if swap else fusion
        limit = (
            128
            // turned.products
            // (2 if turned.r > 1 or turned.operand_type in dtypes.FP8 else 1)
        )
        block_n = max(16, min(timing.power_above(turned.n), timing.power_above(limit + 1) // 2))
        block_k = 128 // turned.operand_type.itemsize
        yield MosaicConfig(128, block_n, block_k, _STAGES, swap=swap, pingpong=True, repack=repack)


def configs(fusion: GemmFusion, family: MosaicConfig, device: Device) -> Iterator[MosaicConfig]:
    turned = oriented(fusion, family)
    rows, columns = timing.typical_extents(turned)
    widths = [n for n in (8, 16, 32, 64, 128, 192, 256) if n < 2 * columns + 8 or n <= 16]
    widths = [n for n in widths if n * turned.products <= 256][-4:]
    direct = all(isinstance(node, Load) for node in turned.operands("lhs"))
    teams = [(64, True, 1), (128, True, 1), (128, False, 1), (256, False, 1)]
    teams += [] if direct else [(64, True, 2), (128, True, 2)]
    for (block_m, pingpong, rings), block_n, depth, unit_k in itertools.product(
        teams, widths, (1, 2), (64,) if direct else (64, 32)
    ):
        block_k = family.block_k * depth
        config = dataclasses.replace(
            family,
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            pingpong=pingpong,
            rings=rings,
            unit_k=unit_k,
        )
        sums = accumulators(turned, config)
        too_deep = depth > 1 and ((sums > 64 and block_k > 64) or turned.k <= family.block_k)
        if (
            not fits_registers(turned, config)
            or block_m >= 4 * max(rows, 48)
            or too_deep
            or (not direct and unit_k == 64 and config.rows * block_k < 128 * 64)
        ):
            continue
        config = dataclasses.replace(config, band=timing.band(turned, config))
        for split_k in timing.splits(turned, config, device.cores * rings):
            yield config if split_k == 1 else dataclasses.replace(config, split_k=split_k)
        if timing.tiles(turned, config) > device.cores and sums >= 64:
            for axis, extent, block in (("m", rows, block_m), ("n", columns, block_n)):
                if extent > block:
                    yield dataclasses.replace(config, cluster=axis)


def _widening(dtype: DType) -> float:
    """Instructions for an element of a `Fragment`, beyond the one that every node counts as."""
    return 3.0 if dtype in dtypes.FP8 else {16: -0.8, 8: 1.2, 4: 0.6}[dtypes.bits(dtype)]


def _straddles(tile: Tile) -> float:
    """How badly a tile's rows cross lines of the cache: 1 if even its 32-byte sectors."""
    if tile.layout.rows == 1:
        return 0
    alignment = substitute(tile.address, {"column": ZERO}).alignment * tile.itemsize
    return 0 if alignment % tile.layout.swizzle == 0 else 1 if alignment % 32 else 0.4


def _epilogue(plan: Plan, stores: Sequence[Store]) -> tuple[float, float, float]:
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
            count += 1.5
            aligned = contiguous(store.address, store.guard, "j", columns, 4)
            scattered += 1 if store not in plan.traffic.line_stores else 0 if aligned else 0.5
        elif "i" not in lanes or any(node.lane == "i" for node in find(store.value, Reduce)):
            scattered += 0.6  # Rows are spread over threads, which must exchange them.
    return count, scattered, len(loads)


def _reading(load: Load, fusion: GemmFusion) -> float:
    """Instructions' worth of time for an element of a prologue's load."""
    if load.array < 0:
        return 1.5
    is_table = fusion.inputs[load.array].nbytes <= LINE and find(load.address, Read)
    return _LOOKUP if is_table else _GATHER


def _prologue(operands: set[Operand], tiles: Sequence[Tile], fusion: GemmFusion) -> float:
    """Instructions for each element of `operands`."""
    nodes = [operand.node for operand in operands]
    loads = [x for x in find(nodes, Load) if len(lanes_of(x)) > 1]
    reads = sum(_reading(load, fusion) for load in loads)
    reads += sum(_widening(tiles[x.tile].dtype) for x in find(nodes, Fragment))
    handing = {Route.DIRECT: 0, Route.REGISTERS: 0.4, Route.STAGED: 4}
    return instructions(nodes) + reads + sum(handing[operand.route] for operand in operands)


def _side(plan: Plan, lane: str, block: int) -> Side:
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
        count += share * _prologue(operands, stretch.tiles, plan.fusion)
    return Side(size, count, straddles, size and copied / size, strip)


def work(plan: Plan) -> Work:
    stores = plan.outputs.stores
    # Of the branches that hold pieces of the product, a tile usually takes one.
    branches = plan.outputs.branches
    shares = [1 if guard is ALWAYS else 1 / len(branches.keys() - {ALWAYS}) for guard in branches]
    costs = [_epilogue(plan, branch) for branch in branches.values()]
    epilogue, scattered, loads = (
        sum(s * c[i] for s, c in zip(shares, costs, strict=True)) for i in range(3)
    )
    epilogue += instructions(plan.outputs.summed)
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


def _stages(config: MosaicConfig, work: Work, device: Device) -> int:
    stage = (config.block_m * work.lhs.size + config.block_n * work.rhs.size) * config.block_k
    return stages(config, stage, 0, device)


def _is_hopeless(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> bool:
    """Whether a config is short of stages or registers, or loads rows of half a line."""
    sums = accumulators(fusion, config)
    is_busy = work.copies or work.lhs.instructions or work.crowded or work.loads > 1
    return bool(
        _stages(config, work, device) <= config.rings
        or (config.rings > 1 and work.copies)
        or (sums > 128 and is_busy)
        or (work.lhs.instructions and config.rows > 64 and sums >= 128 and config.unit_k > 32)
        or config.block_k * fusion.operand_type.itemsize / work.passes < 128
    )


def _step(
    fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device, beside: float
) -> tuple[float, float]:
    """The cycles of one step of k, and those that two rings could not hide from each other.

    `beside` is the bytes of an epilogue that move meanwhile.
    """
    fit, m, n, k = FIT, config.block_m, config.block_n, config.block_k
    columns, size = n * fusion.products, fusion.operand_type.itemsize / work.passes
    sharing = config.sharing
    in_registers = work.lhs.instructions > 0 and size == 2
    # A narrow wgmma waits for its left operand, from shared memory or from registers.
    narrowest = fit["narrowest"] if in_registers else 32 + columns / 2
    tensor = m / 64 * k * size / 32 * max(columns, narrowest) / 2 * work.passes
    issue = k * (m * work.lhs.instructions + n * work.rhs.instructions * sharing) / 128
    alone = tensor / sharing + fit["step"]  # One warpgroup's own chain of work.
    if work.serial:
        alone += fit["serial"] + issue / sharing * fit["serial_issue"]
    elif in_registers:
        unit = min(config.unit_k, k * m // sharing // 128)
        alone += (tensor * (fit[f"blocked{max(unit, 16)}"] - 1) + issue * fit["issue"]) / sharing

    left, right = m * k * work.lhs.size, n * k * work.rhs.size
    # Each 64 rows read all of the right operand from shared memory.
    banks = (2 * left + right + m / 64 * columns * k * size * work.passes) / fit["shared_rate"]
    left *= 1 + fit["straddle"] * work.lhs.straddles
    right *= 1 + fit["straddle"] * work.rhs.straddles
    copied = left * work.lhs.copied, right * work.rhs.copied
    shared = {"": 0.0, "m": right - copied[1], "n": left - copied[0]}[config.cluster]
    fetched = left + right - shared * fit["multicast"]
    feed = (fetched + beside + sum(copied) * fit["copying"]) / fit["tma_rate"]
    if config.pingpong and not config.cluster:  # No pause lets the ring fill up.
        feed *= fit["ceaseless"]
    latency = max(fit["latency"] / (_stages(config, work, device) - 1), fit["chase"] * work.chases)

    cycles = timing.overlapped(tensor, alone, issue * fit["throughput"], feed, banks, latency)
    cycles += fetched * fit["power"]  # What a GPU spends on moving data, it takes from its clock.
    cycles += issue * fit["interference"]  # No prologue hides wholly under the products.
    if not config.pingpong:
        # Blocks of a cluster wait for each other, which costs nothing once power sets the pace.
        is_short = fusion.flops < _THROTTLED * device.flops
        cycles += fit["cluster_step"] * (bool(config.cluster) and is_short)
        cycles *= fit["taking_turns"] if m > 128 and columns <= 128 and not in_registers else 1
    return cycles, timing.overlapped(tensor, feed) * fit["together"]


def _ending(fusion: GemmFusion, config: MosaicConfig, work: Work, moved: float) -> float:
    """The cycles of a tile's epilogue, which reads and writes `moved` bytes."""
    fit, elements = FIT, config.block_m * config.block_n / 128
    pace = fit["epilogue" if config.pingpong else "shared_epilogue"]
    panels = config.rows // 64 * math.ceil(config.block_n / 64)
    return (
        (fit["tile"] + elements * work.epilogue * pace) * fusion.r
        + fit["lookup"] * bool(fusion.partition)  # A ragged tile first waits for its table.
        + elements * work.scattered * fit["scattered"]
        + panels * math.sqrt(work.loads) * fit["panel"]  # Their waits overlap in part.
        + max(moved - 128 * elements * work.brought * fit["brought"], 0) / fit["store_rate"]
    )


def _bandwidth(fusion: GemmFusion, config: MosaicConfig, work: Work) -> float:
    """The share of memory's bandwidth that a kernel gets. Strips narrower than a line lose some."""
    sides = (work.lhs, fusion.m, config.block_m), (work.rhs, fusion.n, config.block_n)
    lost = sum(
        side.size * extent * max(LINE / (side.strip * block) - 1, 0)
        for side, extent, block in sides
        if side.strip and extent > block
    )
    read = sum(side.size * extent for side, extent, _ in sides)
    return FIT["bandwidth"] / (1 + FIT["narrow"] * (lost and lost / read))


def seconds(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    fusion, fit = oriented(fusion, config), FIT
    if _is_hopeless(fusion, config, work, device):
        return math.inf
    tiles, steps = timing.tiles(fusion, config), timing.steps(fusion, config)
    moved = timing.result_bytes(fusion) / tiles
    # One consumer's stores share L2 with the other's loads, and weigh more in parts of lines.
    beside = moved * (fit["beside"] + fit["partial"] * min(work.scattered, 1)) * config.pingpong
    main, together = (x * steps for x in _step(fusion, config, work, device, beside / steps))
    epilogue = _ending(fusion, config, work, moved)

    waves = timing.tiles(fusion, config, config.cluster) / device.cores
    turns = waves + fit["uneven"] if fusion.partition and waves > 1 else math.ceil(waves)
    cycles = main + epilogue
    if config.rings > 1:
        cycles = timing.overlapped(math.ceil(turns / 2) * cycles, turns * together + epilogue)
    elif config.pingpong:
        cycles += (turns - 1) * timing.overlapped(main, cycles / 2)
    else:
        cycles *= turns
    # Too few blocks cannot keep enough loads in flight to use all of the bandwidth.
    starved = timing.least_bytes(fusion) / (min(tiles, device.cores) * fit["memory_rate"])
    cycles = timing.overlapped(cycles, starved) * fit["clock"]
    start = (fit["start"] + fit["cluster_start"] * bool(config.cluster)) * 1e-6
    total = timing.finish(fusion, config, device, cycles, start, _bandwidth(fusion, config, work))
    if 2 * fusion.m <= config.block_m:
        total *= fit["hollow"]  # Stages that are mostly padding keep fewer bytes in flight.
    if config.repack:
        padded = sum(fusion.inputs[number].nbytes for number in unaligned_inputs(fusion))
        total += timing.xla_pass(2 * padded, device)
    return total
