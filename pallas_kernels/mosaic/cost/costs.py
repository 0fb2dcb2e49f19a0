"""A model of the time of a Hopper kernel.

Times are in cycles of one core. The constants were fitted to measurements on an H100.
"""

from __future__ import annotations

import math

from analysis.ir.gemm import GemmFusion
from pallas_kernels.config import MosaicConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import Work
from pallas_kernels.device import Device
from pallas_kernels.mosaic.plan.repack import unaligned_inputs
from pallas_kernels.mosaic.plan.routes import accumulators, stages
from pallas_kernels.mosaic.plan.traffic import LINE
from pallas_kernels.tiling.tiler import oriented

_THROTTLED = 4e-4  # Seconds of products.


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
