"""The Triton configs worth trying, and a model of the time of each.

Times are in cycles of one SM at its sustained clock, and rates in bytes a cycle for one SM.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from analysis import dtypes
from analysis.dtypes import F32
from analysis.ir.gemm import GemmFusion
from analysis.ir.index import Read, coordinate, substitute
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import find
from pallas_kernels.config import TritonConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import Side, Work, instructions, matrices, vector_bytes
from pallas_kernels.device import Device
from pallas_kernels.scalar.numerics import Numerics
from pallas_kernels.tiling.schedule import ceil_div
from pallas_kernels.tiling.tiler import holds_runs, oriented, running_sums

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64))
_WIDE = ((64, 256), (64, 512), (16, 256), (16, 512))  # For a statistic of a long row.
_THIN = (
    (16, 128),
    (16, 64),
    (32, 128),
    (128, 32),
    (128, 16),
    (64, 16),
    (16, 32),
    (16, 16),
    (32, 32),
)

# Instructions' worth of time for an element of a TF32 operand that is not stored along k.
# The tensor cores take no other order, so it goes through registers and shared memory once more.
_TRANSPOSING = 11
_TF32_ROUNDING = 4  # The same, to round any f32 operand.
_NARROW_LOAD, _ELEMENT_LOAD = 3, 10  # For a load of under 16 bytes, and of under 4.
_ATOMIC = 20  # For an element that is added to memory by itself.
_OTHER_REGISTERS = 56  # Those of a thread that hold no accumulator.


@dataclasses.dataclass
class Rates:
    """What no device reports about itself. `python -m benchmarks.fit` fits it on an H100."""

    launch_us: float = 1.07
    bandwidth_share: float = 0.89
    full_f32_slowdown: float = 20  # Against TF32 on the tensor cores.
    mma_slowdown: float = 6.04  # A tile under 64 rows cannot use wgmma.
    wgmma_wait_share: float = 0.386  # Of the tensor cores' time, what a block's threads wait for.
    issue_cycles: float = 2.165  # For an instruction of a prologue.
    shared_issue_cycles: float = 1.908  # The same, among other blocks on the SM.
    step_cycles: float = 228.9
    load_rate: float = 100.5
    latency_cycles: float = 536.5  # Of a step's loads, if they go straight to shared memory.
    register_latency_cycles: float = 1015  # If they go through registers.
    serial_share: float = 0.756  # Of a step's work, what cannot start before its loads end.
    tile_cycles: float = 760.4
    epilogue_cycles: float = 2.702  # For an instruction.
    store_rate: float = 21.55
    occupancy_power: float = 0.434  # An epilogue shrinks by the blocks on an SM to this power.


RATES = Rates()


def families(fusion: GemmFusion) -> Iterator[TritonConfig]:
    """The product as written, and transposed for a prologue on the right or columns' statistics."""
    yield TritonConfig(128, 128, 64, 3)
    plain = [all(isinstance(x, Load) for x in fusion.operands(side)) for side in ("lhs", "rhs")]
    has_reason = plain == [True, False] or any(axis == "m" for axis, _ in fusion.runs)
    if has_reason and not fusion.sums_rows:
        yield TritonConfig(128, 128, 64, 3, swap=True)


