"""Cuts a forward pass where the fewest bytes let a backward pass rebuild what it reads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from analysis.chains.repeating import Repeatable, repeatable
from analysis.compat import trace
from analysis.grow.cut import cheapest_stores
from analysis.grow.observed import Observed, pin_scaled_codes
from analysis.program.graph import Graph, Op, Value, evaluate, transparent_body
from analysis.rules import products, support
from fusion import compat

# Stands for a symbolic extent when sizes are compared.
_SOME_EXTENT = 1024


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a movement or elementwise work, or a call of nothing else."""
    if eqn.effects:
        return False
    body, avals = transparent_body(eqn), [atom.aval for atom in eqn.invars]
    is_plain = all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
    if compat.is_high_custom_derivative(eqn) and is_plain:  # Judged by what it expands to.
        with eqn.ctx.manager:
            body = trace(functools.partial(eqn.primitive.bind, **eqn.params), avals)
    return all(map(_is_cheap, body.eqns)) if body else eqn.primitive.name in support.RECOMPUTABLE


def _can_repeat(op: Op) -> bool:
    return op.name in support.RECOMPUTABLE or _is_cheap(op.eqn)


def size_of(value: Value) -> int:
    """At least one, even for what is empty, symbolic or no array at all."""
    extents = (n if isinstance(n, int) else _SOME_EXTENT for n in value.shape)
    return max(math.prod(extents) * getattr(value.dtype, "itemsize", 1), 1)


def _to_save(
    graph: Graph, needed: Sequence[Value], is_kept: Callable[[Op], bool], scores: Repeatable
) -> set[Value]:
    """The fewest bytes from which `needed` can be rebuilt, without repeating a kept operation."""
    operands = {
        value: op.inputs if (op in scores.ops or _can_repeat(op)) and not is_kept(op) else None
        for op in graph.ops
        for value in op.outputs
    }
    everything = sum(map(size_of, operands))
    return cheapest_stores(
        operands, lambda v: everything if v in scores.tied else size_of(v), needed
    )


def _to_repeat(graph: Graph, needed: Sequence[Value], saved: set[Value]) -> list[Op]:
    """The operations that rebuild `needed` from `saved`, in order."""
    wanted, repeated = set(needed), []
    for op in reversed(graph.ops):
        if any(value in wanted and value not in saved for value in op.outputs):
            wanted.update(op.inputs)
            repeated.append(op)
    return repeated[::-1]


class Remat:
    """The cut of `graph` for the values `needed`, given the later operations that read each.

    Attributes:
        saved: the values that cross the cut, the graph's own inputs among them.
        repeats_scores: whether the backward pass computes the scores of a chain again.
    """

    def __init__(
        self, graph: Graph, needed: Sequence[Value], readers: Sequence[Sequence[Op]]
    ) -> None:
        self._needed, self._scores = needed, repeatable(graph.ops)
        self._repeated = self._cut(graph, readers)
        self._results = self._scores.witnessed(self._repeated)
        rebuilt = {value for op in self._repeated for value in op.outputs}
        operands = (value for op in self._repeated for value in op.inputs)
        read = dict.fromkeys([*needed, *operands, *self._results])
        self.saved = [value for value in read if value not in rebuilt and value.constant is None]
        self.repeats_scores = any(op.name in products.NAMES for op in self._repeated)

    def _cut(self, graph: Graph, readers: Sequence[Sequence[Op]]) -> list[Op]:
        """The operations that the backward pass repeats."""
        needed = self._needed
        reads = [(value, op) for value, ops in zip(needed, readers, strict=True) for op in ops]
        # What a `jax.checkpoint` reads was chosen by its policy.
        chosen = {value for value, op in reads if "remat" in op.name}
        # JAX leaves a derivative's comparisons in the forward pass, but a user's rule has its own.
        compared = [value for value, op in reads if op.name not in support.KNOWN]
        observed = Observed(graph.ops, [*compared, *self._scores.operands])
        if steps := self._scores.steps(graph.ops, observed.may_repeat):
            observed = Observed(graph.ops, [*compared, *self._scores.operands, *steps])

        def is_kept(op: Op) -> bool:
            may_repeat = observed.may_repeat(op) or op in self._scores.ops
            return not may_repeat or not chosen.isdisjoint(op.outputs)

        saved = _to_save(graph, needed, is_kept, self._scores)
        repeated = _to_repeat(graph, needed, saved)
        rebuilt = (value for op in repeated for value in op.outputs)
        observed.pin(
            graph, [*saved - chosen, *rebuilt], may_widen=lambda op: op.name not in products.NAMES
        )
        pin_scaled_codes(graph, (op for op in repeated if op.name in products.NAMES))
        return _to_repeat(graph, needed, saved)

    def rebuild(self, saved: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays of `needed`, from those of `saved`."""
        known = dict(zip(self.saved, saved, strict=True))
        evaluate(self._repeated, known, ())
        return evaluate((), self._scores.noted(known, self._results), self._needed)
