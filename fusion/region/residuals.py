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
import itertools
from collections.abc import Sequence

import jax
from jax.extend import core
from jax.interpreters import ad, partial_eval

from analysis.chains.concatenations import take_apart
from analysis.chains.driver import on_scores
from analysis.compat import is_plain_jit, trace
from analysis.grow.observed import Observed, merge_twins
from analysis.program.graph import Graph, evaluate
from fusion import compat
from fusion.options import Options
from fusion.plan.remat import Remat, size_of
from fusion.region import losses, primitive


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
    if compat.is_own_softmax(eqn):
        return eqn.params["call_jaxpr"]
    return eqn.params["jaxpr"] if eqn.primitive.name == "jit" and is_plain_jit(eqn) else None


def _taken_apart(jaxpr: core.Jaxpr, options: Options) -> core.Jaxpr:
    """`jaxpr` with its joined scores taken apart. JAX would otherwise save them whole."""
    graph = Graph(jaxpr, functools.partial(_inlined, options))
    if not take_apart(graph):
        return jaxpr

    def run(*args: jax.Array) -> list[jax.Array]:
        return evaluate(graph.ops, dict(zip(graph.inputs, args, strict=True)), graph.outputs)

    return trace(run, jaxpr.in_avals)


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
        needed = [next(made) if i is None else graph.inputs[i] for i in stock.forwarded]

        tangent = Graph(stock.tangent, lambda eqn: inline(compat.unmarked(eqn)))
        self.varied = tangent.inputs[len(needed) :]
        self._remat = Remat(graph, needed, [value.users for value in tangent.inputs[: len(needed)]])
        self.saved = self._remat.saved
        self.stored = [value for value in self.saved if value.op is not None]
        self._tangent_ops = tangent.ops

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
        rebuilt = self._remat.rebuild(args[: len(self.saved)])
        return core.jaxpr_as_fun(self._stock.tangent)(*rebuilt, *args[len(self.saved) :])

    def has_chains(self) -> bool:
        """Whether the tangent program works on the scores of a chain, or computes them again."""
        return self._remat.repeats_scores or bool(on_scores(self._tangent_ops))

    def prefers_gradient(self) -> bool:
        """Whether the region returns a loss whose gradient is no larger than its residuals."""
        return (
            not len(self._stock.structured)
            and 0 < sum(map(size_of, self.varied)) <= sum(map(size_of, self.stored))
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
    restated = _with_inner_regions(_taken_apart(call_jaxpr, options), options)
    stock = compat.linearize(restated, nonzero, is_vjp)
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


def _partially_evaluate(
    staging: compat.PartialTrace,
    *tracers: partial_eval.JaxprTracer,
    call_jaxpr: core.Jaxpr,
    options: Options,
) -> list[object] | None:
    """JAX's rule: runs what is known, and stages the rest. None if no chain would gain by it.

    `jax.checkpoint` does not linearize. It takes the JVP of a region, and splits that. And a
    `scan` splits its body to hoist what no turn changes, which would store a whole mask.
    """
    unknown = [not tracer.pval.is_known() for tracer in tracers]
    if not any(unknown) or call_jaxpr.effects:
        return None
    stock = compat.partially_evaluate(call_jaxpr, unknown)
    passes = _Passes(stock, list(stock.nonzero).count(False), options)
    if not passes.has_chains():
        return None
    primals = [x for tracer in tracers if (x := tracer.pval.get_known()) is not None]
    outputs = primitive.call(passes.forward, primals, options)
    args = [*passes.residuals(primals, outputs), *itertools.compress(tracers, unknown)]
    tangent = jax.make_jaxpr(passes.tangent)(*map(jax.typeof, args))
    params = {"call_jaxpr": tangent.with_consts([]), "options": options}
    staged = staging.default_process_primitive(primitive.region_p, [*tangent.consts, *args], params)
    results = iter(outputs), iter(staged)
    return [next(results[is_unknown]) for is_unknown in stock.nonzero]


primitive.register_linearization(_linearize)
primitive.register_partial_evaluation(_partially_evaluate)
