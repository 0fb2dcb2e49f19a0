"""The parts of the cost model that do not depend on the back end."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from analysis import dtypes
from analysis.ir import pointers
from analysis.ir.gemm import Array, GemmFusion, Result
from analysis.ir.index import Index
from analysis.ir.nodes import Accumulator, Load
from analysis.ir.terms import find
from pallas_kernels.config import Config
from pallas_kernels.device import Device
from pallas_kernels.tiling import split_k
from pallas_kernels.tiling.gemm_program import k_loops, nest
from pallas_kernels.tiling.program import Assign, Contract, executions
from pallas_kernels.tiling.schedule import Schedule, ceil_div

_FLOPS_A_CYCLE = 4096  # Of one core, with 16-bit operands. A "cycle" is whatever that takes.
SECTOR = 32  # Bytes.
_MERGING = 1.5  # Further traffic for each byte of a sector that is written in parts.
LAUNCH = 1.8e-6  # The seconds that any kernel takes at least.
_XLA_BANDWIDTH_SHARE = 0.92


def power_above(n: float) -> int:
    return 1 << max(int(n) - 1, 0).bit_length()


def overlapped(*times: float) -> float:
    """The time of activities that overlap, but not perfectly when they are about as long."""
    return math.hypot(*[time**3 for time in times]) ** (1 / 3)


def cycle(device: Device) -> float:
    """The seconds of a cycle."""
    return _FLOPS_A_CYCLE * device.cores / device.flops


def xla_pass(size: float, device: Device) -> float:
    """An XLA kernel that moves `size` bytes."""
    return LAUNCH + size / (_XLA_BANDWIDTH_SHARE * device.bandwidth)


def typical_extents(fusion: GemmFusion) -> tuple[int, int]:
    """m and n, of an average component if one of them is ragged."""
    cut = {fusion.partition.axis: fusion.partition.groups} if fusion.partition else {}
    return ceil_div(fusion.m, cut.get("m", 1)), ceil_div(fusion.n, cut.get("n", 1))


def tiles(fusion: GemmFusion, config: Config, paired: str = "") -> int:
    """How many tiles there are likely to be."""
    count, partition = fusion.b * config.split_k, fusion.partition
    for axis, extent, block in (("m", fusion.m, config.block_m), ("n", fusion.n, config.block_n)):
        pair = 2 if axis == paired else 1
        along = ceil_div(extent, block * pair)
        if partition and partition.axis == axis:
            along = min(max(along + partition.groups // 2, partition.groups), extent)
        count *= along * pair
    return count * (partition.groups if partition and partition.axis == "k" else 1)


@dataclasses.dataclass(frozen=True)
class Trips:
    """How often a block takes a step of k for one tile, and how often it finishes a product."""

    steps: float
    epilogues: float


def trips(fusion: GemmFusion, config: Config) -> Trips:
    return _trips(fusion, config.block_k, config.split_k)


@functools.lru_cache(maxsize=256)
def _trips(fusion: GemmFusion, block_k: int, split_k: int) -> Trips:
    """Interprets the kernel's loops. A product starts where its accumulator is set to zero."""
    # The loops do not depend on the tile's rows and columns, so any tile serves.
    schedule = Schedule(fusion, Config(128, 128, block_k, 1, split_k))
    runs = list(executions(nest(fusion, k_loops(schedule), {})))
    first = Accumulator(fusion.accumulator, 0)
    return Trips(
        steps=sum(times for x, times in runs if isinstance(x, Contract) and x.target is first),
        epilogues=sum(times for x, times in runs if isinstance(x, Assign) and x.target is first),
    )


