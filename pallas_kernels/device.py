"""What the planner and the emitters know about a GPU."""

from __future__ import annotations

import dataclasses
import functools
import re

import jax

from pallas_kernels import compat


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU.

    Attributes:
        capability: the compute capability, 90 for Hopper.
        shared_memory: bytes that one block may use.
        flops: sustained 16-bit tensor-core operations a second.
        bandwidth: sustained bytes a second to memory.
        measured: whether the cost model was fitted on this kind of GPU.
    """

    name: str
    capability: int
    cores: int
    shared_memory: int
    flops: float
    bandwidth: float
    measured: bool = False


H100 = Device("NVIDIA H100 80GB HBM3", 90, 132, 232448, 800e12, 3.0e12, measured=True)
A100 = Device("NVIDIA A100", 80, 108, 166912, 280e12, 1.7e12)
KNOWN = {"h100": H100, "a100": A100}

# The peak bytes a second and the clock, in GHz, behind those two GPUs' sustained figures.
_PEAKS = {H100: (3352.32e9, 1.98), A100: (1935.36e9, 1.41)}
# 16-bit multiply-adds a clock of one SM's tensor cores, by capability. Other GPUs have 512.
_MULTIPLY_ADDS = {80: 1024, 90: 2048, 100: 4096, 103: 4096}


def _field(config: str, name: str, default: float) -> float:
    """A field of the GPU itself, and not of one of its units, in XLA's description of it."""
    found = re.search(rf"^  {name}: (\S+)$", config, re.MULTILINE)
    return float(found[1]) if found and float(found[1]) > 0 else default


@functools.cache
def _target_config(device: jax.Device) -> str:
    return compat.target_config(device)


def describe(device: jax.Device) -> Device:
    """A GPU that is present, or that of a topology, by its own figures.

    It is taken to sustain the same share of its peaks as the nearest known GPU does.
    """
    capability = round(float(device.compute_capability) * 10)
    like = H100 if _MULTIPLY_ADDS.get(capability, 0) >= _MULTIPLY_ADDS[90] else A100
    config = _target_config(device) if isinstance(device, jax.Device) else ""
    bandwidth, clock = _PEAKS[like]
    cores = getattr(device, "core_count", like.cores)
    width = _MULTIPLY_ADDS.get(capability, 512) / _MULTIPLY_ADDS[like.capability]
    speed = width * (cores / like.cores) * (_field(config, "clock_rate_ghz", clock) / clock)
    usual = like.shared_memory if capability in _MULTIPLY_ADDS else 101376
    return Device(
        device.device_kind,
        capability,
        cores,
        getattr(device, "shared_memory_per_block_optin", usual),
        like.flops * speed,
        like.bandwidth * (_field(config, "memory_bandwidth", bandwidth) / bandwidth),
        measured=capability == 90 and cores == H100.cores,
    )
