"""The configs worth trying on Hopper."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from analysis.ir.gemm import GemmFusion
from analysis.ir.nodes import Load
from pallas_kernels.config import MosaicConfig
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.mosaic.plan.repack import unaligned_inputs
from pallas_kernels.mosaic.plan.routes import accumulators, fits_registers
from pallas_kernels.tiling.tiler import oriented, running_sums

_STAGES = 8  # Or as many as fit.


def families(fusion: GemmFusion) -> Iterator[MosaicConfig]:
    """One config for each orientation and repacking. Its plan gives the work of its family."""
    for swap, repack in itertools.product((False, True), {False, bool(unaligned_inputs(fusion))}):
        turned = fusion.transposed if swap else fusion
        limit = 128 // turned.products // (2 if running_sums(turned) else 1)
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
