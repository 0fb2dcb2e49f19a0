"""A program with one graph for each place where a body runs.

JAX traces a function once for equal types, but under an automatic mesh each of its calls may be
sharded differently.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from analysis.program.graph import REGION, Graph, Op, Value, transparent_body
from analysis.program.walk import with_bodies
from analysis.rules import elementwise
from fusion.options import Options

type Function = Callable[..., Sequence[jax.Array]]

# The operations whose bodies can run on shards as they do on whole arrays.
NESTING = frozenset({REGION, "cond", "jit", "remat2", "scan", "while"})
_PATTERNS = (elementwise.NAMES - {"reshard", "sharding_constraint"}) | {
    "broadcast_in_dim",
    "iota",
    "reshape",
    "slice",
    "squeeze",
    "transpose",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """One use of a jaxpr.

    Attributes:
        options: those of the region that it is in, if it is in one.
        inner: the bodies of its loops, branches and calls.
        patterns: its arrays that follow from scalars and constants alone, as a causal mask does.
            They have no sharding of their own: each user makes the shard that it needs.
    """

    graph: Graph
    options: Options | None
    inner: Mapping[Op, Mapping[core.Jaxpr, Body]]
    patterns: frozenset[Value]

    @staticmethod
    def of(jaxpr: core.Jaxpr, options: Options | None = None) -> Body:
        def inline(eqn: core.JaxprEqn) -> core.Jaxpr | None:
            is_other_region = eqn.primitive.name == REGION and eqn.params["options"] != options
            return None if is_other_region else transparent_body(eqn)

        graph = Graph(jaxpr, inline)
        inner = {
            op: {
                held: Body.of(held, op.params["options"] if op.name == REGION else options)
                for held in core.jaxprs_in_params(op.params)
            }
            for op in graph.ops
            if op.name in NESTING
        }
        return Body(graph, options, inner, _patterns(graph))

    def constants(self) -> list[Value]:
        read = (*(value for op in self.graph.ops for value in op.inputs), *self.graph.outputs)
        return [value for value in dict.fromkeys(read) if value.constant is not None]

    def descendants(self) -> Iterator[Body]:
        """This body and all that it holds."""
        yield self
        for bodies in self.inner.values():
            for body in bodies.values():
                yield from body.descendants()


def is_plain_array(value: Value) -> bool:
    """Whether a value is an array of numbers with a fixed shape, and no partial sum."""
    aval = value.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and all(isinstance(size, int) for size in aval.shape)
        and not (aval.mat.unreduced or aval.mat.reduced)
        and aval.memory_space == jax.memory.Space.Device
    )


def _patterns(graph: Graph) -> frozenset[Value]:
    found: set[Value] = set()
    for op in graph.ops:
        found.update(v for v in op.inputs if v.shape and isinstance(v.constant, np.ndarray))
        is_candidate = op.name in _PATTERNS and op.output.shape and is_plain_array(op.output)
        if is_candidate and all(
            v in found or (not v.shape and is_plain_array(v)) for v in op.inputs
        ):
            found.add(op.output)
    return frozenset(found)


def traced(fn: Function, avals: Sequence[jax.core.AbstractValue]) -> core.Jaxpr:
    """The jaxpr of `fn`, with no constants of its own, which a checkpoint's body cannot have."""
    jaxpr = jax.make_jaxpr(fn)(*avals)
    return jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(jaxpr)))(*avals) if jaxpr.consts else jaxpr


def rebuilt(op: Op, functions: Mapping[core.Jaxpr, Function]) -> Op:
    """`op` with other functions, of the same types, as its bodies."""
    with op.eqn.ctx.manager:
        bodies = {held: traced(fn, held.in_avals) for held, fn in functions.items()}
    return dataclasses.replace(op, params=with_bodies(op.params, bodies))
