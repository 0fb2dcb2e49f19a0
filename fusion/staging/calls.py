"""Calls a function of any Python values as one `jit` around one region."""

from __future__ import annotations

import jax

from analysis.program import tracing
from analysis.program.tracing import Function, PyTree
from fusion import failures
from fusion.options import Options
from fusion.region import primitive
from fusion.staging import mutation


def in_region(fn: Function, options: Options) -> Function:
    """`fn` with its arrays traced, its other arguments static, and its program in a region."""
    function, owner = tracing.unbind(fn)
    watched = mutation.forbidden(function)

    def staged(
        given: tracing.Arguments, *arrays: jax.Array
    ) -> tuple[tracing.Results, list[jax.Array]]:
        flat = tracing.FlatFunction(watched, given)
        # `jax.debug_nans` calls again with values, to find the operation and the line at fault.
        is_rerun = bool(arrays) and not isinstance(arrays[0], jax.core.Tracer)
        is_plain = is_rerun or failures.unsupported_jax(options) is not None
        outputs = flat(*arrays) if is_plain else primitive.call(flat, arrays, options)
        return flat.results, outputs

    staged.__name__ = staged.__qualname__ = tracing.name_of(function)
    jitted = jax.jit(staged)

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return tracing.call(jitted, (*owner, *args), kwargs)

    return call
