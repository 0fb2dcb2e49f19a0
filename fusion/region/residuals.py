"""What a region keeps for its backward pass.

Left to itself, JAX saves every operand of every product: the very broadcasts and dequantised
weights that the forward kernels avoided. A region saves instead the fewest bytes from which
movements and elementwise work can rebuild those values, and rebuilds them in the backward region,
where kernels absorb that work again. Its own inputs cost nothing to keep.

For `relu(a[:, None] + b) @ w` that is `a`, `b` and `w` alone. For `gelu(x @ u) @ v` it is the
inputs and `x @ u`. For attention it is the inputs, the result, and each row's maximum and sum, as
chains compute the scores again. For dropout it is the mask, and not the random bits. A value whose
last place matters is saved, unless rebuilding it gives the same bits (see
`analysis.grow.observed`). A region that returns a loss keeps its gradient instead, if that is
smaller still (see `losses`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.interpreters import ad

from analysis.chains.repeating import Repeatable, repeatable
from analysis.compat import is_plain_jit, trace
from analysis.grow.cut import cheapest_stores
from analysis.grow.observed import Observed, merge_twins
from analysis.program.graph import Graph, Op, Value, evaluate, transparent_body
from analysis.rules import products, support
from fusion import compat
from fusion.options import Options
from fusion.region import losses, primitive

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


def _bytes(value: Value) -> int:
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
    everything = sum(map(_bytes, operands))
    return cheapest_stores(
        operands, lambda v: everything if v in scores.tied else _bytes(v), needed
    )


def _to_repeat(graph: Graph, needed: Sequence[Value], saved: set[Value]) -> list[Op]:
    """The operations that rebuild `needed` from `saved`, in order."""
    wanted, repeated = set(needed), []
    for op in reversed(graph.ops):
        if any(value in wanted and value not in saved for value in op.outputs):
            wanted.update(op.inputs)
            repeated.append(op)
    return repeated[::-1]


def _with_inner_regions(jaxpr: core.Jaxpr, options: Options) -> core.Jaxpr:
    """`jaxpr` with the bodies of its loops and branches in regions, to choose their residuals."""

    def entered(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive.name == "jit" and primitive.has_products(body := eqn.params["jaxpr"]):
            return eqn.replace(params={**eqn.params, "jaxpr": _with_inner_regions(body, options)})
        if eqn.primitive.name in ("scan", "cond", "shard_map"):
            return eqn.replace(params=dict(primitive.enter(eqn.primitive, eqn.params, options)))
        return eqn

    return jaxpr.replace(eqns=list(map(entered, jaxpr.eqns)))


def _inlined(options: Options, eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """Calls with custom derivatives stay whole, for derivatives of higher order."""
    if eqn.primitive is primitive.region_p and eqn.params["options"] == options:
        return eqn.params["call_jaxpr"]
    return eqn.params["jaxpr"] if eqn.primitive.name == "jit" and is_plain_jit(eqn) else None


class _Passes:
    """JAX's forward and tangent programs for a region of `count` results, cut at a cheaper place.

    Attributes:
        saved: the values that cross the cut, the region's own inputs among them.
        stored: those of them that the forward pass computes.
        varied: the tangent program's inputs that are no residuals.
    """

    def __init__(self, stock: compat.Linearized, count: int, options: Options) -> None:
        self._stock, self._count = stock, count
        inline = functools.partial(_inlined, options)
        self._graph = graph = Graph(stock.forward, inline)
        merge_twins(graph, Observed(graph.ops))
        self._end = len(graph.outputs) - len(stock.structured)
        made = iter(graph.outputs[count : self._end])
        self._needed = [next(made) if i is None else graph.inputs[i] for i in stock.forwarded]

        tangent = Graph(stock.tangent, lambda eqn: inline(compat.unmarked(eqn)))
        self.varied = tangent.inputs[len(self._needed) :]
        self._scores = repeatable(graph.ops)
        self._repeated = self._cut([value.users for value in tangent.inputs[: len(self._needed)]])
        rebuilt = {value for op in self._repeated for value in op.outputs}
        self._results = self._scores.witnessed(self._repeated)
        operands = (value for op in self._repeated for value in op.inputs)
        read = dict.fromkeys([*self._needed, *operands, *self._results])
        self.saved = [value for value in read if value not in rebuilt and value.constant is None]
        self.stored = [value for value in self.saved if value.op is not None]

    def _cut(self, readers: Sequence[Sequence[Op]]) -> list[Op]:
        """The operations that the backward pass repeats, given those that read each residual."""
        graph, needed = self._graph, self._needed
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
        rebuilt = (value for op in _to_repeat(graph, needed, saved) for value in op.outputs)
        observed.pin(
            graph, [*saved - chosen, *rebuilt], may_widen=lambda op: op.name not in products.NAMES
        )
        return _to_repeat(graph, needed, saved)

    def forward(self, *primals: jax.Array) -> list[jax.Array]:
        """The region's results, then `stored`, then the residuals that a user's rule structures."""
        graph = self._graph
        wanted = [*graph.outputs[: self._count], *self.stored, *graph.outputs[self._end :]]
        return evaluate(graph.ops, dict(zip(graph.inputs, primals, strict=True)), wanted)

    def residuals(
        self, primals: Sequence[jax.Array], outputs: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """The arrays of `saved`, from the arguments and the outputs of `forward`."""
        values, arrays = [*self._graph.inputs, *self.stored], [*primals, *outputs[self._count :]]
        known = dict(zip(values, arrays, strict=False))
        return [known[value] for value in self.saved]

    def tangent(self, *args: jax.Array) -> list[jax.Array]:
        """The results' tangents, from the arrays of `saved` and then those of `varied`."""
        known = dict(zip(self.saved, args, strict=False))
        evaluate(self._repeated, known, ())
        rebuilt = evaluate((), self._scores.noted(known, self._results), self._needed)
        return core.jaxpr_as_fun(self._stock.tangent)(*rebuilt, *args[len(self.saved) :])

    def prefers_gradient(self) -> bool:
        """Whether the region returns a loss whose gradient is no larger than its residuals."""
        return (
            not len(self._stock.structured)
            and 0 < sum(map(_bytes, self.varied)) <= sum(map(_bytes, self.stored))
            and losses.scales_freely(self._stock.tangent, len(self.varied))
        )

    def forward_with_gradient(self, *primals: jax.Array) -> list[jax.Array]:
        """The region's results, then the gradient of the loss among them."""
        outputs = self.forward(*primals)
        change = functools.partial(self.tangent, *self.residuals(primals, outputs))
        return [*outputs[: self._count], *losses.gradient(change, [v.aval for v in self.varied])]


