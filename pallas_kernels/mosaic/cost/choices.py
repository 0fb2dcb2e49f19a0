"""The configs worth trying on Hopper."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from analysis import dtypes
from analysis.dtypes import F32
from analysis.ir.gemm import GemmFusion
from analysis.ir.nodes import Load
from analysis.ir.pointers import Fragment, fragments
from analysis.ir.terms import find
from pallas_kernels.config import MosaicConfig
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.mosaic.plan.prepare import Prepared
from pallas_kernels.mosaic.plan.repack import unaligned_inputs
from pallas_kernels.mosaic.plan.routes import accumulators, fits_registers, splits_f32
from pallas_kernels.tiling.tiler import holds_runs, oriented, running_sums

_STAGES = 8  # Or as many as fit.
_UNITS = (64, 32, 16)
_WIDTHS = (8, 16, 32, 64, 128, 192, 256)


def _needs_cluster(fusion: GemmFusion) -> bool:
    """Whether a statistic is over more columns than one block can hold."""
    return any(run * fusion.products > _WIDTHS[-1] for _, run in fusion.runs)


def _width(fusion: GemmFusion, run: int) -> int:
    """The narrowest tile that holds whole runs of a statistic, or else the widest."""
    blocks = 2 if _needs_cluster(fusion) else 1
    fitting = (n for n in _WIDTHS if (n * blocks >= run if run == fusion.n else n % run == 0))
    return next(fitting, _WIDTHS[-1])


def _copies(fusion: GemmFusion) -> Iterator[tuple[bool, bool]]:
    """Whether to prepare the right operands, and whether to pad rows, in each way that differs."""
    for prepare, reading in {False: fusion, True: Prepared(fusion).fusion}.items():
        if not prepare or reading.inputs != fusion.inputs:
            yield from ((prepare, repack) for repack in {False, bool(unaligned_inputs(reading))})


def families(fusion: GemmFusion) -> Iterator[MosaicConfig]:
    """One config for each orientation and set of copies. Its plan gives the work of its family."""
    for swap in (False,) if fusion.sums_rows else (False, True):
        turned = fusion.transposed if swap else fusion
        limit = 128 // turned.products // (2 if running_sums(turned) else 1)
        block_n = max(16, min(timing.power_above(turned.n), timing.power_above(limit + 1) // 2))
        block_n = max([block_n, *(_width(turned, run) for _, run in turned.runs)])
        block_k = 128 // turned.operand_type.itemsize
        tile = MosaicConfig(128, block_n, block_k, _STAGES, swap=swap, pingpong=True)
        cluster = "n" if _needs_cluster(turned) else ""
        tile = dataclasses.replace(tile, unit_k=_longest_unit(turned), cluster=cluster)
        if turned.runs and not fits_registers(turned, tile):
            tile = dataclasses.replace(tile, block_m=64)
        for prepare, repack in _copies(turned):
            yield dataclasses.replace(tile, prepare=prepare, repack=repack)


def _along_k(fusion: GemmFusion) -> Iterator[tuple[Load, tuple[Fragment, ...]]]:
    """The loads of the left operands, each with the factors of k in its address."""
    for loop in fusion.loops:
        for load in find(loop.lhs, Load):
            if parts := fragments(load.address, "k", loop.extent):
                yield load, parts


def _groups(fusion: GemmFusion, along_k: bool) -> Iterator[int]:
    """The stretches of k that share a scale, of the scales that are stored along k or across it."""
    for load, (first, *rest) in _along_k(fusion):
        is_scale = rest and not first.stride and first.count % _UNITS[-1] == 0
        if is_scale and "m" in load.address.names and (rest[0].stride == 1) == along_k:
            yield first.count


def _longest_unit(fusion: GemmFusion) -> int:
    """Scales along k come in no tile. Each row loads its own, once for a unit within a group."""
    return math.gcd(_UNITS[0], *_groups(fusion, along_k=True))


def _depths(fusion: GemmFusion, line: int) -> list[int]:
    """The lengths of a step, in multiples of `line` values of k."""
    has_nibbles = any(dtypes.bits(x.dtype) == 4 and p[0].stride == 1 for x, p in _along_k(fusion))
    depths = [1, 2, 4] if has_nibbles else [1, 2]  # Their rows fill a line only at four.
    if line in _groups(fusion, along_k=False):  # Only one row of scales a step is a vector.
        return [1]
    return [depth for depth in depths if depth == 1 or depth * line <= 4 * _longest_unit(fusion)]


def configs(fusion: GemmFusion, family: MosaicConfig, device: Device) -> Iterator[MosaicConfig]:
    turned = oriented(fusion, family)
    rows, columns = timing.typical_extents(turned)
    widths = [n for n in _WIDTHS if n < 2 * columns + 8 or n <= 16]
    widths = [n for n in widths if n * turned.products <= 256][-4:]
    is_wide = turned.operand_type == F32 and not splits_f32(turned)
    direct = all(isinstance(node, Load) and not is_wide for node in turned.operands("lhs"))
    units = [64] if direct else [64, 32] if family.unit_k == 64 else [family.unit_k]
    teams = [(64, True, 1), (128, True, 1), (128, False, 1), (256, False, 1)]
    teams += [] if direct else [(64, True, 2), (128, True, 2)]
    for (block_m, pingpong, rings), block_n, depth, unit_k in itertools.product(
        teams, widths, _depths(turned, family.block_k), units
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
            or not holds_runs(turned, config)
            or (unit_k == 64 and not direct and (config.rows * block_k < 128 * 64 or is_wide))
        ):
            continue
        config = dataclasses.replace(config, band=timing.band(turned, config))
        if config.cluster:
            yield config
            continue
        for split_k in timing.splits(turned, config, device.cores * rings):
            yield config if split_k == 1 else dataclasses.replace(config, split_k=split_k)
        if timing.tiles(turned, config) > device.cores and sums >= 64:
            for axis, extent, block in (("m", rows, block_m), ("n", columns, block_n)):
                if extent > block:
                    yield dataclasses.replace(config, cluster=axis)
