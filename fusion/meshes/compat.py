"""The private imports and workarounds of this folder, each with its reason."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxlib import xla_client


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
    return xla_client.make_cpu_client(num_devices=count).devices()


def without_mesh[T](constant: T) -> T:
    """A jaxpr's constants are of a private class of arrays, which holds the type, mesh and all."""
    aval = getattr(constant, "aval", None)
    if not isinstance(constant, np.ndarray) or aval is None:
        return constant
    typed: Callable[..., T] = type(constant)
    return typed(constant, jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type))