def _linearize(
    is_vjp: bool,
    nonzero: Sequence[bool],
    *primals: jax.Array,
    call_jaxpr: core.Jaxpr,
    options: Options,
) -> tuple[object, ...]:
    """JAX's rule: the results, which have tangents, the residuals, and the tangents' function."""
    stock = compat.linearize(_with_inner_regions(call_jaxpr, options), nonzero, is_vjp)
    count = len(call_jaxpr.outvars)
    passes = _Passes(stock, count, options)
    is_loss = is_vjp and passes.prefers_gradient()

    def tangent(
        residuals: Sequence[jax.Array], structured: object, *tangents: jax.Array | ad.Zero
    ) -> list[jax.Array | ad.Zero]:
        given = [ad.instantiate_zeros(t) for t, nz in zip(tangents, nonzero, strict=True) if nz]
        if is_loss:
            results = iter([losses.along(residuals, given, stock.tangent.out_avals[0].dtype)])
        else:
            args = [*residuals, *given, *jax.tree.leaves(structured)]
            results = iter(primitive.call(passes.tangent, args, options))
        return [
            next(results) if nz else ad.Zero(aval.to_tangent_aval())
            for aval, nz in zip(call_jaxpr.out_avals, stock.nonzero, strict=True)
        ]

    forward = passes.forward_with_gradient if is_loss else passes.forward
    outputs = primitive.call(forward, primals, options)
    structured = stock.structured.update(outputs[len(outputs) - len(stock.structured) :])
    residuals = outputs[count:] if is_loss else passes.residuals(primals, outputs)
    return outputs[:count], stock.nonzero, residuals, structured.unflatten(), tangent


primitive.register_linearization(_linearize)
