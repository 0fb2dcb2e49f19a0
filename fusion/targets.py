"""Where a program will run: on which GPU, and whether XLA will partition it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import jax
from jax.interpreters import mlir

from analysis.reasons import Refusal
from analysis.rules.support import AUTOMATIC_MESH as AUTOMATIC_MESH
from fusion.options import Options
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


def _is_cuda(device: jax.Device) -> bool:
    # AMD's GPUs have the same platform, and name their architecture as "gfx942".
    return device.platform == "gpu" and str(device.compute_capability)[0].isdigit()


def present() -> Device | None:
    """The GPU that this process runs on, if it is NVIDIA's."""
    first = jax.local_devices()[0]
    return devices.describe(first) if _is_cuda(first) else None


def compiled_for(context: mlir.ModuleContext) -> jax.Device | None:
    """The GPU that a module is being lowered for. A topology's need not be present."""
    client = context.backend
    if client is None:  # The module is being exported.
        return None
    first = (client.local_devices() or client.devices())[0]
    return first if _is_cuda(first) else None


def of_module(context: mlir.ModuleContext) -> Device:
    """The GPU to plan a module for: its own, or else this process's, or else an H100."""
    gpu = compiled_for(context)
    return devices.describe(gpu) if gpu else present() or devices.H100


def timer(device: Device, options: Options) -> jax.Device | None:
    """The local device on which to time trials that are planned for `device`, if there is one."""
    if options.interpret:
        return jax.local_devices(backend="cpu")[0] if options.measure else None
    if present() != device:
        return None
    default = jax.config.jax_default_device
    return default if default in jax.local_devices() else jax.local_devices()[0]


def named(device: Device | jax.Device | str) -> Device:
    """The GPU that a user means by a name, a `jax.Device` or a description."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device.lower() in devices.KNOWN:
        return devices.KNOWN[device.lower()]
    if not isinstance(device, str) and getattr(device, "platform", None) == "gpu":
        return devices.describe(device)
    raise ValueError(
        f"device must be a GPU from jax.devices() or one of {list(devices.KNOWN)}, not {device!r}."
    )


def is_per_device(context: mlir.AxisContext) -> bool:
    """Whether XLA will not partition the code. It would gather a kernel's operand whole."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(axis in context.manual_axes or size == 1 for axis, size in sizes.items())
    return context.num_devices == 1


def explicit_mesh(avals: Iterable[jax.core.AbstractValue]) -> jax.sharding.AbstractMesh | None:
    """The mesh of a program whose arrays' types say how each is sharded, if they do."""
    meshes = (aval.sharding.mesh for aval in avals if hasattr(aval, "sharding"))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def has_mesh(avals: Iterable[jax.core.AbstractValue]) -> bool:
    return any(not aval.sharding.mesh.empty for aval in avals if hasattr(aval, "sharding"))


def is_explicit(avals: Iterable[jax.core.AbstractValue]) -> bool:
    return explicit_mesh(avals) is not None
