"""Every private JAX import and workaround of this package, each with its reason."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax._src import checkify as _checkify
from jax.extend.core import Primitive


def register_checked_form(primitive: Primitive, checked: Callable[..., jax.Array]) -> None:
    """Makes `checkify` run `checked` in place of a primitive that has one result.

    The table of `checkify` rules is private.
    """

    def rule(ctx: Any, error: Any, enabled_errors: Any, *args: jax.Array, **params: Any) -> Any:
        jaxpr = jax.make_jaxpr(partial(checked, **params))(*args)
        error, (result,) = _checkify.checkify_jaxpr(ctx, jaxpr, enabled_errors, error, *args)
        return error, result

    _checkify.error_checks[primitive] = rule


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
