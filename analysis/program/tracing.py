"""The one tracer: from a call on any Python values to a jaxpr on arrays, and its results back."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from analysis import compat
from analysis.program import flax_graphs

type PyTree = Any
type Function = Callable[..., PyTree]


def is_array(leaf: object) -> bool:
    """Whether a leaf of the arguments is traced. Others reach the function as they are."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref)


class _Hole(enum.Enum):
    ARRAY = enum.auto()
    NODE = enum.auto()


class _Outline:
    """A pytree without its arrays and its NNX objects."""

    def __init__(self, tree: jax.tree_util.PyTreeDef, leaves: list[object]) -> None:
        self._tree, self._leaves = tree, leaves
        # 1, 1.0 and True are equal, as are 0.0 and -0.0, and each traces differently.
        exact = ((type(x), x.hex() if isinstance(x, float) else x) for x in leaves)
        self._key: Hashable = tree, tuple(exact)
        try:
            self._hash = hash(self._key)
        except TypeError:
            self._key = object()  # What can change is traced anew on every call.
            self._hash = hash(self._key)

    def fill(self, arrays: Iterator[jax.Array], nodes: Sequence[object] = ()) -> PyTree:
        sources = {_Hole.ARRAY: arrays, _Hole.NODE: iter(nodes)}
        filled = [next(sources[x]) if isinstance(x, _Hole) else x for x in self._leaves]
        return self._tree.unflatten(filled)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Outline) and self._key == other._key


def _take_apart(
    tree: PyTree, types: tuple[type, ...] = ()
) -> tuple[_Outline, list[jax.Array], list[object]]:
    """The outline of `tree`, its arrays, and its objects of the given types."""
    leaves, structure = jax.tree.flatten(tree, (lambda x: isinstance(x, types)) if types else None)
    arrays, nodes = [], []
    for i, leaf in enumerate(leaves):
        if is_array(leaf):
            arrays.append(leaf)
            leaves[i] = _Hole.ARRAY
        elif isinstance(leaf, types):
            nodes.append(leaf)
            leaves[i] = _Hole.NODE
    return _Outline(structure, leaves), arrays, nodes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Arguments:
    """All of a call but its arrays: those of its NNX objects' `state`, then those of `tree`."""

    tree: _Outline
    state: _Outline
    has_nodes: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Results:
    """All of a result but its arrays.

    Attributes:
        state: the NNX objects among the arguments if any changed, and then those in `tree`.
        updated: how many of those objects are arguments.
        unchanged: for each array of `state`, the argument that it still is, or None.
    """

    tree: _Outline
    state: _Outline
    updated: int
    unchanged: tuple[int | None, ...]


def name_of(fn: Function) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "fused")


def unbind(fn: Function) -> tuple[Function, tuple[object, ...]]:
    """An NNX module, or a method of one, as a function and its first argument."""
    if isinstance(fn, flax_graphs.node_types()):
        return type(fn).__call__, (fn,)
    if inspect.ismethod(fn) and isinstance(fn.__self__, flax_graphs.node_types()):
        return fn.__func__, (fn.__self__,)
    return fn, ()


def _snapshot(nodes: list[object]) -> tuple[_Outline, list[int]]:
    outline, arrays, _ = _take_apart(flax_graphs.split(nodes, tracked=False))
    return outline, list(map(id, arrays))


class FlatFunction:
    """`fn` from arrays to arrays. Once it has been traced, `results` describes what it returned."""

    results: Results

    def __init__(self, fn: Function, given: Arguments) -> None:
        self._fn, self._given = fn, given
        self.__name__ = self.__qualname__ = name_of(fn)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        given, fed = self._given, iter(arrays)
        nodes = flax_graphs.merge(given.state.fill(fed), given.has_nodes, inside=True)
        args, kwargs = given.tree.fill(fed, nodes)
        before = _snapshot(nodes)
        result = self._fn(*args, **kwargs)
        # A model that is only read is not written back, as it may belong to an outer trace.
        updated = nodes if _snapshot(nodes) != before else []
        tree, outputs, made = _take_apart(result, flax_graphs.node_types())
        state, held, _ = _take_apart(flax_graphs.split(updated + made, given.has_nodes))
        place = {id(array): i for i, array in enumerate(arrays)}
        unchanged = tuple(place.get(id(array)) for array in held)
        self.results = Results(tree, state, len(updated), unchanged)
        return [array for array in held if id(array) not in place] + outputs


def _pack(
    tree: _Outline, arrays: list[jax.Array], nodes: list[object]
) -> tuple[Arguments, list[jax.Array]]:
    state, held, _ = _take_apart(flax_graphs.split(nodes, bool(nodes)))
    return Arguments(tree, state, bool(nodes)), held + arrays


def call(
    staged: Callable[..., tuple[Results, list[jax.Array]]],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
) -> PyTree:
    """Calls `staged(arguments, *arrays)`, which runs a `FlatFunction`, and rebuilds its result."""
    tree, arrays, nodes = _take_apart((args, kwargs), flax_graphs.node_types())
    with flax_graphs.tracking(bool(nodes)):
        given, arrays = _pack(tree, arrays, nodes)
        results, outputs = staged(given, *arrays)
        fed = iter(outputs)
        held = (next(fed) if i is None else arrays[i] for i in results.unchanged)
        nodes = flax_graphs.merge(results.state.fill(held), given.has_nodes, inside=False)
    return results.tree.fill(fed, nodes[results.updated :])


def trace(
    fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree] | None = None
) -> core.Jaxpr:
    """The program that `fuse(fn)(*args, **kwargs)` lowers. It updates no NNX object.

    A function that knows its own arguments' types, as an HLO program does, needs no arguments.
    """
    return trace_with_arrays(fn, args, kwargs)[0]


def trace_with_arrays(
    fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree] | None
) -> tuple[core.Jaxpr, list[jax.Array]]:
    """`trace`, and the arrays that the jaxpr takes."""
    if not args and not kwargs:
        args = getattr(fn, "arg_specs", ())
    fn, owner = unbind(fn)
    whole = (*owner, *args), dict(kwargs or {})
    tree, arrays, nodes = _take_apart(whole, flax_graphs.node_types())
    with flax_graphs.tracking(bool(nodes)):
        given, arrays = _pack(tree, arrays, nodes)
        return compat.trace(FlatFunction(fn, given), arrays), arrays
