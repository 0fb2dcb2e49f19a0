"""`gemm-fusion doctor`: what is installed, and whether each back end gives a right result."""

from __future__ import annotations

import importlib.metadata
import platform

import jax
import jax.numpy as jnp
import numpy as np

from fusion import oracle, targets
from fusion.api import fuse
from fusion.plan import tuning_cache
from fusion.report.explaining import explain
from pallas_kernels.device import Device
from pallas_kernels.triton import launch

_PACKAGES = ("jax-gemm-fusion", "jax", "jaxlib", "triton", "jax-triton")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _layer(x: jax.Array, scale: jax.Array, w: jax.Array) -> jax.Array:
    return jax.nn.relu((x * scale) @ w)


def _try(backend: str, gpu: Device | None) -> tuple[bool, str]:
    """Whether nothing is broken, and what was found."""
    rng = np.random.default_rng(0)
    shapes = [(128, 64), (64,), (64, 64)]
    args = [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]
    if gpu and backend == "triton" and not launch.available():
        return True, "not available: run `pip install jax-triton`"
    if gpu:
        report = explain(_layer, *args, backend=backend)
        if report.declined or report.fusions[0].backend != backend:
            why = report.declined[0].why if report.declined else report.fusions[0].note
            return True, f"not available: {why}"
    try:
        fused = fuse(_layer, backend=backend, interpret=gpu is None, strict=True)
        oracle.check(_layer, args, fused(*args))
    except (ImportError, RuntimeError, ValueError, oracle.ContractError) as error:
        return False, f"FAILED: {type(error).__name__}: {error}"
    return True, "works" if gpu else "works interpreted; real kernels need a GPU"


def _show(label: str, finding: object) -> None:
    print(f"{label:<18}{finding}", flush=True)


def examine() -> bool:
    """Prints the findings as they come. Returns whether nothing is broken."""
    _show("python", platform.python_version())
    for package in _PACKAGES:
        _show(package, _version(package) or "not installed")
    plugins = [f"{name} {version}" for name in _PLUGINS if (version := _version(name))]
    _show(
        "CUDA plugin",
        ", ".join(plugins) or "not installed; it comes with the extra cuda12 or cuda13",
    )
    cache = tuning_cache.path()
    _show("tuning cache", f"{cache}{'' if cache.exists() else ' (none yet)'}")
    try:
        gpu = targets.present()
    except RuntimeError as error:
        _show("GPU", f"FAILED: {error}")
        return False
    if gpu:
        _show("GPU", f"{gpu.name}, compute capability {gpu.capability / 10}, {gpu.cores} cores")
    else:
        _show("GPU", f"none; JAX runs on {jax.default_backend()}")
    healthy = True
    for backend in ("mosaic", "triton"):
        works, finding = _try(backend, gpu)
        _show(backend, finding)
        healthy &= works
    return healthy
