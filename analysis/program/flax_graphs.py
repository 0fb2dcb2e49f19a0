"""Carries the objects of Flax NNX through a trace, with their sharing and their updates.

As pytrees, a tied weight would become two, and an update would be made to a copy and lost. NNX has
a protocol for this: split outside, merge inside, split inside, merge outside. Flax is never
imported here, since a program that has not imported it has none of its objects.
"""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType

type State = tuple[object, object] | None
"""The structure of some objects and their arrays, or None for no objects."""

_TAG = "fusion.fuse"


def _nnx() -> ModuleType:
    return sys.modules["flax.nnx"]


def node_types() -> tuple[type, ...]:
    """The classes of modules, optimisers, random streams and variables."""
    nnx = sys.modules.get("flax.nnx")
    return tuple(getattr(nnx, name) for name in ("Pytree", "Variable") if hasattr(nnx, name))


def tracking(tracked: bool) -> contextlib.AbstractContextManager[object]:
    """The block in which the four steps belong together."""
    return _nnx().update_context(_TAG) if tracked else contextlib.nullcontext()


def split(nodes: list[object], tracked: bool) -> State:
    """`nodes` as a plain pytree."""
    if not nodes:
        return None
    with _nnx().split_context(_TAG if tracked else None) as context:
        return context.flatten(nodes, with_paths=False)


def merge(state: State, tracked: bool, inside: bool) -> list[object]:
    """Undoes `split`. Outside the trace, it updates the caller's objects in place."""
    if state is None:
        return []
    with _nnx().merge_context(_TAG if tracked else None, inside) as context:
        return context.unflatten(*state)
