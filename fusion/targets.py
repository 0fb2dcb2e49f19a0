"""Where a program will run: on which GPU, and whether XLA will partition it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax.interpreters import mlir

from analysis.reasons import Refusal
from analysis.rules.support import AUTOMATIC_MESH as AUTOMATIC_MESH
from pallas_kernels import device as devices
from pallas_kernels.device import Device

EXPORTED = Refusal(
    "an exported program may run on another GPU, or with another release of the kernel compilers",
    'pass backend="mosaic" or "triton"',
)


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU to plan for. With a `refusal`, no product outside a `shard_map` gets a kernel."""

    device: Device
    refusal: Refusal | None = None


def present() -> Device | None:
    """The GPU that this process runs on, if it is NVIDIA's."""
    first = jax.local_devices()[0]
    is_cuda = first.platform == "gpu" and "cuda" in first.client.platform_version.lower()
    return devices.describe(first) if is_cuda else None


def named(device: Any) -> Device:
    """The GPU that a user means by a name, a `jax.Device` or a description."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device.lower() in devices.KNOWN:
        return devices.KNOWN[device.lower()]
    if getattr(device, "platform", None) == "gpu":
        return devices.describe(device)
    raise ValueError(
        f"device must be a GPU from jax.devices() or one of {list(devices.KNOWN)}, not {device!r}."
    )


def is_per_device(context: Any) -> bool:
    """Whether XLA will not partition the code. It would gather a kernel's operand whole."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(axis in context.manual_axes or size == 1 for axis, size in sizes.items())
    return context.num_devices == 1


def explicit_mesh(avals: Any) -> jax.sharding.AbstractMesh | None:
    """The mesh of a program whose arrays' types say how each is sharded, if they do."""
    meshes = (aval.sharding.mesh for aval in avals if hasattr(aval, "sharding"))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def is_explicit(avals: Any) -> bool:
    return explicit_mesh(avals) is not None
