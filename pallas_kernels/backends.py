"""The two emitters behind one face: ranked configs for a fusion, and the kernel for a config."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

import jax

from analysis import dtypes
from analysis.ir.gemm import Array, GemmFusion
from analysis.reasons import Refusal
from pallas_kernels.config import Config, MosaicConfig, TritonConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import Work
from pallas_kernels.device import Device
from pallas_kernels.mosaic.cost import choices, counting
from pallas_kernels.mosaic.cost import costs as mosaic_costs
from pallas_kernels.mosaic.kernel import MosaicKernel
from pallas_kernels.tiling import split_k
from pallas_kernels.tiling.tiler import oriented
from pallas_kernels.triton import compat as triton_compat
from pallas_kernels.triton import costs as triton_costs
from pallas_kernels.triton.kernel import TritonKernel


@dataclasses.dataclass(frozen=True)
class SplitKernel:
    """Two launches: blocks that share k, and then the epilogue on their sums."""

    products: Kernel
    epilogue: Kernel

    @property
    def source(self) -> str:
        return f"{self.products.source}\n{self.epilogue.source}"

    @property
    def arrays(self) -> list[Array]:
        """Those of either launch. Both have the inputs and the sums, which count once."""
        first, second = (collections.Counter(x.arrays) for x in (self.products, self.epilogue))
        return list((first | second).elements())

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        return self.epilogue(*inputs, *self.products(*inputs))


type Kernel = MosaicKernel | TritonKernel | SplitKernel


@functools.lru_cache(maxsize=256)
def build(
    fusion: GemmFusion, config: Config, device: Device, name: str = "gemm", interpret: bool = False
) -> Kernel:
    """The kernel, a function of the fusion's inputs. Raises `Refusal` if it cannot exist."""
    return _build(fusion, config, device, name, interpret)


def _build(
    fusion: GemmFusion, config: Config, device: Device, name: str = "gemm", interpret: bool = False
) -> Kernel:
    def single(fusion: GemmFusion, config: Config, name: str) -> Kernel:
        if isinstance(config, MosaicConfig):
            return MosaicKernel(fusion, config, device, name, interpret)
        assert isinstance(config, TritonConfig)
        return TritonKernel(fusion, config, device, name, interpret)

    if fusion.sums_rows or not split_k.needs_second_kernel(fusion, config.split_k):
        return single(fusion, config, name)
    products, epilogue = split_k.two_kernels(fusion, config.split_k)
    second = single(epilogue, _epilogue_config(epilogue, config), f"{name}_epilogue")
    return SplitKernel(single(products, config, name), second)


def _epilogue_config(fusion: GemmFusion, like: Config) -> Config:
    """The smallest tile that its statistics allow: k is split only where tiles are few."""
    swap = any(axis == "m" for axis, _ in fusion.runs)
    columns = max([timing.power_above(run) for _, run in fusion.runs], default=1)
    if isinstance(like, MosaicConfig):
        return MosaicConfig(64, max(columns, 8), like.block_k, 2, swap=swap, pingpong=True)
    return TritonConfig(16, max(columns, 32), like.block_k, 1, swap=swap)


def check(backend: str, fusion: GemmFusion, device: Device) -> None:
    """Raises `Refusal` if a back end cannot run `fusion` on `device` under any config."""
    has = f"{device.name} has compute capability {device.capability / 10}"
    if device.capability < 80:
        raise Refusal(f"kernels need Ampere or later, and {has}")
    if not triton_compat.compiles_for(device.capability):
        raise Refusal(f"{has}, which this release has no kernels for", "upgrade jax-gemm-fusion")
    used = {array.dtype for array in fusion.inputs} | {fusion.operand_type}
    if device.capability < 89 and (dtypes.E4M3 in used or fusion.operand_type in dtypes.FP8):
        kind = dtypes.E4M3 if dtypes.E4M3 in used else fusion.operand_type
        raise Refusal(
            f"{kind} needs compute capability 8.9, and {has}", "store the weights as int8"
        )
    if backend == "mosaic" and device.capability != 90:
        raise Refusal(f"Mosaic kernels are for Hopper, and {has}")
    if backend == "mosaic" and fusion.exact:
        raise Refusal("Hopper's tensor cores have no full f32 product")


@functools.lru_cache(maxsize=256)
def estimates(backend: str, fusion: GemmFusion, device: Device) -> Sequence[tuple[Config, float]]:
    """Configs that are likely to build, each with its expected seconds."""
    return tuple(_estimates(backend, fusion, device))


def _estimates(backend: str, fusion: GemmFusion, device: Device) -> Iterator[tuple[Config, float]]:
    if backend == "triton":
        for base in triton_costs.families(fusion):
            work = triton_costs.work(oriented(fusion, base))
            for tiling in triton_costs.configs(fusion, base, device):
                yield tiling, triton_costs.seconds(fusion, tiling, work, device)
        return
    for family in choices.families(fusion):
        with contextlib.suppress(Refusal):
            works = {turns: _assumed_work(fusion, family, turns, device) for turns in (True, False)}
            for config in choices.configs(fusion, family, device):
                yield config, mosaic_costs.seconds(fusion, config, works[config.pingpong], device)


def correction(fusion: GemmFusion, config: Config, device: Device) -> float:
    """Seconds to add to an estimate, as a tile's size can change how it is loaded.

    Raises `Refusal` if the kernel cannot exist.
    """
    if not isinstance(config, MosaicConfig):
        return 0
    kind = operator.attrgetter("swap", "prepare", "repack")
    family = next(f for f in choices.families(fusion) if kind(f) == kind(config))
    works = (
        mosaic_work(fusion, config, device),
        _assumed_work(fusion, family, config.pingpong, device),
    )
    actual, assumed = (mosaic_costs.seconds(fusion, config, work, device) for work in works)
    return actual - assumed


def _assumed_work(fusion: GemmFusion, family: MosaicConfig, pingpong: bool, device: Device) -> Work:
    """The work of a family's configs. Sharing a tile changes only how an epilogue's loads come."""
    work = mosaic_work(fusion, family, device)
    if pingpong or not work.loads:
        return work
    return mosaic_work(fusion, dataclasses.replace(family, pingpong=False), device)


@functools.lru_cache(maxsize=1024)
def mosaic_work(fusion: GemmFusion, config: MosaicConfig, device: Device) -> Work:
    kernel = _build(fusion, config, device)  # Most are never run, so they stay out of the cache.
    first = kernel.products if isinstance(kernel, SplitKernel) else kernel
    assert isinstance(first, MosaicKernel)
    return counting.work(first.plan)
