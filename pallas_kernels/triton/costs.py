"""The Triton configs worth trying, and a model of the time of each.

Times are in cycles of one core. The constants were fitted to measurements on an H100.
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
from pallas_kernels.tiling.tiler import oriented, running_sums

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64))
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

FIT = {
    "clock": 0.386, "bandwidth": 0.89, "start": 1.07, "exact": 20.0, "mma": 6.04,
    "issue": 5.61, "hidden": 0.881, "load_rate": 38.8, "wait": 1390.0, "computed_wait": 2630.0,
    "exposed": 0.756, "step": 593.0, "epilogue": 7.0, "store_rate": 8.32, "tile": 1970.0,
    "sharing": 0.434,
}  # fmt: skip


def families(fusion: GemmFusion) -> Iterator[TritonConfig]:
    """The product as written, and transposed if that puts the only prologue on the left."""
    yield TritonConfig(128, 128, 64, 3)
    plain = [all(isinstance(x, Load) for x in fusion.operands(side)) for side in ("lhs", "rhs")]
    if plain == [True, False]:
        yield TritonConfig(128, 128, 64, 3, swap=True)


def configs(fusion: GemmFusion, family: TritonConfig, device: Device) -> Iterator[TritonConfig]:
    turned = oriented(fusion, family)
    rows, columns = timing.typical_extents(turned)
    size = turned.operand_type.itemsize
    accumulators = turned.products + running_sums(turned)
    for (m, n), depth in itertools.product((*_TILES, *_THIN), (128, 256)):
        elements = m * n * accumulators * (4 if turned.exact else 1)
        k = max(min(depth // size, timing.power_above(turned.k)), 32 if size == 1 else 16)
        wasteful = (m > 16 and m >= 2 * rows) or (n > 16 and n >= 2 * columns)
        warps = 8 if elements >= 128 * 128 and m >= 128 else 4
        # An address for each gathered row would not fit beside the sums.
        wasteful |= m > 16 * warps and bool(find(turned.operands("lhs"), Read))
        if (
            wasteful
            or (elements > 128 * 256 and m * n > 256)
            or (depth > 128 and (m * n > 64 * 64 or k * size < depth))
        ):
            continue
        config = dataclasses.replace(family, block_m=m, block_n=n, block_k=k, warps=warps)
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
            cost += share * (count(nodes) - len(loads) + 4 * (fusion.operand_type == F32))
            for load in loads:
                bits = dtypes.bits(load.dtype)
                width = vector_bytes(
                    load.address, bits, ((axis, fusion.extents[axis]), ("k", loop.extent))
                )
                size += share * bits / 8
                if fusion.operand_type == F32 and not fusion.exact:
                    along_k = vector_bytes(load.address, bits, (("k", loop.extent),))
                    cost += share * _TRANSPOSING * (along_k < width)
                cost += share * (
                    0 if width == 16 and bits > 4 else 10 if width < 4 or bits == 4 else 3
                )
        sides.append(Side(size, max(cost, 0)))
    writes = [write for result in fusion.results for write in result.writes]
    epilogue = count(tuple(write.value for write in writes)) + 2 * len(writes)
    return Work(sides[0], sides[1], epilogue, copies=True)


def seconds(fusion: GemmFusion, config: TritonConfig, work: Work, device: Device) -> float:
    fusion, fit = oriented(fusion, config), FIT
    m, n, k = config.block_m, config.block_n, config.block_k
    columns, size = n * fusion.products, fusion.operand_type.itemsize
    slowdown = fit["exact"] if fusion.exact else 1 if m >= 64 else fit["mma"]
    tensor = m / 64 * k * size / 32 * max(columns, 32 + columns / 2) / 2 * slowdown
    issue = k * (m * work.lhs.instructions + n * work.rhs.instructions) / 128 * fit["issue"]
    loaded = k * (m * work.lhs.size + n * work.rhs.size)
    registers = (m * columns / (32 * config.warps) + 56) * 32 * config.warps
    tiles = timing.tiles(fusion, config)
    room = min(device.shared_memory / max(loaded * config.stages, 1), 65536 / registers, 8)
    resident = max(min(int(room), ceil_div(tiles, device.cores)), 1)
    # Blocks on one core hide each other's waits: for memory, for prologues and for epilogues.
    busy = timing.overlapped(
        tensor + issue * (1 if resident == 1 else fit["hidden"]), loaded / fit["load_rate"]
    )
    wait = fit["computed_wait"] if work.lhs.instructions + work.rhs.instructions else fit["wait"]
    step = timing.overlapped(busy + fit["step"], (wait + busy * fit["exposed"]) / resident)
    epilogue = m * n * work.epilogue / 128 * fusion.r * fit["epilogue"]
    epilogue += timing.result_bytes(fusion) / tiles / fit["store_rate"]
    tile = (
        step * timing.steps(fusion, config) + (fit["tile"] + epilogue) / resident ** fit["sharing"]
    )
    cycles = ceil_div(tiles, device.cores) * max(
        tile * fit["clock"], tensor * timing.steps(fusion, config)
    )
    return timing.finish(fusion, config, device, cycles, fit["start"] * 1e-6, fit["bandwidth"])
