"""The configs worth trying for a chain, and the time of each.

A tile of scores keeps three units of an SM busy: the tensor cores, the schedulers that issue all
other instructions, and the unit that takes exponentials. The busiest sets the pace.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from analysis.dtypes import F32
from analysis.ir.chain import Chain, Decay, Inner, Total, extent_of
from analysis.ir.index import coordinate, substitute
from analysis.ir.nodes import Apply, Load
from analysis.ir.terms import find, rewrite
from pallas_kernels.chains import lowering
from pallas_kernels.chains.prepass import is_often_repeated, is_turned, score_strides
from pallas_kernels.chains.program import lowered_writes
from pallas_kernels.chains.skipping import TileTable, tile_table
from pallas_kernels.config import ChainConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import instructions
from pallas_kernels.device import Device
from pallas_kernels.tiling.program import Variable
from pallas_kernels.tiling.schedule import ceil_div

# What one SM does in a cycle. A cycle is the time of 4,096 16-bit FLOPs on its tensor cores.
_FLOPS, _INSTRUCTIONS, _EXPONENTIALS = 4096, 128, 16
# By the warpgroups that compute on an SM, the share of the tensor cores' and of the schedulers'
# peak that a kernel reaches, and how much of the shorter time it hides under the longer.
_TENSOR_EFFICIENCY = {"mosaic": 0.9, "triton": 0.75}
_ISSUE_EFFICIENCY = {1: 0.5, 2: 0.6, 3: 0.7, 4: 0.8}
_HIDDEN = {"mosaic": 0.75, "triton": 0.3}
_TILE_CYCLES = 1500  # To start and to store a tile of rows.
_F32_SLOWDOWN, _EXACT_SLOWDOWN = 2, 20
# Triton rounds each f32 element of a right operand in registers, and stores it for wgmma by itself.
_TF32_OPERAND_CYCLES = 0.5
# Registers that a thread needs beside its tiles, for addresses and for a row's values.
_SPARE_REGISTERS = 30
_CONSUMER_REGISTERS = {1: 232, 2: 240, 3: 160, 4: 112}


def _widths(chain: Chain) -> tuple[int, int]:
    """The columns of all totals that are tiles, and of the left operands that are computed."""
    totals = sum(extent_of(t.axis) for t in chain.totals if t.values)
    computed = (x for x in chain.inners if isinstance(x.lhs, Apply) or x.lhs.dtype == F32)
    held = (extent_of(x.axis) * x.lhs.dtype.itemsize // 4 for x in computed if "n" in x.names)
    return totals, sum(held)


def registers(chain: Chain, block_n: int, overlap: bool) -> int:
    """What a thread of a warpgroup with 64 rows needs. A weight takes the place of its score."""
    scores = sum("n" in inner.names for inner in chain.inners) + chain.keeps_n * len(chain.totals)
    weights = sum(t.values.dtype.itemsize for t in chain.totals if t.values) / 4
    columns = sum(_widths(chain)) + block_n * (scores + weights * (1 if overlap else 0.25))
    return int(columns) // 2 + _SPARE_REGISTERS


def _splits(chain: Chain, config: ChainConfig, slots: int) -> list[int]:
    """How many blocks could share a tile of rows, for all SMs to have work.

    A second wave of blocks evens out their work, but is more to start and to join.
    """
    tiles, steps = chain.b * ceil_div(chain.m, config.block_m), chain.n // config.block_n
    if chain.keeps_n or tiles >= slots or not chain.totals:
        return [1]
    waves = (2,) if _is_uneven(chain) else (2, 1)
    return list(dict.fromkeys(max(min(n * slots // tiles, steps // 2, 64), 1) for n in waves))


def _mosaic(chain: Chain, device: Device) -> Iterator[ChainConfig]:
    for consumers, block_n in itertools.product((2, 3, 4, 1), (128, 64, 32)):
        room = _CONSUMER_REGISTERS[consumers]
        is_hollow = 64 * (consumers - 1) >= chain.m or (block_n > 32 and block_n >= 2 * chain.n)
        if is_hollow or registers(chain, block_n, overlap=False) > room:
            continue
        if consumers == 1 and chain.m > 64:
            continue
        overlap = registers(chain, block_n, overlap=True) <= room
        # With several products of scores, a consumer has its own to run under its exponentials.
        pingpong = consumers == 2 and sum("n" in x.names for x in chain.inners) == 1
        config = ChainConfig("mosaic", 64 * consumers, block_n, 2)
        for split, stages in itertools.product(_splits(chain, config, device.cores), (4, 3, 2)):
            yield ChainConfig(
                "mosaic", 64 * consumers, block_n, stages, split, 4, pingpong, overlap
            )


def _triton(chain: Chain, device: Device) -> Iterator[ChainConfig]:
    size = chain.operand_type.itemsize
    widths = [timing.power_above(extent_of(x.axis)) for x in chain.inners]
    streamed = sum(widths) + sum(
        timing.power_above(extent_of(t.axis)) for t in chain.totals if t.values
    )
    # Warps that share few rows must exchange each statistic, so those tiles get fewer, and hide
    # their loads by running more blocks on an SM.
    tiles = ((128, 8), (64, 4), (32, 4), (16, 2))
    for (block_m, warps), block_n in itertools.product(tiles, (128, 64, 32, 16)):
        fits = (registers(chain, block_n, False) - _SPARE_REGISTERS) * block_m / (16 * warps) <= 176
        is_hollow = any(b > 16 and b >= 2 * n for b, n in ((block_m, chain.m), (block_n, chain.n)))
        room = device.shared_memory - size * block_m * (sum(widths) + 2 * block_n)
        nested = sum(extent_of(x.axis) * 256 for x in chain.inners if "n" not in x.names)
        stages = min(
            (room - size * nested // 2) // (size * block_n * streamed), 3 if warps > 2 else 2
        )
        is_least = block_m == block_n == 16
        if (fits and stages >= 2 and not is_hollow) or is_least:
            config = ChainConfig("triton", block_m, block_n, 1)
            for split in _splits(chain, config, 2 * device.cores if block_m < 64 else device.cores):
                yield ChainConfig("triton", block_m, block_n, max(stages, 1), split, warps)


def configs(backend: str, chain: Chain, device: Device) -> Iterator[ChainConfig]:
    for config in _mosaic(chain, device) if backend == "mosaic" else _triton(chain, device):
        yield config
        if _partial_bytes(chain, config) > least_bytes(chain):  # Idle SMs may cost less than that.
            yield dataclasses.replace(config, split=1)


@functools.lru_cache(maxsize=64)
def _work(chain: Chain) -> tuple[float, int]:
    """Instructions, and exponentials among them, for each score."""
    writes = lowered_writes(chain)
    totals = find(writes, Total)
    weights = tuple(total.weight for total in totals) or tuple(write.value for write in writes)
    special = [x for x in find(weights, Apply) if x.op.startswith("quick") and lowering.is_score(x)]
    decays = len(find(weights, Decay))
    held = {x: Variable(F32, "held", ("i", "j")) for x in find(weights, Inner)}
    lanes = {"m": coordinate("i", chain.m), "n": coordinate("j", chain.n)}
    count = instructions(substitute(rewrite(weights, held.get), lanes))
    return count + len(totals), len(special) + decays


@functools.lru_cache(maxsize=256)
def _table(chain: Chain, block_m: int, block_n: int) -> TileTable | None:
    if chain.keeps_n or chain.n <= block_n:
        return None
    totals = find(lowered_writes(chain), Total)
    return tile_table(chain, totals, ChainConfig("", block_m, block_n, 1))


def _is_uneven(chain: Chain) -> bool:
    """Whether some tiles of rows may visit more columns than others."""
    table = _table(chain, 128, 128)
    return table is not None and bool(table.digits or table.rows > 1)


def skipped_share(chain: Chain, block_m: int, block_n: int) -> float | None:
    """The share of the tiles that a kernel does not visit, or None if data decides."""
    table = _table(chain, block_m, block_n)
    if table is None:
        return 0.0
    return table.skipped_share if table.is_static else None


def least_bytes(chain: Chain) -> int:
    return chain.bytes_read(chain.results) + sum(result.array.nbytes for result in chain.results)


def _partial_bytes(chain: Chain, config: ChainConfig) -> int:
    """What the blocks that share a tile of rows store, for a later kernel to read and combine."""
    width = sum(extent_of(total.axis) if total.values else 1 for total in chain.totals)
    return (config.split > 1) * config.split * chain.b * chain.m * width * F32.itemsize


@functools.lru_cache(maxsize=64)
def _strided_loads(chain: Chain) -> int:
    """The elements of a row's operands that each lie in a sector of their own, over all of `r`.

    L1 takes a cycle for each.
    """
    count = 0
    for inner in chain.inners:
        for load in find(inner.lhs, Load):
            parts = [load.address.part(name) for name in ("m", inner.axis)]
            if all(x.terms and x.alignment * load.dtype.itemsize >= timing.SECTOR for x in parts):
                is_reloaded = not load.names.isdisjoint(chain.outer_digits)
                count += extent_of(inner.axis) * (chain.r if is_reloaded else 1)
    return count


@functools.lru_cache(maxsize=64)
def _score_sectors(chain: Chain) -> float:
    """The sectors that a score takes from biases that are not contiguous, at a cycle for each."""
    loads = (load for load in find(chain.results, Load) if not is_turned(chain, load))
    strides = ((min(score_strides(x).values(), default=1), x.dtype.itemsize) for x in loads)
    return sum(min(stride * size / timing.SECTOR, 1) for stride, size in strides if stride > 1)


def slowdown(chain: Chain) -> int:
    """How many times slower than 16-bit ones its products are."""
    if chain.operand_type != F32:
        return 1
    return _EXACT_SLOWDOWN if chain.exact else _F32_SLOWDOWN


def _triton_cycles(chain: Chain, config: ChainConfig) -> float:
    """What a step takes on Triton alone: to multiply its padding, and to round f32 operands."""
    axes = [x.axis for x in chain.inners if "n" in x.names]
    axes += [total.axis for total in chain.totals if total.values]
    width = sum(timing.power_above(extent_of(axis)) for axis in axes)
    padding = 2 * config.block_m * (width - chain.k) * slowdown(chain) / _FLOPS
    rounds = slowdown(chain) == _F32_SLOWDOWN and not is_often_repeated(chain, config.block_m)
    return config.block_n * (padding + rounds * width * _TF32_OPERAND_CYCLES)


def seconds(chain: Chain, config: ChainConfig, device: Device) -> float:
    """It counts on no data to hide tiles, only on masks of positions."""
    m, n, backend = config.block_m, config.block_n, config.backend
    count, exponentials = _work(chain)
    depth = chain.flops / chain.scores * slowdown(chain)
    # Each 64 rows read a product's left operand once for each tile, and a row has its own work.
    tensor = max(m, 32) * (n + 16) * depth / _FLOPS
    threads = m * n * max(count / _INSTRUCTIONS, exponentials / _EXPONENTIALS)
    threads += m * (_widths(chain)[0] + 100) / _INSTRUCTIONS
    warpgroups = m // 64 if backend == "mosaic" else 2
    tensor, threads = tensor / _TENSOR_EFFICIENCY[backend], threads / _ISSUE_EFFICIENCY[warpgroups]
    hidden = _HIDDEN[backend] * (warpgroups > 1)
    step = max(tensor, threads) + (1 - hidden) * min(tensor, threads)
    step += m * n * _score_sectors(chain)
    step += _triton_cycles(chain, config) if backend == "triton" else 0
    step *= 1 + 0.01 / config.stages
    shares = ceil_div(chain.n, n) if chain.keeps_n else config.split
    tiles = chain.b * ceil_div(chain.m, m) * shares
    table = _table(chain, 128, 128)
    steps = chain.r * ceil_div(chain.n, n) / shares * (1 - (table.skipped_share if table else 0))
    start = _TILE_CYCLES + m * _strided_loads(chain)
    cycles = math.ceil(tiles / device.cores) * (steps * step + start)
    compute = cycles * _FLOPS * device.cores / device.flops
    memory = least_bytes(chain) / (0.9 * device.bandwidth)
    combining = _partial_bytes(chain, config) / device.bandwidth
    launches = 3 if config.split > 1 else 2
    return launches * timing.LAUNCH + timing.overlapped(compute, memory) + combining
