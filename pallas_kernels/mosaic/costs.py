"""The configs worth trying on Hopper, and a model of the time of each.

Times are in cycles of one core. The constants were fitted to measurements on an H100.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from analysis import dtypes
from analysis.gemm import GemmFusion
from analysis.nodes import Load
from analysis.terms import find
from pallas_kernels import timing
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.epilogue import has_lines
from pallas_kernels.mosaic.plan import Fragment, Operand, Plan, Route
from pallas_kernels.mosaic.repack import unaligned_inputs
from pallas_kernels.program import lanes_of, oriented
from pallas_kernels.schedule import ceil_div
from pallas_kernels.work import Side, Work, instructions

_STAGES = 8  # Or as many as fit.
_GATHER = 14  # Instructions' worth of time for an element of an operand from global memory.


def families(fusion: GemmFusion) -> Iterator[MosaicConfig]:
    """One config for each orientation and repacking. The others of its family do the same work."""
    for swap, repack in itertools.product((False, True), {False, bool(unaligned_inputs(fusion))}):
        turned = fusion.transposed if swap else fusion
        limit = 128 // turned.products // (2 if turned.r > 1 or turned.operand_type in dtypes.FP8 else 1)
        block_n = max(16, min(timing.power_above(turned.n), timing.power_above(limit + 1) // 2))
        block_k = 128 // turned.operand_type.itemsize
        yield MosaicConfig(128, block_n, block_k, _STAGES, swap=swap, pingpong=True, repack=repack)


def configs(fusion: GemmFusion, family: MosaicConfig, device: Device) -> Iterator[MosaicConfig]:
    turned = oriented(fusion, family)
    rows, columns = timing.typical_extents(turned)
    widths = [n for n in (8, 16, 32, 64, 128, 192, 256) if n < 2 * columns + 8 or n <= 16]
    widths = [n for n in widths if n * turned.products <= 256][-4:]
    for (block_m, pingpong), block_n, depth in itertools.product(
        ((64, True), (128, True), (128, False), (256, False)), widths, (1, 2)
    ):
        block_k = family.block_k * depth
        own = block_m // (1 if pingpong else 2) * block_n * turned.products
        computes = any(not isinstance(x, Load) for x in turned.operands("lhs"))
        if own > 128 * (128 if computes else 192) or block_m >= 4 * max(rows, 48) or (depth > 1 and (own > 64 * 128 or turned.k <= block_k // 2)):
            continue
        config = dataclasses.replace(family, block_m=block_m, block_n=block_n, block_k=block_k, pingpong=pingpong)
        tiles = timing.tiles(turned, config)
        config = dataclasses.replace(config, band=timing.band(turned, config))
        for split_k in timing.splits(turned, config, device.cores):
            yield dataclasses.replace(config, split_k=split_k)
        if tiles > device.cores and own >= 64 * 128:
            for axis, extent, block in (("m", rows, block_m), ("n", columns, block_n)):
                if extent > block:
                    yield dataclasses.replace(config, cluster=axis)


def work(plan: Plan) -> Work:
    config, sides = plan.config, {}

    def cost(operand: Operand, lane: str, bits: dict[int, int]) -> float:
        if operand.route is Route.DIRECT:
            return 0
        loads = [x for x in find(operand.node, Load) if len(lanes_of(x)) > 1]
        reads = sum(3 if load.array < 0 else _GATHER for load in loads)
        reads += sum({16: -0.8, 8: 1.2, 4: 0.6}[bits[x.tile]] for x in find(operand.node, Fragment))
        return instructions(operand.node) + reads + (4 if operand.route is Route.STAGED else 0.4)

    for lane, block, name in (("i", config.block_m, "a"), ("j", config.block_n, "b")):
        size = count = 0.0
        for stretch in plan.stretches:
            share = stretch.k.loop.extent / plan.fusion.k
            tiles = [tile.layout for tile in stretch.tiles if lane in tile.lanes]
            size += share * sum(t.rows * t.width for t in tiles) / (block * config.block_k)
            bits = {number: dtypes.bits(tile.dtype) for number, tile in enumerate(stretch.tiles)}
            count += share * sum(cost(x, lane, bits) for x in {getattr(p, name) for p in stretch.products})
        sides[lane] = Side(size, count)
    stores = plan.outputs.stores
    epilogue = instructions(([store.value for store in stores], plan.outputs.summed))
    epilogue += 2 * sum(len(lanes_of(x)) > 1 for x in find([store.value for store in stores], Load))
    for store in stores:
        if len(lanes_of(store.address)) > 1:
            epilogue += 1.5 if has_lines(plan, store) else 8
    serial = any(x.route is Route.STAGED for stretch in plan.stretches for x in stretch.operands)
    return Work(sides["i"], sides["j"], epilogue, plan.copies, serial or plan.promotes)


def seconds(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    fusion = oriented(fusion, config)
    m, n, k = config.block_m, config.block_n, config.block_k
    columns, size = n * fusion.products, fusion.operand_type.itemsize
    # A narrow wgmma waits for its left operand, from shared memory or from registers.
    narrowest = 32 if work.lhs.instructions and size == 2 else 32 + columns / 2
    tensor = m / 64 * k * size / 32 * max(columns, narrowest) / 2
    issue = k * (m * work.lhs.instructions + n * work.rhs.instructions * (1 if config.pingpong else 2)) / 128
    issue *= 2 if config.pingpong and issue > tensor else 1.15
    left, right = m * k * work.lhs.size, n * k * work.rhs.size
    if (left + right) * 2 > device.shared_memory - 20000:
        return float("inf")
    shared = {"": 0.0, "m": right, "n": 0.0 if work.copies else left}[config.cluster]
    feed = (left + right - shared / 2) / (48 if work.copies else 58)
    step = 40 + (max(tensor + issue + 200, feed) if work.serial else timing.overlapped(tensor, issue, feed))
    main = step * timing.steps(fusion, config)
    epilogue = (500 + m * n * work.epilogue / 128 * (1.6 if config.pingpong else 1.2)) * fusion.r
    epilogue += timing.result_bytes(fusion) / timing.tiles(fusion, config) / 24
    turns = ceil_div(timing.tiles(fusion, config, config.cluster), device.cores)
    if config.pingpong:
        cycles = turns * timing.overlapped(main, (main + epilogue) / 2) + min(epilogue, main / 2 + epilogue / 2)
    else:
        cycles = turns * (main + epilogue)
    total = timing.finish(fusion, config, device, cycles, start=3.2e-6 + 0.7e-6 * bool(config.cluster))
    padded = [fusion.inputs[i].nbytes for i in unaligned_inputs(fusion)] if config.repack else []
    return total + sum(timing.xla_pass(2 * size, device) for size in padded)
