"""`fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import overload

import jax

from analysis.program.tracing import Function, PyTree
from fusion.hook import programs
from fusion.options import NotFusedError, Options
from fusion.region import lowering, residuals  # noqa: F401  # They register the region's rules.
from fusion.staging import calls


@overload
def fuse[F: Function](
    fn: F,
    *,
    backend: str = ...,
    interpret: bool = ...,
    strict: bool = ...,
    measure: bool | None = ...,
) -> F: ...
@overload
def fuse[F: Function](
    *, backend: str = ..., interpret: bool = ..., strict: bool = ..., measure: bool | None = ...
) -> Callable[[F], F]: ...
def fuse(
    fn: Function | None = None,
    *,
    backend: str = "auto",
    interpret: bool = False,
    strict: bool = False,
    measure: bool | None = None,
) -> Function:
    """Returns `fn` with each matrix product, and the work around it, run as one GPU kernel.

    Args:
        fn: a function of pytrees. Array leaves are traced; other leaves reach it unchanged.
            It may update arguments that are Flax NNX objects or refs in place, and no others.
        backend: "auto" picks the fastest of Mosaic, Triton and XLA for each product, and XLA on a
            device without kernels. "mosaic" or "triton" takes every product that it legally can.
        interpret: run the emitted kernels on the CPU.
        strict: raise `NotFusedError` if a product is left to XLA.
        measure: whether "auto" times its choices while it compiles, and keeps the times in the
            tuning cache. By default it does where the target GPU is present, unless
            `FUSION_MEASURE=0`. True with `interpret` times interpreted kernels, to try this out.
    """
    options = Options(backend, interpret, strict, measure)
    if fn is None:
        return functools.partial(
            fuse, backend=backend, interpret=interpret, strict=strict, measure=measure
        )
    if not callable(fn):
        raise TypeError(f"fuse takes a function, but got {fn!r}.")

    programs.install()
    staged = calls.in_region(fn, options)

    @functools.wraps(fn, updated=())
    def fused(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not jax.config.jax_disable_jit:
            return staged(*args, **kwargs)
        if strict:
            raise NotFusedError(
                "Under jax.disable_jit each operation runs by itself, so nothing is fused. "
                "Pass strict=False while you debug."
            )
        return fn(*args, **kwargs)

    return fused