def splits(fusion: GemmFusion, config: Config, slots: int) -> Iterator[int]:
    """Ways to share k: not at all, and so as to fill `slots` blocks once or twice."""
    yield 1
    count, most = tiles(fusion, config), int(trips(fusion, config).steps) // 4
    if count < 2 * slots and most > 1 and fusion.r == 1 and not fusion.sums_rows:
        yield from {min(n * slots // count, most, 32) for n in (1, 2, 3, 4)} - {0, 1}


def band(fusion: GemmFusion, config: Config) -> int:
    """Tiles along m to take together.

    It is one if the right operand stays in L2 anyway, or if a wave of blocks is many tiles high.
    """
    ragged_n = fusion.partition is not None and fusion.partition.axis == "n"
    extent, block = (fusion.m, config.block_m) if ragged_n else (fusion.n, config.block_n)
    size = extent * fusion.products * trips(fusion, config).steps * config.block_k
    narrow = 16 if fusion.partition else 8  # A band that spans components shares no weights.
    return 1 if size <= 6 << 20 or extent <= narrow * block else 2048 // config.block_m


def written_bytes(fusion: GemmFusion) -> int:
    """What the results take to write. A 16-bit sum by key is widened first, and narrowed after."""
    narrow = (x.array for x in fusion.updates if x.adds and x.array.dtype.itemsize < 4)
    return sum(result.nbytes for result in fusion.results) + sum(6 * x.nbytes for x in narrow)


@functools.lru_cache(maxsize=64)
def result_bytes(fusion: GemmFusion) -> int:
    """What the epilogue reads and writes."""
    return fusion.bytes_read(fusion.results) + written_bytes(fusion)


@functools.lru_cache(maxsize=64)
def least_bytes(fusion: GemmFusion) -> int:
    """The traffic to memory if nothing is read twice."""
    read = fusion.bytes_read((fusion.loops, fusion.results))
    return read + written_bytes(fusion)


@functools.lru_cache(maxsize=64)
def rewritten_bytes(fusion: GemmFusion) -> float:
    """Extra traffic for results whose rows start inside sectors, which memory must then merge."""
    shaped = (result for result in fusion.results if result.array.shape)
    rows = ((x.nbytes, x.array.shape[-1] * x.array.dtype.itemsize) for x in shaped)
    return _MERGING * sum(size for size, row in rows if row % 16 and row > 512)


def _used_bytes(fusion: GemmFusion, address: Index, itemsize: float) -> float:
    """How much of a sector one block uses, where the rest belongs to other batch elements."""
    spans = {"m": fusion.m, "n": fusion.n, "k": fusion.k, "b": fusion.b, "r": fusion.r}
    steps = {
        part.stride: (name, part.count)
        for name, extent in spans.items()
        for part in pointers.fragments(address, name, extent) or ()
        if part.count > 1
    }
    run = 1
    while run in steps and run * itemsize < SECTOR:
        name, count = steps[run]
        if name in "br":
            return run * itemsize
        run *= count
    return SECTOR


@functools.lru_cache(maxsize=64)
def interleaved_bytes(fusion: GemmFusion) -> float:
    """Extra traffic for arrays whose sectors each hold parts of several batch elements."""

    def waste(array: Array, address: Index) -> float:
        used = _used_bytes(fusion, address, dtypes.bits(array.dtype) / 8)
        return array.nbytes * (SECTOR / used - 1)

    def written(result: Result) -> Array:
        return Array((result.nbytes // result.array.dtype.itemsize,), result.array.dtype)

    loads = {load.array: load.address for load in find((fusion.loops, fusion.results), Load)}
    read = sum(waste(fusion.inputs[number], address) for number, address in loads.items())
    stored = (result for result in fusion.results if result.writes and not result.reduction)
    return read + (1 + _MERGING) * sum(waste(written(r), r.writes[0].address) for r in stored)


def _partial_bytes(fusion: GemmFusion, config: Config) -> float:
    """The partial sums or reductions that a kernel leaves for XLA to finish."""
    if split_k.needs_second_kernel(fusion, config.split_k):
        return split_k.partial_sums(fusion, config.split_k).nbytes
    if config.split_k > 1:
        return 4.0 * config.split_k * fusion.results[0].array.size

    def elements(result: Result) -> int:
        """A tile leaves about one for each row, or else some for each column.

        Nothing of a sum over the batch is done in it.
        """
        address, each = result.writes[0].address, config.block_m
        columns = pointers.fragments(address, "n", fusion.n)
        if columns and columns[0].stride:
            each = config.block_n * config.block_m // config.reduced_rows
        batch = 1 if "b" in address.names else fusion.b
        return max(tiles(fusion, config) * each, batch * result.array.size)

    reduced = (result for result in fusion.results if result.reduction and result.writes)
    return 4.0 * sum(map(elements, reduced)) if fusion.r == 1 else 0


def helpers(fusion: GemmFusion, config: Config, device: Device) -> float:
    """The seconds of XLA's kernels around a kernel: for its table, and to finish its results."""
    partial = _partial_bytes(fusion, config)
    launches = 2 * bool(fusion.partition) + any(r.reduction == "exp_sum" for r in fusion.results)
    # A second kernel of our own cannot merge with what follows, as one of XLA's may.
    launches += split_k.needs_second_kernel(fusion, config.split_k)
    return launches * LAUNCH + (xla_pass(partial, device) if partial else 0)


def finish(
    fusion: GemmFusion,
    config: Config,
    device: Device,
    cycles: float,
    launch: float,
    bandwidth_share: float,
) -> float:
    """The seconds of a kernel whose busiest core takes `cycles`, and of XLA's kernels around it."""
    compute = cycles * cycle(device)
    moved = least_bytes(fusion) + rewritten_bytes(fusion) + interleaved_bytes(fusion)
    moved += _partial_bytes(fusion, config)
    memory = moved / (bandwidth_share * device.bandwidth)
    return launch + overlapped(compute, memory) + helpers(fusion, config, device)
