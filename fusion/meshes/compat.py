"""The private imports and workarounds of this folder, each with its reason."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jaxlib import xla_client
from jaxlib.xla_client import Client as Client

type Tiles = tuple[tuple[int, ...], ...]
"""For each device, where its shard lies along each axis. It is empty for a replicated array."""

# XLA has no way to ask for a module between two passes, but to have it dumped.
AFTER_SHARDY = "*.after_shardy-xla.*.txt"


@contextlib.contextmanager
def only_mesh(mesh: jax.sharding.AbstractMesh) -> Iterator[None]:
    """Makes `mesh` the current mesh, with no concrete one beside it.

    A `shard_map` over an abstract mesh takes its collectives' axes from the concrete mesh of
    `jax.set_mesh`, even if that has other axes. And `set_mesh` refuses to run under a trace.
    """
    with jax.core.eval_context(), jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        yield


@functools.cache
def cpu_devices(count: int) -> list[jax.Device]:
    """Devices to compile for. JAX's own CPU client has as many as the user set, or is off."""
    client: Client = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def without_mesh[T](constant: T) -> T:
    """A jaxpr's constants are of a private class of arrays, which holds the type, mesh and all."""
    aval = getattr(constant, "aval", None)
    if not isinstance(constant, np.ndarray) or aval is None:
        return constant
    typed: Callable[..., T] = type(constant)
    return typed(constant, jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type))


def dumping(folder: str) -> dict[str, object]:
    """The options under which XLA writes `AFTER_SHARDY` into `folder`."""
    return {
        "xla_dump_to": folder,
        "xla_dump_hlo_as_text": True,
        "xla_dump_hlo_pass_re": "shardy-xla",
        "xla_dump_hlo_module_re": ".*",
    }


def read_tiles(text: str, rank: int) -> Tiles | None:
    """A sharding as HLO prints it, or None if it is not simply tiled.

    Only jaxlib can parse one. Most of that class's methods abort on a sharding with named axes.
    """
    if any(word in text for word in ("manual", "maximal", "unreduced", "unknown")):
        return None
    sharding = xla_client.HloSharding.from_string(text)
    if sharding.is_replicated():
        return ()
    counts = sharding.tile_assignment_dimensions()
    places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)[:rank]
    return tuple(zip(*places, strict=True)) if np.any(places) else ()


def partition(
    module: ir.Module, client: Client, count: int, options: Mapping[str, object]
) -> tuple[str, list[str]]:
    """The text of a module that is partitioned over `count` devices, and of its results' shardings.

    The GPU compiler stops once it has layouts, before it times or builds anything. What it returns
    cannot be loaded, and `Lowered.compile` would load it, or find it in a cache and dump nothing.
    """
    devices = tuple(client.devices()[:count])
    quick = {"xla_early_exit_with_layouts": True, "xla_backend_optimization_level": 0}
    settings = backend.get_compile_options(
        1, count, np.array([devices]), env_options_overrides={**quick, **options}, backend=client
    )
    settings.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    settings.executable_build_options.allow_spmd_sharding_propagation_to_parameters = [True]
    executable = client.compile(module, xla_client.DeviceList(devices), settings)
    results = map(xla_client.HloSharding.from_proto, executable.get_output_shardings() or ())
    return executable.hlo_modules()[0].to_string(), list(map(str, results))