def configs(fusion: GemmFusion, family: TritonConfig, device: Device) -> Iterator[TritonConfig]:
    turned = oriented(fusion, family)
    rows, columns = timing.typical_extents(turned)
    size = turned.operand_type.itemsize
    accumulators = turned.products + running_sums(turned)
    gathers = bool(find(turned.operands("lhs"), Read))
    tiles = (*_TILES, *_THIN, *(_WIDE if turned.runs else ()))
    for (m, n), depth in itertools.product(tiles, (128, 256)):
        elements = m * n * accumulators * (4 if turned.exact else 1)
        depth //= max(n // 256, 1)  # Or too few stages would fit.
        k = max(min(depth // size, timing.power_above(turned.k)), 32 if size == 1 else 16)
        wasteful = (m > 16 and m >= 2 * rows) or (n > 16 and n >= 2 * columns)
        warps = 8 if elements >= 128 * 128 and max(m, n // 2) >= 128 else 4
        # An address for each gathered row would not fit beside the sums.
        wasteful |= m > 16 * warps and gathers
        if (
            wasteful
            or (elements > 128 * 256 and m * n > 256)
            or (depth > 128 and (m * n > 64 * 64 or k * size < depth))
        ):
            continue
        config = dataclasses.replace(family, block_m=m, block_n=n, block_k=k, warps=warps)
        if not holds_runs(turned, config):
            continue
        stage = _stage_bytes(turned, config)
        room = device.shared_memory - 4 * m * n // 2 * (
            stage > (m + n * turned.products) * k * size
        )
        stages = min(3 if m * n == 128 * 128 else 4, room // stage)
        if stages >= 2 or m * n <= 256:
            config = dataclasses.replace(
                config, stages=max(stages, 1), band=timing.band(turned, config)
            )
            for split_k in timing.splits(turned, config, 2 * device.cores):
                yield dataclasses.replace(config, split_k=split_k)


def _stage_bytes(fusion: GemmFusion, config: TritonConfig) -> int:
    """At least what Triton keeps in shared memory for a step: each load and computed operand."""
    total = 0
    for loop in fusion.loops:
        size = 0
        for nodes, axis, block in (
            (loop.lhs, "m", config.block_m),
            (loop.rhs, "n", config.block_n),
        ):
            loads = matrices(fusion, nodes, axis, (block, config.block_k))
            computed = sum(
                node.dtype.itemsize for node in set(nodes) if node not in loads or node.dtype == F32
            )
            size += (
                block
                * config.block_k
                * (sum(x.dtype.itemsize for x in loads) + computed // 2 + bool(computed % 2))
            )
        total = max(total, size)
    return total


def work(fusion: GemmFusion) -> Work:
    lanes = {
        name: coordinate(lane, 2**20) for name, lane in (("m", "i"), ("n", "j"), ("k", "lane"))
    }

    def count(nodes: tuple[Node, ...]) -> float:
        numerics = Numerics(nodes, native_fp8=True)
        return instructions(substitute(tuple(numerics.in_memory(x) for x in nodes), lanes))

    sides = []
    for side, axis in (("lhs", "m"), ("rhs", "n")):
        size = cost = 0.0
        for loop in fusion.loops:
            nodes, share = tuple(set(getattr(loop, side))), loop.extent / fusion.k
            loads = matrices(fusion, nodes, axis)
            cost += share * (
                count(nodes) - len(loads) + _TF32_ROUNDING * (fusion.operand_type == F32)
            )
            for load in loads:
                bits = dtypes.bits(load.dtype)
                width = vector_bytes(
                    load.address, bits, ((axis, fusion.extents[axis]), ("k", loop.extent))
                )
                size += share * bits / 8
                if fusion.operand_type == F32 and not fusion.exact:
                    along_k = vector_bytes(load.address, bits, (("k", loop.extent),))
                    cost += share * _TRANSPOSING * (along_k < width)
                if width < 4 or bits == 4:
                    cost += share * _ELEMENT_LOAD
                elif width < 16:
                    cost += share * _NARROW_LOAD
        sides.append(Side(size, max(cost, 0)))
    writes = [write for result in fusion.results for write in result.writes]
    epilogue = count(tuple(write.value for write in writes)) + 2 * len(writes)
    epilogue += _ATOMIC * sum(len(update.writes) for update in fusion.updates if update.adds)
    return Work(sides[0], sides[1], epilogue, copies=True)


def _resident(fusion: GemmFusion, config: TritonConfig, loaded: float, device: Device) -> int:
    """How many blocks share an SM, if each loads `loaded` bytes a step."""
    threads = 32 * config.warps
    registers = config.block_m * config.block_n * fusion.products + _OTHER_REGISTERS * threads
    room = min(device.shared_memory / max(loaded * config.stages, 1), 65536 / registers, 8)
    return max(min(int(room), ceil_div(timing.tiles(fusion, config), device.cores)), 1)


def seconds(fusion: GemmFusion, config: TritonConfig, work: Work, device: Device) -> float:
    fusion = oriented(fusion, config)
    m, n, k = config.block_m, config.block_n, config.block_k
    columns, size = n * fusion.products, fusion.operand_type.itemsize
    tiles, trips = timing.tiles(fusion, config), timing.trips(fusion, config)
    slowdown = RATES.full_f32_slowdown if fusion.exact else 1 if m >= 64 else RATES.mma_slowdown
    tensor = m / 64 * k * size / 32 * max(columns, 32 + columns / 2) / 2 * slowdown
    instructions = k * (m * work.lhs.instructions + n * work.rhs.instructions) / 128
    loaded = k * (m * work.lhs.size + n * work.rhs.size)

    # Blocks on one SM hide each other's waits: for memory, for prologues and for epilogues.
    resident = _resident(fusion, config, loaded, device)
    issue = instructions * (RATES.issue_cycles if resident == 1 else RATES.shared_issue_cycles)
    busy = timing.overlapped(tensor * RATES.wgmma_wait_share + issue, loaded / RATES.load_rate)
    latency = RATES.register_latency_cycles if instructions else RATES.latency_cycles
    waiting = (latency + busy * RATES.serial_share) / resident
    step = timing.overlapped(busy + RATES.step_cycles, waiting)

    finishing = m * n * work.epilogue / 128 * trips.epilogues
    epilogue = RATES.tile_cycles + finishing * RATES.epilogue_cycles
    epilogue += timing.result_bytes(fusion) / tiles / RATES.store_rate
    tile = step * trips.steps + epilogue / resident**RATES.occupancy_power
    tile = max(tile, tensor * trips.steps)
    cycles = ceil_div(tiles, device.cores) * tile
    launch = RATES.launch_us * 1e-6
    return timing.finish(fusion, config, device, cycles, launch, RATES.bandwidth_share)
