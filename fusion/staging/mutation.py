"""Notices an argument that a function changes in place while it is traced.

The function sees a copy of each container, and runs once for many calls. So the change would be
lost, and a model would stop training with no error.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax

from analysis.api import is_array
from fusion.staging import flax_graphs

_ABSENT = object()


def _contents(tree: Any, name: str) -> dict[str, Any]:
    """Each leaf by its path, and the attributes of each leaf that is a plain object."""
    nodes = flax_graphs.node_types()
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nodes)):
        found[where := name + jax.tree_util.keystr(path)] = leaf
        is_code = inspect.isroutine(leaf) or inspect.isclass(leaf) or inspect.ismodule(leaf)
        if is_array(leaf) or is_code or isinstance(leaf, nodes):
            continue
        for attribute, value in getattr(leaf, "__dict__", {}).items():
            parts = tuple(jax.tree.leaves(value))
            # An object may fill a cache of its own, but not with a tracer.
            is_cache = attribute.startswith("_") or hasattr(
                getattr(type(leaf), attribute, None), "__get__"
            )
            if not is_cache or any(isinstance(part, jax.core.Tracer) for part in parts):
                found |= {
                    f"{where}.{attribute}{f'[{i}]' * (i > 0)}": x for i, x in enumerate(parts)
                }
    return found


def _same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | str)
    return old is new or (is_plain and old == new)


@contextlib.contextmanager
def forbidden(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Raises `ValueError` if the block changes an argument, other than an object of Flax NNX."""
    named = {f"args[{i}]": arg for i, arg in enumerate(args)} | kwargs
    before = {name: _contents(arg, name) for name, arg in named.items() if not is_array(arg)}
    yield
    for name, old in before.items():
        try:
            new = _contents(named[name], name)
        except ValueError:
            continue  # Equinox's `State` cannot be read once its successor has been made.
        for path in old | new:
            if not _same(old.get(path, _ABSENT), new.get(path, _ABSENT)):
                raise ValueError(
                    f"{function} changed its argument {path} in place while fuse traced it, and "
                    "the caller would not see that change. Return the new value instead (copy a "
                    "dict or a list before changing it), or keep it in a jax.Ref or an "
                    "nnx.Variable."
                )
