"""A model of the time of a Hopper kernel.

A step of k takes as long as the slowest of its resources: the tensor cores, a warpgroup's own
instructions, TMA, shared memory, or the latency that its stages cannot cover. Times are in cycles
of one SM, and rates in bytes a cycle for one SM.
"""

from __future__ import annotations

import dataclasses
import math

from analysis.ir.gemm import GemmFusion
from pallas_kernels.config import MosaicConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import Work
from pallas_kernels.device import Device
from pallas_kernels.mosaic.plan.prepare import Prepared
from pallas_kernels.mosaic.plan.repack import unaligned_inputs
from pallas_kernels.mosaic.plan.routes import accumulators, stages
from pallas_kernels.mosaic.plan.traffic import LINE, PREFETCHED
from pallas_kernels.tiling.tiler import oriented

_THROTTLED_SECONDS = 4e-4  # Products that last longer run at the pace that power allows.


@dataclasses.dataclass
class Rates:
    """What no device reports about itself. `python -m benchmarks.fit` fits it on an H100."""

    # The sustained clock, at which `Device.flops` holds, over the clock of a kernel's cycles.
    clock_ratio: float = 0.785
    launch_us: float = 1.75
    cluster_launch_us: float = 1.99  # In addition.

    step_cycles: float = 147  # A warpgroup's barriers in each step.
    cluster_step_cycles: float = 26.7  # Waiting for the other block of a cluster.
    narrowest_columns: float = 16  # A wgmma from registers takes as long as for this many.
    issue_cycles: float = 2  # For a prologue's instruction, on the warpgroup that multiplies.
    unit_cycles: float = 1  # To start the products of each `unit_k` of a prologue.
    contention_cycles: float = 0.283  # What such an instruction takes from the other warpgroup.
    staged_step_cycles: float = 194  # To hand an operand over through shared memory.
    staged_issue_cycles: float = 10  # For an instruction of such an operand.
    two_rings_cycles: float = 1.41  # For each cycle of products, when two rings take turns.

    tma_rate: float = 52.6
    unpaused_tma_rate: float = 50.58  # In ping-pong, where no epilogue lets the ring fill up.
    shared_memory_rate: float = 141
    lone_sm_rate: float = 84.5  # The most that one SM draws from memory.
    padded_slowdown: float = 1.05  # Stages that are mostly padding keep fewer bytes in flight.
    power_cycles: float = 0.000619  # What each byte from L2 takes from the clock.
    latency_cycles: float = 2390  # From issuing a stage's loads to using them.
    gather_cycles: float = 750  # To read a step's indices before its rows.
    multicast_saving: float = 0.291  # Bytes saved for each that a cluster shares.
    cp_async_bytes: float = 0.379  # Extra bytes for each that threads copy, and not TMA.
    narrow_strip_bytes: float = 0.11  # Bytes lost for each that a strip leaves of its lines.

    tile_cycles: float = 289  # To start and end an epilogue.
    tile_table_cycles: float = 842  # A ragged tile first waits for its table.
    epilogue_cycles: float = 2.34  # For an instruction, on one warpgroup.
    shared_epilogue_cycles: float = 1.31  # On two.
    panel_load_cycles: float = 948  # To wait for a load of 64 x 64 elements.
    scattered_cycles: float = 40  # For an access that is not in whole lines.
    scattered_bytes: float = 1.63  # What each byte of those takes from the other's loads.
    store_rate: float = 68.4


RATES = Rates()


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


def _tensor_cycles(fusion: GemmFusion, config: MosaicConfig, work: Work) -> float:
    """The tensor cores' time for one step."""
    columns, size = config.block_n * fusion.products, fusion.operand_type.itemsize
    in_registers = work.lhs.instructions > 0 and size / work.passes >= 2
    # A narrow wgmma waits for its left operand, from shared memory or from registers.
    narrowest = RATES.narrowest_columns if in_registers else 32 + columns / 2
    wgmmas = config.block_m / 64 * config.block_k * size / 32
    return wgmmas * max(columns, narrowest) / 2


def _fetched_bytes(config: MosaicConfig, work: Work) -> tuple[float, float]:
    """What one step takes from L2, and how much of that threads copy."""
    left, right = (
        block * config.block_k * side.size * (1 + side.straddles)
        for block, side in ((config.block_m, work.lhs), (config.block_n, work.rhs))
    )
    copied = left * work.lhs.copied, right * work.rhs.copied
    shared = {"": 0.0, "m": right - copied[1], "n": left - copied[0]}[config.cluster]
    return left + right - shared * RATES.multicast_saving, sum(copied)


