"""`fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

import jax

from analysis.summary import is_array
from fusion import lowering, region  # noqa: F401  # Importing `lowering` registers the rules.
from fusion.options import Options


@jax.tree_util.register_static
class _Structure:
    """A pytree without its arrays: its shape, and its other leaves."""

    def __init__(self, tree: Any) -> None:
        leaves, self._tree = jax.tree.flatten(tree)
        self._leaves = [None if is_array(leaf) else leaf for leaf in leaves]
        # 1, 1.0 and True are equal, and trace differently.
        self._key: Any = self._tree, tuple((type(leaf), leaf) for leaf in self._leaves)
        try:
            hash(self._key)
        except TypeError:
            self._key = object()  # What can change is traced anew on every call.

    def fill(self, arrays: Any) -> Any:
        remaining = iter(arrays)
        return self._tree.unflatten(next(remaining) if leaf is None else leaf for leaf in self._leaves)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._key == other._key


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]


@overload
def fuse[F: Callable[..., Any]](fn: F, *, backend: str = ..., interpret: bool = ..., strict: bool = ...) -> F: ...
@overload
def fuse[F: Callable[..., Any]](*, backend: str = ..., interpret: bool = ..., strict: bool = ...) -> Callable[[F], F]: ...
def fuse(fn: Any = None, *, backend: str = "auto", interpret: bool = False, strict: bool = False) -> Any:
    """Returns `fn` with each matrix product, and the work around it, run as one GPU kernel.

    Args:
        fn: a function of pytrees. Array leaves are traced; other leaves reach it unchanged.
        backend: "auto" picks the fastest of Mosaic, Triton and XLA for each product, and XLA on a
            device without kernels. "mosaic" or "triton" takes every product that it legally can.
        interpret: run the emitted kernels on the CPU.
        strict: raise `NotFusedError` if a product is left to XLA.
    """
    options = Options(backend, interpret, strict)
    if fn is None:
        return functools.partial(fuse, backend=backend, interpret=interpret, strict=strict)
    if not callable(fn):
        raise TypeError(f"fuse takes a function, but got {fn!r}.")

    def staged(given: _Structure, *arrays: Any) -> tuple[_Structure, list[Any]]:
        returned: list[_Structure] = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = given.fill(arrays)
            result = fn(*args, **kwargs)
            returned.append(_Structure(result))
            return _arrays(result)

        jaxpr = jax.make_jaxpr(flat)(*arrays)
        return returned[0], region.call(jaxpr, arrays, options)

    staged.__name__ = staged.__qualname__ = getattr(fn, "__name__", "fused")
    jitted = jax.jit(staged)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        returned, arrays = jitted(_Structure((args, kwargs)), *_arrays((args, kwargs)))
        return returned.fill(arrays)

    return fused
