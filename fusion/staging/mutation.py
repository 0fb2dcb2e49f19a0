"""Notices an argument that a function changes in place while it is traced.

The function sees a copy of each container, and runs once for many calls. So the change would be
lost, and a model would stop training with no error.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping

import jax
import numpy as np

from analysis.program import flax_graphs
from analysis.program.tracing import Function, PyTree, is_array, name_of

_ABSENT = object()

type _Parts = Mapping[str, object]
"""What an object holds, each part under the text that would reach it, such as `.w` or `[0]`."""


def _same(old: object, new: object) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or isinstance(old, jax.Array):
        return False
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.dtype == new.dtype and np.array_equal(old, new)
    return isinstance(old, Hashable | set) and bool(old == new)


def _attributes(holder: object) -> dict[str, object]:
    """The instance's dictionary and its slots, read without running any of its code."""
    state = object.__getstate__(holder)
    tables = state if isinstance(state, tuple) else (state,)
    return {name: value for table in tables if table for name, value in table.items()}


def _is_property(holder: object, attribute: str) -> bool:
    """Whether an attribute stands behind a descriptor, as that of a `cached_property` does."""
    declared = getattr(type(holder), attribute, None)
    return hasattr(declared, "__get__") and not inspect.ismemberdescriptor(declared)


def _flatten_once(node: object) -> _Parts:
    children, _ = jax.tree_util.flatten_one_level_with_keys(node)
    return {str(key): child for key, child in children}


def _children(node: object) -> _Parts | None:
    """The parts of a container, or None for a leaf."""
    if isinstance(node, dict):  # JAX sorts the keys, which those of an attribute need not allow.
        return {f"[{key!r}]": value for key, value in node.items()}
    if isinstance(node, flax_graphs.node_types()) or not jax.tree_util.is_tree_node(type(node)):
        return None
    children = _flatten_once(node)
    if isinstance(node, list | tuple):
        return children
    again = _flatten_once(node)
    if all(_same(child, again.get(key, _ABSENT)) for key, child in children.items()):
        return children
    # Its children are computed each time that it is flattened, so they say nothing of a change.
    return {f".{k}": v for k, v in _attributes(node).items() if not _is_property(node, k)}


def _leaves(root: object, name: str) -> Iterator[tuple[str, object]]:
    pending = [(name, root)]
    entered: dict[int, object] = {}  # It holds each container, so that no id is used again.
    while pending:
        path, node = pending.pop()
        children = _children(node)
        if children is None:
            yield path, node
        elif id(node) not in entered or isinstance(node, tuple):
            entered[id(node)] = node
            pending += reversed([(path + key, child) for key, child in children.items()])


def _contents(tree: PyTree, name: str) -> dict[str, object]:
    """Each leaf by its path, and the attributes of each leaf that is a plain object."""
    found = {}
    for path, leaf in _leaves(tree, name):
        found[path] = leaf
        is_code = inspect.isroutine(leaf) or inspect.isclass(leaf) or inspect.ismodule(leaf)
        if is_array(leaf) or is_code or isinstance(leaf, flax_graphs.node_types()):
            continue
        for attribute, value in _attributes(leaf).items():
            held = enumerate(part for _, part in _leaves(value, ""))
            parts = {f"{path}.{attribute}{f'[{i}]' * (i > 0)}": part for i, part in held}
            # An object may fill a cache of its own, but not with a tracer.
            if attribute.startswith("_") or _is_property(leaf, attribute):
                parts = {k: x for k, x in parts.items() if isinstance(x, jax.core.Tracer)}
            found |= parts
    return found


def _first_change(before: _Parts, argument: PyTree, name: str) -> str | None:
    try:
        after = _contents(argument, name)
    except ValueError:
        return None  # Equinox's `State` cannot be read once its successor has been made.
    paths = {**before, **after}
    return next(
        (p for p in paths if not _same(before.get(p, _ABSENT), after.get(p, _ABSENT))), None
    )


def forbidden(fn: Function) -> Function:
    """`fn`, raising `ValueError` if it changes an argument other than an object of Flax NNX."""

    @functools.wraps(fn, assigned=(), updated=())
    def watched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        named = {f"args[{i}]": arg for i, arg in enumerate(args)} | kwargs
        before = {name: _contents(arg, name) for name, arg in named.items() if not is_array(arg)}
        result = fn(*args, **kwargs)
        for name, contents in before.items():
            if path := _first_change(contents, named[name], name):
                raise ValueError(
                    f"{name_of(fn)} changed its argument {path} in place while fuse traced it, and "
                    "the caller would not see that change. Return the new value instead (copy a "
                    "dict or a list before changing it), or keep it in a jax.Ref or an "
                    "nnx.Variable."
                )
        return result

    watched.__name__ = watched.__qualname__ = name_of(fn)
    return watched
