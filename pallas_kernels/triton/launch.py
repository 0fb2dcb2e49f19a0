"""Runs Triton source from JAX: compiled through jax-triton, or on the CPU."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import linecache
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import jax

from analysis.dtypes import FP8, U8, DType
from pallas_kernels.buffers import aligned_outputs, overwriting, with_unviewed_scalars
from pallas_kernels.scalar import formats
from pallas_kernels.scalar.callback import call_on_host
from pallas_kernels.triton import compat, interpreter

# Functions that every kernel may call. Triton's own maximum and minimum drop NaN.
_HELPERS = {
    "add": "x + y",
    "maximum": "tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)",
}


@functools.cache
def available() -> bool:
    """Whether kernels can be compiled. Interpreting them needs neither package."""
    return all(importlib.util.find_spec(name) for name in ("triton", "jax_triton"))


@functools.lru_cache(maxsize=512)
def _jitted(source: str, name: str) -> object:
    import triton
    from triton.language.extra import libdevice

    helpers = "".join(f"def {fn}(x, y):\n    return {body}\n\n\n" for fn, body in _HELPERS.items())
    text = helpers + source
    # Triton reads a kernel's source back through `inspect`, which finds it in `linecache`.
    path = f"<{name}-{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope = {"tl": triton.language, "libdevice": libdevice, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    for function in (*_HELPERS, name):
        scope[function] = triton.jit(scope[function])
    return scope[name]


def _passed_as(dtype: DType, capability: int) -> DType:
    """Kernels take fp8 as bytes anyway, and before capability 8.9 Triton has no pointer to it."""
    return U8 if dtype in FP8 and capability < 89 else dtype


def _viewed(x: jax.Array, dtype: DType) -> jax.Array:
    return x if x.dtype == dtype else jax.lax.bitcast_convert_type(x, dtype)


def launch(
    source: str,
    name: str,
    args: Sequence[jax.Array],
    out_types: Sequence[jax.ShapeDtypeStruct],
    *,
    grid: int,
    num_warps: int,
    num_stages: int,
    capability: int,
    interpret: bool,
    aliases: Mapping[int, int] = MappingProxyType({}),
) -> list[jax.Array]:
    """Runs `grid` blocks of the function `name` in `source`, on `args` and then its outputs.

    An output in `aliases` is not passed: it is that argument, as the kernel leaves it.
    """
    if interpret:
        run = functools.partial(interpreter.run, source, name, grid, tuple(out_types), aliases)
        return call_on_host(run, out_types, args)
    packed = map(formats.packed, with_unviewed_scalars(args))
    inputs = [_viewed(x, _passed_as(x.dtype, capability)) for x in packed]
    passed = [out.update(dtype=_passed_as(out.dtype, capability)) for out in out_types]
    call = functools.partial(
        compat.jax_triton().triton_call,
        kernel=_jitted(source, name),
        out_type=[out for number, out in enumerate(passed) if number not in aliases],
        grid=grid,
        name=name,
        num_warps=num_warps,
        num_stages=num_stages,
        compute_capability=capability,
        # The kernel says where it wants a fused multiply-add, and keeps subnormal numbers.
        backend_options={
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
            **compat.options(capability),
        },
    )
    outputs = overwriting(call, inputs, passed, aliases)
    pairs = zip(aligned_outputs(outputs), out_types, strict=True)
    return [_viewed(x, out.dtype) for x, out in pairs]
