"""What a region keeps for its backward pass.

Left to itself, JAX saves every operand of every product: the very broadcasts and dequantised
weights that the forward kernels avoided. A region saves instead the fewest bytes from which
movements and elementwise work can rebuild those values, and rebuilds them in the backward region,
where kernels absorb that work again. Its own inputs cost nothing to keep.

For `relu(a[:, None] + b) @ w` that is `a`, `b` and `w` alone. For `gelu(x @ u) @ v` it is the
inputs and `x @ u`. For dropout it is the mask, and not the random bits. A region that
returns a loss keeps its gradient instead, if that is smaller still (see `losses`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from analysis.compat import is_plain_jit, trace
from analysis.grow.cut import cheapest_stores
from analysis.program.graph import Graph, Op, Value, evaluate, transparent_body
from analysis.rules import support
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


def _to_repeat(graph: Graph, needed: Sequence[Value], pinned: set[Value]) -> list[Op]:
    """The operations to repeat so that `needed` comes from the fewest saved bytes."""
    operands = {
        value: op.inputs if _can_repeat(op) and pinned.isdisjoint(op.outputs) else None
        for op in graph.ops
        for value in op.outputs
    }
    saved = cheapest_stores(operands, _bytes, needed)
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


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *primals: Any, call_jaxpr: core.Jaxpr, options: Options
) -> Any:
    def inline(eqn: core.JaxprEqn) -> core.Jaxpr | None:
        # Calls with custom derivatives stay whole, for derivatives of higher order.
        if eqn.primitive is primitive.region_p and eqn.params["options"] == options:
            return eqn.params["call_jaxpr"]
        return eqn.params["jaxpr"] if eqn.primitive.name == "jit" and is_plain_jit(eqn) else None

    stock = compat.linearize(_with_inner_regions(call_jaxpr, options), nonzero, is_vjp)
    graph = Graph(stock.forward, inline)
    count, end = len(call_jaxpr.outvars), len(graph.outputs) - len(stock.structured)
    made = iter(graph.outputs[count:end])
    needed = [next(made) if i is None else graph.inputs[i] for i in stock.forwarded]
    # What a `jax.checkpoint` reads was chosen by its policy.
    backward = Graph(stock.tangent, inline)
    readers = (value.users for value in backward.inputs)
    pinned = {
        value
        for value, users in zip(needed, readers, strict=False)
        if any("remat" in user.name for user in users)
    }
    repeated = _to_repeat(graph, needed, pinned)
    rebuilt = {value for op in repeated for value in op.outputs}
    read = dict.fromkeys([*needed, *(value for op in repeated for value in op.inputs)])
    saved = [value for value in read if value not in rebuilt and value.constant is None]
    stored = [value for value in saved if value.op is not None]

    def forward(*arrays: Any) -> list[Any]:
        wanted = [*graph.outputs[:count], *stored, *graph.outputs[end:]]
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), wanted)

    def kept(arrays: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        known = dict(zip([*graph.inputs, *stored], [*arrays, *outputs[count:]], strict=False))
        return [known[value] for value in saved]

    def linear(*args: Any) -> list[Any]:
        residuals = evaluate(repeated, dict(zip(saved, args, strict=False)), needed)
        return core.jaxpr_as_fun(stock.tangent)(*residuals, *args[len(saved) :])

    varied = backward.inputs[len(needed) :]
    is_loss = (
        is_vjp
        and not len(stock.structured)
        and 0 < sum(map(_bytes, varied)) <= sum(map(_bytes, stored))
        and losses.scales_freely(stock.tangent, len(varied))
    )

    def with_gradient(*arrays: Any) -> list[Any]:
        outputs = forward(*arrays)
        change = functools.partial(linear, *kept(arrays, outputs))
        return [*outputs[:count], *losses.gradient(change, [value.aval for value in varied])]

    def tangent(residuals: Sequence[Any], structured: Any, *tangents: Any) -> list[Any]:
        given = [ad.instantiate_zeros(t) for t, nz in zip(tangents, nonzero, strict=True) if nz]
        if is_loss:
            results = iter([losses.along(residuals, given, backward.outputs[0].dtype)])
        else:
            args = [*residuals, *given, *jax.tree.leaves(structured)]
            results = iter(primitive.call(linear, args, options))
        return [
            next(results) if nz else ad.Zero(aval.to_tangent_aval())
            for aval, nz in zip(call_jaxpr.out_avals, stock.nonzero, strict=True)
        ]

    outputs = primitive.call(with_gradient if is_loss else forward, primals, options)
    structured = stock.structured.update(outputs[len(outputs) - len(stock.structured) :])
    residuals = outputs[count:] if is_loss else kept(primals, outputs)
    return outputs[:count], stock.nonzero, residuals, structured.unflatten(), tangent


primitive.register_linearization(_linearize)
