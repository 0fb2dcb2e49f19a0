"""Makes a kernel that writes over an array wait for the other products that read it.

Nothing orders the two products of a layer's backward pass. If that of the weight's gradient updates
the weight in place, XLA copies the weight, unless it knows that the other product has finished. A
barrier on the weight and that product's result tells it so, and runs no code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jax import lax

from analysis.grow import limits
from analysis.grow.driver import gemm_fusion_p
from analysis.grow.observed import KERNELS
from analysis.program.graph import PRODUCTS, Op, Value

_VIEWS = ("reshape", "squeeze", "transpose")


def _users(
    values: Sequence[Value], ops: Sequence[Op], through: Callable[[Op], bool] = lambda _: True
) -> Iterator[Op]:
    """Those of `ops` that read `values`, or what follows from them by what `through` accepts."""
    reached = set(values)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs if through(op) else ())
            yield op


def _barrier(reader: Op, kernel: Op, number: int) -> Op:
    """Rewires the first result of `reader`, and that input of `kernel`, through a new barrier."""
    old = kernel.inputs[number], reader.output
    kernel.inputs[number], reader.outputs[0] = new = [Value.of(value.aval) for value in old]
    inputs, outputs = [old[0], new[1]], [new[0], old[1]]
    return Op(lax.optimization_barrier_p, {}, inputs, outputs, reader.eqn, reader.source)


def _after_readers(ops: list[Op], kernel: Op, number: int) -> list[Op]:
    """`ops`, in which `kernel` waits for the products that read that input of it, if it can."""
    array = kernel.inputs[number]
    for reader in list(_users([array], ops, lambda op: op.name in _VIEWS)):
        # A barrier would make both of its operands vary over the same axes of a mesh.
        if reader.name not in KERNELS | PRODUCTS or reader.output.aval.mat != array.aval.mat:
            continue
        first, last = sorted((kernel, reader), key=ops.index)
        start, stop = ops.index(first), ops.index(last) + 1
        following = {first, *_users(first.outputs, ops[start:stop])}
        delayed = following if first is kernel else set()
        if last in following or any(op.effects for op in delayed):
            continue
        stop = ops.index(reader) + 1
        before, barrier = ops[:stop], _barrier(reader, kernel, number)
        early, late = ([op for op in before if (op in delayed) == x] for x in (False, True))
        ops = [*early, barrier, *late, *ops[stop:]]
    return ops


def overwriting_last(ops: Sequence[Op]) -> list[Op]:
    """A plan's operations, with a barrier for each product that must run before such a kernel."""
    ops = [dataclasses.replace(op, inputs=[*op.inputs], outputs=[*op.outputs]) for op in ops]
    for kernel in [op for op in ops if op.primitive is gemm_fusion_p]:
        for _, number in kernel.params["reuses"]:
            place = ops.index(kernel)
            near = slice(max(place - limits.LOOKAHEAD, 0), place + limits.LOOKAHEAD)
            ops[near] = _after_readers(ops[near], kernel, number)
    return ops
