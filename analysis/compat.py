"""Every private JAX import and workaround of this package, each with its reason."""

import contextlib
import importlib
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.source_info_util import NameStack

from analysis import dtypes

_MOST_UNROLLED = 64
_LONGEST_SUM = 8192  # That one block of XLA's takes.
_ROWS_AT_ONCE = 8
_MOST_JOINED = 1 << 22  # Sums. Joining those of several rows stores them twice.

MISSING: list[str] = []
"""The private names that this release of JAX does not have where they were."""


def private(module: str, name: str) -> Any:
    """A private name of JAX's. If it has moved this is None, and nothing is fused."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        MISSING.append(f"{module}.{name}")
        return None


def describe_missing() -> str:
    return f"JAX {jax.__version__} has no {' or '.join(MISSING)}, which jax-gemm-fusion needs"


checkify_jaxpr = private("jax._src.checkify", "checkify_jaxpr")
_error_checks = private("jax._src.checkify", "error_checks")
_check_vma = private("jax._src.config", "_check_vma")


def as_in_shard_map(check_vma: bool) -> contextlib.AbstractContextManager[object]:
    """Types what is traced as the body of such a `shard_map` is. The setting is private."""
    return contextlib.nullcontext() if _check_vma is None else _check_vma(check_vma)


def register_check_rule(primitive: Primitive, rule: Callable[..., object]) -> None:
    """The table of `checkify` rules is private."""
    if not MISSING:
        _error_checks[primitive] = rule


def register_checked_form(primitive: Primitive, checked: Callable[..., jax.Array]) -> None:
    """Makes `checkify` run `checked` in place of a primitive that has one result."""

    def rule(
        ctx: object, error: object, enabled_errors: object, *args: jax.Array, **params: object
    ) -> tuple[object, jax.Array]:
        jaxpr = jax.make_jaxpr(partial(checked, **params))(*args)
        error, (result,) = checkify_jaxpr(ctx, jaxpr, enabled_errors, error, *args)
        return error, result

    register_check_rule(primitive, rule)


# Before JAX 0.12.1, XLA applies `reduce_precision` to these types as to an f16. Their own format
# then flushes their subnormal numbers and overflows their top binade. A fused function gives what
# `jax.jit` gives, so there XLA keeps the operation.
REDUCED_AS_F16 = (dtypes.E4M3, dtypes.F4) if jax.__version_info__ < (0, 12, 1) else ()


def row_major(x: jax.Array) -> jax.Array:
    """`x`, in a layout that XLA may not change."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def sum_in_place(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """A sum over `axes` that XLA fuses with a gather that makes `x`.

    Left to itself, it lays `x` out with those axes last, and stores the transposed copy.
    """
    if len(axes) == 1 and x.shape[axes[0]] <= _MOST_UNROLLED:  # Each thread adds up its own terms.
        first, *rest = (lax.index_in_dim(x, i, axes[0], False) for i in range(x.shape[axes[0]]))
        return sum(rest, first)
    return lax.reduce_sum(row_major(x), axes)


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that any of them does.

    JAX does this for the operands of its own primitives, with a private function.
    """
    varying = [jax.typeof(array).mat.varying for array in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(every - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


def trace(fn: Callable[..., object], avals: Sequence[object]) -> Jaxpr:
    """The jaxpr of `fn` on abstract values, in the primitives that JAX finally lowers."""
    # The body of a `shard_map` is also read outside it, where nothing has bound its axes' names.
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    jaxpr = jax.make_jaxpr(fn, axis_env=axes or None)(*avals)
    if jaxpr.is_high:
        # `Traced.lojax` is the only way to expand high-level primitives, and is undocumented.
        return jax.jit(jaxpr_as_fun(jaxpr)).trace(*avals).lojax.jaxpr
    return jaxpr


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether an inner `jit` asks for no shardings or layouts. The marker's class is private."""
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not any(isinstance(s, jax.sharding.Sharding) for s in shardings) and not any(layouts)


def scopes_and_transforms(stacks: Sequence[NameStack]) -> tuple[list[str], list[str]]:
    """The names in some name stacks, by kind. The classes of the two kinds are private."""
    parts = [(type(part).__name__ == "Scope", part.name) for s in stacks for part in s.stack]
    return [n for is_scope, n in parts if is_scope], [n for is_scope, n in parts if not is_scope]


def mesh_axes(aval: jax.core.AbstractValue) -> tuple[tuple[str, ...], ...]:
    """For each axis of an array, the axes of an explicit mesh that it is sharded over."""
    spec = aval.sharding.spec.partitions if hasattr(aval, "sharding") else ()
    named = tuple(() if s is None else s if isinstance(s, tuple) else (s,) for s in spec)
    return named + ((),) * (len(getattr(aval, "shape", ())) - len(named))


def shard_shape(aval: jax.core.AbstractValue) -> tuple[int, ...]:
    """The shape of the part of an array that one device holds."""
    shape = getattr(aval, "shape", ())
    if not hasattr(aval, "sharding") or aval.sharding.mesh.empty:
        return shape
    devices = aval.sharding.mesh.shape
    parts = (math.prod(devices[name] for name in names) for names in mesh_axes(aval))
    return tuple(size // count for size, count in zip(shape, parts, strict=True))


def wants_determinism() -> bool:
    """Whether XLA is told to run scatters without atomics. JAX has no way to ask."""
    flag = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)"
    return re.search(flag, os.environ.get("XLA_FLAGS", ""), re.IGNORECASE) is not None


def sum_of_generated(terms: jax.Array) -> jax.Array:
    """The sum over the last axis of an array that is computed from broadcasts as it is read.

    Several rows are summed side by side, by one reduction with many operands. They then share their
    loads. And XLA 0.11's autotuner passes it over: it would try an ordinary sum on Triton, with so
    large a tile that compiling takes minutes.
    """
    *rows, length = terms.shape
    if math.prod(rows) > _MOST_JOINED:
        return terms.sum(-1)
    # Left to itself, XLA sums a transposed array by columns, in more shared memory than exists.
    terms = row_major(terms)
    # It would cut a very long axis at its square root, and store that many sums for each row.
    sizes = range(_LONGEST_SUM, _LONGEST_SUM // 8, -1) if length > _LONGEST_SUM else ()
    stretches = terms.reshape(*rows, -1, next((n for n in sizes if length % n == 0), length))
    axis, count = rows.index(max(rows)), max(rows)
    size = -(-count // _ROWS_AT_ONCE)
    starts = [*range(0, count - size, size), count - size]  # The last part may overlap.
    parts = [lax.slice_in_dim(stretches, start, start + size, axis=axis) for start in starts]
    zeros = [np.zeros((), terms.dtype)] * len(parts)
    sums = lax.reduce(parts, zeros, lambda xs, ys: list(map(lax.add, xs, ys)), [terms.ndim])
    *first, last = lax.optimization_barrier(sums)
    rest = lax.slice_in_dim(last, len(parts) * size - count, size, axis=axis)
    return lax.reduce_sum(lax.concatenate([*first, rest], axis), [len(rows)])
