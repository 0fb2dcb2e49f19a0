"""The configs worth trying on Hopper, and a model of the time of each.

Times are in cycles of one core. The constants were fitted to measurements on an H100.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from analysis import dtypes
from analysis.dtypes import DType
from analysis.gemm import GemmFusion
from analysis.guard import ALWAYS
from analysis.nodes import Load
from analysis.terms import find
from pallas_kernels import timing
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.epilogue import has_lines
from pallas_kernels.mosaic.plan import Fragment, Operand, Plan, Route
from pallas_kernels.mosaic.repack import unaligned_inputs
from pallas_kernels.mosaic.tiles import contiguous
from pallas_kernels.outputs import Reduce, Store
from pallas_kernels.program import lanes_of, oriented
from pallas_kernels.schedule import ceil_div
from pallas_kernels.work import Side, Work, instructions

_STAGES = 8  # Or as many as fit.
_GATHER = 14  # Instructions' worth of time for an element of an operand from global memory.


FIT = {
    "clock": 0.886, "bandwidth": 0.943, "start": 1.73, "cluster_start": 2.59, "step": 25.5,
    "narrowest": 27.6, "unit": 30.6, "issue": 1.96, "throughput": 1.15, "blocked16": 0.686,
    "blocked32": 0.785, "blocked64": 1.03, "serial": 324.0, "serial_issue": 6.88, "tma_rate": 50.4,
    "copy_rate": 41.6, "multicast": 0.324, "latency": 2070.0, "chase": 750.0, "tile": 788.0,
    "epilogue": 2.45, "shared_epilogue": 1.06, "scattered": 27.3, "store_rate": 56.5,
    "memory_rate": 50.9, "together": 1.16, "interference": 0.064,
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
        block_k, own = family.block_k * depth, block_m // (1 if pingpong else 2)
        sums = own * block_n * turned.products
        too_deep = depth > 1 and ((sums > 64 * 128 and block_k > 64) or turned.k <= family.block_k)
        if (
            sums > 128 * 192
            or block_m >= 4 * max(rows, 48)
            or too_deep
            or (not direct and unit_k == 64 and own * block_k < 128 * 64)
        ):
            continue
        config = dataclasses.replace(
            family,
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            pingpong=pingpong,
            rings=rings,
            unit_k=unit_k,
        )
        config = dataclasses.replace(config, band=timing.band(turned, config))
        for split_k in timing.splits(turned, config, device.cores * rings):
            yield dataclasses.replace(config, split_k=split_k)
        if timing.tiles(turned, config) > device.cores and sums >= 64 * 128:
            for axis, extent, block in (("m", rows, block_m), ("n", columns, block_n)):
                if extent > block:
                    yield dataclasses.replace(config, cluster=axis)


def _widening(dtype: DType) -> float:
    """Instructions for an element of a `Fragment`, beyond the one that every node counts as."""
    return 3.0 if dtype in dtypes.FP8 else {16: -0.8, 8: 1.2, 4: 0.6}[dtypes.bits(dtype)]


def _epilogue(plan: Plan, stores: Sequence[Store]) -> tuple[float, float]:
    """For each element of a tile: instructions, and accesses that are not in whole lines."""
    values = [store.value for store in stores]
    count = instructions(values)
    scattered = sum(len(lanes_of(load)) > 1 for load in find(values, Load)) / 3
    for store in stores:
        lanes = lanes_of(store.address)
        if len(lanes) > 1:
            count += 1.5
            aligned = contiguous(store.address, store.guard, "j", plan.config.block_n, 4)
            scattered += 1 if not has_lines(plan, store) else 0 if aligned else 0.5
        elif "i" not in lanes or any(node.lane == "i" for node in find(store.value, Reduce)):
            scattered += 0.6  # Rows are spread over threads, which must exchange them.
    return count, scattered


def work(plan: Plan) -> Work:
    config, sides = plan.config, {}

    def cost(operands: set[Operand], types: list[DType]) -> float:
        nodes = [operand.node for operand in operands]
        loads = [x for x in find(nodes, Load) if len(lanes_of(x)) > 1]
        reads = sum(1.5 if load.array < 0 else _GATHER for load in loads)
        reads += sum(_widening(types[x.tile]) for x in find(nodes, Fragment))
        handing = {Route.DIRECT: 0, Route.REGISTERS: 0.4, Route.STAGED: 4}
        return instructions(nodes) + reads + sum(handing[operand.route] for operand in operands)

    for lane, block, name in (("i", config.block_m, "a"), ("j", config.block_n, "b")):
        size = count = 0.0
        for stretch in plan.stretches:
            share = stretch.k.loop.extent / plan.fusion.k
            layouts = [tile.layout for tile in stretch.tiles if lane in tile.lanes]
            size += share * sum(t.rows * t.width for t in layouts) / (block * config.block_k)
            types = [tile.dtype for tile in stretch.tiles]
            count += share * cost({getattr(p, name) for p in stretch.products}, types)
        sides[lane] = Side(size, count)
    stores = plan.outputs.stores
    # Of the branches that hold pieces of the product, a tile usually takes one.
    branches = plan.outputs.branches
    shares = [1 if guard is ALWAYS else 1 / len(branches.keys() - {ALWAYS}) for guard in branches]
    costs = [_epilogue(plan, branch) for branch in branches.values()]
    epilogue, scattered = (
        sum(s * c[i] for s, c in zip(shares, costs, strict=True)) for i in (0, 1)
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
        sides["i"],
        sides["j"],
        epilogue,
        plan.copies,
        serial or plan.promotes,
        chases,
        scattered,
        passes,
        crowded,
    )


def seconds(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    fusion, fit = oriented(fusion, config), FIT
    m, n, k = config.block_m, config.block_n, config.block_k
    columns, size = n * fusion.products, fusion.operand_type.itemsize / work.passes
    sharing = 1 if config.pingpong else 2  # Warpgroups at work on one tile.
    left, right = m * k * work.lhs.size, n * k * work.rhs.size
    stages = min(
        (device.shared_memory - 20000) // max((left + right) * config.rings, 1), config.stages
    )
    if stages <= config.rings or (config.rings > 1 and (work.copies or columns > 128)):
        return float("inf")
    if m * columns // sharing > 128 * 128 and (
        work.copies or work.lhs.instructions or work.crowded
    ):
        return float("inf")

    if k * size < 128:  # Rows of half a line waste memory's bursts.
        return float("inf")

    in_registers = work.lhs.instructions > 0 and size == 2
    # A narrow wgmma waits for its left operand, from shared memory or from registers.
    narrowest = fit["narrowest"] if in_registers else 32 + columns / 2
    tensor = m / 64 * k * size / 32 * max(columns, narrowest) / 2 * work.passes
    issue = k * (m * work.lhs.instructions + n * work.rhs.instructions * sharing) / 128
    alone = fit["step"] + tensor / sharing  # One warpgroup's own chain of work.
    if work.serial:
        alone += fit["serial"] + issue / sharing * fit["serial_issue"]
    elif in_registers:
        unit = min(config.unit_k, k * m // sharing // 128)
        alone = (
            fit["step"]
            + tensor / sharing * fit[f"blocked{max(unit, 16)}"]
            + issue / sharing * fit["issue"]
        )
        alone += m / sharing / 64 * k / unit * fit["unit"]
    shared = {"": 0.0, "m": right, "n": 0.0 if work.copies else left}[config.cluster]
    feed = (left + right - shared * fit["multicast"]) / fit[
        "copy_rate" if work.copies else "tma_rate"
    ]
    latency = max(fit["latency"] / (stages - 1), fit["chase"] * work.chases)
    main = timing.overlapped(
        tensor, alone, issue * fit["throughput"], feed, latency
    ) * timing.steps(fusion, config)

    elements = m * n / 128
    epilogue = (
        fit["tile"]
        + elements * work.epilogue * fit["epilogue" if config.pingpong else "shared_epilogue"]
    )
    epilogue = epilogue * fusion.r + elements * work.scattered * fit["scattered"]
    epilogue += timing.result_bytes(fusion) / timing.tiles(fusion, config) / fit["store_rate"]
    turns = ceil_div(timing.tiles(fusion, config, config.cluster), device.cores)
    cycles = main + epilogue
    if config.rings > 1:
        together = timing.overlapped(tensor, feed) * timing.steps(fusion, config) * fit["together"]
        cycles = timing.overlapped(ceil_div(turns, 2) * cycles, turns * together + epilogue)
    elif config.pingpong:
        cycles += (turns - 1) * timing.overlapped(
            main + fit["interference"] * epilogue, (main + epilogue) / 2
        )
    else:
        cycles *= turns
    start = (fit["start"] + fit["cluster_start"] * bool(config.cluster)) * 1e-6
    # Too few blocks cannot keep enough loads in flight to use all of the bandwidth.
    busy = min(timing.tiles(fusion, config) / device.cores, 1)
    cycles = timing.overlapped(
        cycles, timing.least_bytes(fusion) / (busy * device.cores * fit["memory_rate"])
    )
    total = timing.finish(fusion, config, device, cycles * fit["clock"], start, fit["bandwidth"])
    if config.repack:
        padded = sum(fusion.inputs[number].nbytes for number in unaligned_inputs(fusion))
        total += timing.xla_pass(2 * padded, device)
    return total