def _step(
    fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device, stored: float
) -> tuple[float, float]:
    """The cycles of one step of k, and those that two rings could not hide from each other.

    `stored` is the bytes of an epilogue that compete with its loads.
    """
    m, n, k, sharing = config.block_m, config.block_n, config.block_k, config.sharing
    size = fusion.operand_type.itemsize
    tensor = _tensor_cycles(fusion, config, work)
    instructions = k * (m * work.lhs.instructions + n * work.rhs.instructions * sharing) / 128
    warpgroup = tensor / sharing + RATES.step_cycles
    if work.serial:
        warpgroup += RATES.staged_step_cycles + instructions / sharing * RATES.staged_issue_cycles
    elif work.lhs.instructions:
        warpgroup += instructions / sharing * RATES.issue_cycles
        warpgroup += k / config.unit_k * RATES.unit_cycles

    fetched, copied = _fetched_bytes(config, work)
    is_unpaused = config.pingpong and not config.cluster
    tma = fetched + stored + copied * RATES.cp_async_bytes
    tma /= RATES.unpaused_tma_rate if is_unpaused else RATES.tma_rate
    # A tile is written and read once, and each 64 rows read all of the right operand.
    shared = k * (2 * m * work.lhs.size + n * work.rhs.size + m / 64 * n * fusion.products * size)
    latency = RATES.latency_cycles / (_stages(config, work, device) - 1)
    latency = max(latency, RATES.gather_cycles * work.chases)

    cycles = timing.overlapped(
        tensor, warpgroup, instructions, tma, shared / RATES.shared_memory_rate, latency
    )
    cycles += fetched * RATES.power_cycles + instructions * RATES.contention_cycles
    # Waiting costs nothing once power sets the pace.
    if config.cluster and not config.pingpong and fusion.flops < _THROTTLED_SECONDS * device.flops:
        cycles += RATES.cluster_step_cycles
    return cycles, timing.overlapped(tensor, tma) * RATES.two_rings_cycles


def _epilogue(fusion: GemmFusion, config: MosaicConfig, work: Work, moved: float) -> float:
    """The cycles of a tile's epilogue, which reads and writes `moved` bytes."""
    elements = config.block_m * config.block_n / 128  # For each thread of a warpgroup.
    pace = RATES.epilogue_cycles if config.pingpong else RATES.shared_epilogue_cycles
    panels = config.rows // 64 * math.ceil(config.block_n / 64)
    rounds = timing.trips(fusion, config).epilogues
    # Half of what is already in shared memory still takes the stores' time.
    waited_for = max(moved - 128 * elements * work.brought / 2, 0)
    return (
        (RATES.tile_cycles + elements * work.epilogue * pace) * rounds
        + RATES.tile_table_cycles * bool(fusion.partition)
        + elements * work.scattered * RATES.scattered_cycles
        + panels * math.sqrt(work.loads) * RATES.panel_load_cycles  # Their waits overlap in part.
        + waited_for / RATES.store_rate
    )


def _stalled(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    """The cycles for what an epilogue reads beyond its prefetch, if no products run meanwhile."""
    if config.pingpong or not work.loads:
        return 0
    read = timing.result_bytes(fusion) - timing.written_bytes(fusion)
    late = read / timing.tiles(fusion, config) - config.block_m * config.block_n * work.brought
    seconds = max(late - config.sharing * PREFETCHED, 0) * device.cores / device.bandwidth
    return seconds / timing.cycle(device) / RATES.clock_ratio


def _bandwidth_share(fusion: GemmFusion, config: MosaicConfig, work: Work) -> float:
    """The share of memory's bandwidth that a kernel gets. Strips narrower than a line lose some."""
    sides = (work.lhs, fusion.m, config.block_m), (work.rhs, fusion.n, config.block_n)
    unused = sum(
        side.size * extent * max(LINE / (side.strip * block) - 1, 0)
        for side, extent, block in sides
        if side.strip and extent > block
    )
    read = sum(side.size * extent for side, extent, _ in sides)
    return 1 / (1 + RATES.narrow_strip_bytes * (unused and unused / read))


def _busiest_sm(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    """The cycles of all the tiles that one SM computes."""
    steps = timing.trips(fusion, config).steps
    moved = timing.result_bytes(fusion) / timing.tiles(fusion, config)
    stored = moved * min(work.scattered, 1) * RATES.scattered_bytes * config.pingpong
    loop, unhidden = (x * steps for x in _step(fusion, config, work, device, stored / steps))
    epilogue = _epilogue(fusion, config, work, moved) + _stalled(fusion, config, work, device)
    waves = timing.tiles(fusion, config, config.cluster) / device.cores
    # The number of ragged tiles is not known, so the last wave is half empty on average.
    turns = waves + 0.5 if fusion.partition and waves > 1 else math.ceil(waves)
    tile = loop + epilogue
    if config.rings > 1:
        return timing.overlapped(math.ceil(turns / 2) * tile, turns * unhidden + epilogue)
    if config.pingpong:
        return tile + (turns - 1) * timing.overlapped(loop, tile / 2)
    return turns * tile


def seconds(fusion: GemmFusion, config: MosaicConfig, work: Work, device: Device) -> float:
    fusion = oriented(fusion, config)
    if _is_hopeless(fusion, config, work, device):
        return math.inf
    # Too few blocks cannot keep enough loads in flight to use all of the bandwidth.
    busy = min(timing.tiles(fusion, config), device.cores)
    starved = timing.least_bytes(fusion) / (busy * RATES.lone_sm_rate)
    cycles = timing.overlapped(_busiest_sm(fusion, config, work, device), starved)
    launch = (RATES.launch_us + RATES.cluster_launch_us * bool(config.cluster)) * 1e-6
    share = _bandwidth_share(fusion, config, work)
    total = timing.finish(fusion, config, device, cycles * RATES.clock_ratio, launch, share)
    if 2 * fusion.m <= config.block_m:
        total *= RATES.padded_slowdown
    if config.prepare:
        fusion = (prepared := Prepared(fusion)).fusion
        total += sum(timing.xla_pass(2 * fusion.inputs[i].nbytes, device) for i in prepared.arrays)
    if config.repack:
        padded = sum(fusion.inputs[number].nbytes for number in unaligned_inputs(fusion))
        total += timing.xla_pass(2 * padded, device)
    return total
