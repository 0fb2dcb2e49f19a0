"""What the planner and the emitters know about a GPU."""

from __future__ import annotations

import dataclasses
from typing import Any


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


def describe(device: Any) -> Device:
    """The description of a `jax.Device`, scaled from the nearest known GPU."""
    capability = round(float(device.compute_capability) * 10)
    like = H100 if capability in (90, 100, 103) else A100
    cores = getattr(device, "core_count", like.cores)
    return Device(
        device.device_kind,
        capability,
        cores,
        like.shared_memory if capability in (80, 90, 100, 103) else 101376,
        like.flops * cores / like.cores,
        like.bandwidth,
        measured=capability == 90 and cores == H100.cores,
    )
