"""`analyze`: the analysis alone, as plain values that tests and reports can read."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from analysis import idioms
from analysis.grow import reuse
from analysis.grow.driver import Decision, Fused, fuse_products, reason
from analysis.idioms.matching import history
from analysis.ir import pointers
from analysis.ir.chain import Chain
from analysis.ir.gemm import Array, GemmFusion
from analysis.ir.index import Index
from analysis.ir.nodes import Load
from analysis.ir.pointers import Advance, Fragment
from analysis.ir.terms import find
from analysis.program.graph import Graph, Op, Value
from analysis.program.tracing import Function, PyTree, is_array, trace
from analysis.program.walk import walk
from analysis.reasons import Reason, Refusal


@dataclasses.dataclass(frozen=True)
class Access:
    """One way in which a kernel reads or writes an array.

    Attributes:
        role: "lhs", "rhs", "epilogue" or "result".
        argument: the array's place among the function's flat array arguments, if it is one.
        address: the index map, in elements of the row-major array.
        extents: the coordinates that this role ranges over.
    """

    role: str
    array: Array
    argument: int | None
    address: Index
    extents: dict[str, int]

    def fragments(self, axis: str) -> tuple[Fragment, ...] | None:
        """The factors of "b", "m", "n" or "k", minor to major, or None if the map has none.

        A broadcast has stride 0, and an axis of size 1 has no fragment.
        """
        if axis not in self.extents:
            raise ValueError(f"a {self.role} has the axes {list(self.extents)}, not {axis!r}")
        found = pointers.fragments(self.address, axis, self.extents[axis])
        if found is None:
            return None
        starts = np.unravel_index(self.address.offset % self.array.size, self.array.shape or (1,))
        strides = np.cumprod([1, *self.array.shape[:0:-1]])[::-1]
        offsets = {int(s): int(c) for s, c in zip(strides, starts, strict=True) if c}
        return tuple(dataclasses.replace(f, offset=offsets.get(f.stride, 0)) for f in found)

    @property
    def strides(self) -> dict[str, tuple[Fragment, ...] | None]:
        return {axis: self.fragments(axis) for axis, size in self.extents.items() if size > 1}

    def advance(self, block_k: int) -> Advance:
        """How the pointer moves in a loop that takes `block_k` values of k a step."""
        return pointers.advance(self.address, self.extents.get("k", 1), block_k)


def _chain_accesses(chain: Chain, arguments: Sequence[int | None]) -> Iterator[Access]:
    """The operands of all products of a chain, then what is read between and after them."""

    def extents(address: Index) -> dict[str, int]:
        return {name: size for name, size in chain.extents.items() if name in address.names}

    operands = {
        "lhs": [inner.lhs for inner in chain.inners],
        "rhs": [inner.rhs for inner in chain.inners] + [total.values for total in chain.totals],
        "epilogue": chain.results,
    }
    roles = {load: role for role in reversed(operands) for load in find(operands[role], Load)}
    for load in sorted(roles, key=lambda load: list(operands).index(roles[load])):
        array, address = chain.inputs[load.array], load.address
        yield Access(roles[load], array, arguments[load.array], address, extents(address))
    for result in chain.results:
        address = result.writes[0].address
        yield Access("result", result.array, None, address, extents(address))


@dataclasses.dataclass(frozen=True)
class Fusion:
    """One kernel of a program.

    Attributes:
        product: the product's primitive and types.
        source: the user's line.
        scope: the named scopes around it.
        absorbed: the primitives inside the kernel, in program order.
        stops: the operations just outside it.
    """

    product: str
    source: str
    scope: str
    gemm: GemmFusion | Chain
    absorbed: tuple[str, ...]
    arguments: tuple[int | None, ...]
    stops: tuple[Reason, ...]

    @property
    def accesses(self) -> tuple[Access, ...]:
        gemm = self.gemm
        if isinstance(gemm, Chain):
            return tuple(_chain_accesses(gemm, self.arguments))

        def extents(*without: str) -> dict[str, int]:
            return {
                a: n for a, n in gemm.extents.items() if a not in without and (n > 1 or a in "bmn")
            }

        def loads(role: str, roots: object, extents: dict[str, int]) -> Iterator[Access]:
            for load in find(roots, Load):
                array = load.array
                yield Access(role, gemm.inputs[array], self.arguments[array], load.address, extents)

        found: list[Access] = []
        for role, other in (("lhs", "n"), ("rhs", "m")):
            for loop in gemm.loops:
                found += loads(role, getattr(loop, role), {**extents(other), "k": loop.extent})
        found += loads("epilogue", gemm.results, extents())
        for result in gemm.results:
            found += (
                Access("result", result.array, None, w.address, extents()) for w in result.writes
            )
        return tuple(found)

    def operand(self, argument: int, role: str | None = None) -> Access:
        """The first access to flat argument number `argument`."""
        for access in self.accesses:
            if access.argument == argument and role in (None, access.role):
                return access
        raise ValueError(
            f"the kernel reads the arguments {self.arguments}, not {argument} as {role}"
        )


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Every product of a program: as large a fusion as is legal, or why there is none."""

    fusions: tuple[Fusion, ...]
    declined: tuple[Reason, ...]


def describe[T](fused: Fused[T], arguments: Sequence[Value]) -> dict[str, Any]:
    """The fields of a `Fusion`."""
    place = {value: i for i, value in enumerate(arguments)}
    return {
        "product": str(fused.product),
        "source": fused.product.line,
        "scope": str(fused.product.source.name_stack),
        "gemm": reuse.in_place(fused.decision.growth.fusion, fused.reuses),
        "absorbed": tuple(op.name for op in fused.absorbed),
        "arguments": tuple(place.get(history(v, "bitcast_convert_type")[0]) for v in fused.inputs),
        "stops": tuple(reason(op, why) for op, why in fused.stops),
    }


def analyze(fn: Function, *args: PyTree, **kwargs: PyTree) -> Analysis:
    """Finds the largest legal fusion around each product of `fn`, whatever it would cost.

    Arguments may be `jax.ShapeDtypeStruct`s. For a program from `load_hlo` they may be left out.
    """
    fusions: list[Fusion] = []
    declined: list[Reason] = []
    decisions: dict[Hashable, Decision[None] | Refusal] = {}

    def visit(jaxpr: core.Jaxpr, around: tuple[Op, ...]) -> Graph:
        graph = Graph(jaxpr)
        idioms.restate(graph)
        fused, left = fuse_products(graph, lambda grow: (grow.whole, None), decisions)
        fusions.extend(Fusion(**describe(f, () if around else graph.inputs)) for f in fused)
        declined.extend(left)
        return graph

    walk(trace(fn, args, kwargs), visit)
    return Analysis(tuple(fusions), tuple(declined))


def close_over_static(fn: Function, args: Sequence[PyTree]) -> tuple[Function, list[jax.Array]]:
    """`fn` as a function of the array leaves of `args`, and those leaves."""
    leaves, tree = jax.tree.flatten(tuple(args))

    def on_arrays(*arrays: jax.Array) -> PyTree:
        fed = iter(arrays)
        return fn(*jax.tree.unflatten(tree, [next(fed) if is_array(x) else x for x in leaves]))

    return on_arrays, array_leaves(leaves)


def array_leaves(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]
