"""The two emitters of chains behind one face, as `backends` is for single products."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from analysis import dtypes
from analysis.dtypes import F32
from analysis.ir.chain import Chain
from analysis.reasons import Refusal
from pallas_kernels.chains import costs
from pallas_kernels.config import ChainConfig
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.mosaic.chains.kernel import MosaicChainKernel
from pallas_kernels.triton.chain_kernel import TritonChainKernel

type ChainKernel = MosaicChainKernel | TritonChainKernel


@functools.lru_cache(maxsize=256)
def build(
    chain: Chain, config: ChainConfig, device: Device, name: str = "chain", interpret: bool = False
) -> ChainKernel:
    """The kernel, a function of the chain's inputs. Raises `Refusal` if it cannot exist."""
    kind = MosaicChainKernel if config.backend == "mosaic" else TritonChainKernel
    return kind(chain, config, device, name, interpret)


def check(backend: str, chain: Chain, device: Device) -> None:
    """Raises `Refusal` if a back end cannot run `chain` on `device` under any config."""
    has = f"{device.name} has compute capability {device.capability / 10}"
    if device.capability < 80:
        raise Refusal(f"kernels need Ampere or later, and {has}")
    arrays = (*chain.inputs, *(result.array for result in chain.results))
    if max(array.size for array in arrays) >= 2**31 or chain.scores // chain.n >= 2**31:
        raise Refusal("chains index with 32 bits")
    if any(dtypes.bits(result.array.dtype) < 8 for result in chain.results):
        raise Refusal("kernels do not write arrays of 4-bit elements")
    if backend == "mosaic" and device.capability != 90:
        raise Refusal(f"Mosaic kernels are for Hopper, and {has}")
    if backend == "mosaic" and chain.exact and chain.operand_type == F32:
        raise Refusal("Hopper's tensor cores have no full f32 product")


def estimates(backend: str, chain: Chain, device: Device) -> Iterator[tuple[ChainConfig, float]]:
    """The configs that can exist, each with its expected seconds, about best first."""
    found = {c: costs.seconds(chain, c, device) for c in costs.configs(backend, chain, device)}
    tilings = set()
    for config in sorted(found, key=found.__getitem__):
        if (tiling := (config.block_m, config.block_n)) not in tilings:
            with contextlib.suppress(Refusal):
                prepared = build(chain, config, device).built.prepass.arrays
                copied = sum(array.nbytes for array in prepared)
                tilings.add(tiling)
                yield config, found[config] + (copied and timing.xla_pass(3 * copied, device))
