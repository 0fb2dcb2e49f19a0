"""Keeps arrays of the scores' size from crossing the edge of a `scan`.

They come in two ways. A mask that is made before the loop enters it as a constant, and hides which
tiles can be skipped. And the derivative of a loop stacks each layer's scores in one `scan` for
another to read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend import core

from analysis.chains.driver import on_scores
from analysis.grow.observed import Observed, merge_twins
from analysis.program.graph import Graph, Inliner, Op, Value, evaluate
from analysis.rules import support
from fusion import compat
from fusion.plan.remat import Remat
from fusion.plan.scans import is_plain_scan, retire

# A constant is made again in the loop only from values that are this many times smaller.
_EXPANSION = 8

type Arrays = dict[Value, jax.Array]
# From the loop's constants and slices by their values, and the carry, to the body's results.
type Step = Callable[[Arrays, list[jax.Array]], Sequence[jax.Array]]


def _parts[T](op: Op, operands: Sequence[T]) -> list[list[T]]:
    return compat.scan_operands(op.params, operands)


def _rescan(
    graph: Graph, op: Op, consts: Sequence[Value], stacks: Sequence[Value], step: Step
) -> list[Value]:
    """Puts a loop with another body just after `op`, and returns its results."""
    _, initial, _ = _parts(op, op.inputs)
    fixed, count = len(consts), len(initial)

    def loop(*args: jax.Array) -> list[jax.Array]:
        def body(carry: list[jax.Array], slices: Sequence[jax.Array]) -> tuple[list, list]:
            known = dict(zip([*consts, *stacks], [*args[:fixed], *slices], strict=True))
            results = list(step(known, carry))
            return results[:count], results[count:]

        shape = (op.params[name] for name in ("length", "reverse", "unroll"))
        final, stacked = lax.scan(
            body, list(args[fixed : fixed + count]), args[fixed + count :], *shape
        )
        return [*final, *stacked]

    end = graph.ops.index(op) + 1
    graph.ops, later = graph.ops[:end], graph.ops[end:]
    results = graph.trace(op, loop, *consts, *initial, *stacks)
    graph.ops += later
    return results


def _operands(op: Op, known: Arrays, carry: Sequence[jax.Array]) -> list[jax.Array]:
    consts, _, stacks = _parts(op, op.inputs)
    return [*evaluate((), known, consts), *carry, *evaluate((), known, stacks)]


def _rebuild_in(
    graph: Graph,
    op: Op,
    consts: Sequence[Value],
    stacks: Sequence[Value],
    rebuild: Callable[[Arrays], Arrays],
) -> None:
    """Gives a loop other operands, from which `rebuild` makes those that it has lost."""

    def step(known: Arrays, carry: list[jax.Array]) -> list[jax.Array]:
        operands = _operands(op, known | rebuild(known), carry)
        return core.jaxpr_as_fun(op.params["jaxpr"])(*operands)

    retire(graph, op, op.outputs, _rescan(graph, op, consts, stacks, step))


def _reader(stack: Value, length: int) -> Op | None:
    """The loop that alone reads `stack`, a slice in each turn."""
    if stack.returned or len(set(stack.users)) != 1 or not is_plain_scan(op := stack.users[0]):
        return None
    consts, initial, _ = _parts(op, op.inputs)
    return op if op.params["length"] == length and stack not in (*consts, *initial) else None


def _unstack_scores(graph: Graph, forward: Op, inline: Inliner) -> None:
    """Makes the loop that reads the scores of `forward` compute them again."""
    consts, initial, stacks = _parts(forward, forward.inputs)
    readers = {v: _reader(v, forward.params["length"]) for v in forward.outputs[len(initial) :]}
    largest = max(filter(readers.get, readers), key=lambda stack: stack.size, default=None)
    if largest is None or (backward := readers[largest]) is None:
        return
    body = Graph(forward.params["jaxpr"], inline)
    merge_twins(body, Observed(body.ops))
    made = dict(zip(forward.outputs, body.outputs, strict=True))
    moved = [stack for stack, reader in readers.items() if reader is backward]
    # What a `jax.checkpoint` reads stays saved, so it must be seen as one.
    later = Graph(
        backward.params["jaxpr"], lambda eqn: None if "remat" in eqn.primitive.name else inline(eqn)
    )
    slices = dict(zip(backward.inputs, later.inputs, strict=True))
    remat = Remat(body, [made[v] for v in moved], [slices[v].users for v in moved])
    if not remat.repeats_scores:
        return

    inner_consts, _, inner_slices = _parts(forward, body.inputs)
    outside = dict(zip([*inner_consts, *inner_slices], [*consts, *stacks], strict=True))
    kept = [value for value in forward.outputs if value not in moved]
    stacked = [value for value in remat.saved if value not in outside]

    def step(known: Arrays, carry: list[jax.Array]) -> list[jax.Array]:
        given = dict(zip(body.inputs, _operands(forward, known, carry), strict=True))
        return evaluate(body.ops, given, [*(made[value] for value in kept), *stacked])

    def rebuild(known: Arrays) -> Arrays:
        arrays = remat.rebuild([known[outside[value]] for value in remat.saved])
        return dict(zip(moved, arrays, strict=True))

    results = _rescan(graph, forward, consts, stacks, step)
    outside |= zip(stacked, results[len(kept) :], strict=True)
    own_consts, _, own_stacks = _parts(backward, backward.inputs)
    own_consts += (outside[value] for value in remat.saved if value in inner_consts)
    own_stacks += (outside[value] for value in remat.saved if value not in inner_consts)
    own_stacks = [value for value in own_stacks if value not in moved]
    _rebuild_in(graph, backward, _distinct(own_consts), _distinct(own_stacks), rebuild)
    retire(graph, forward, kept, results[: len(kept)])


def _distinct(values: Sequence[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def _meets(value: Value, ops: set[Op]) -> bool:
    found = [value]
    for each in found:
        if not ops.isdisjoint(each.users):
            return True
        cheap = (op for op in each.users if op.name in support.RECOMPUTABLE)
        found += (op.output for op in cheap if op.output not in found)
    return False


def _recipe(value: Value) -> list[Op]:
    """The cheap operations that make `value` from much smaller values, if there are such."""
    found, ops = [value], []
    for each in found:
        if each.op and each.op.name in support.RECOMPUTABLE:
            # Iotas are followed at any size, as they are what proves a tile masked.
            if each.size * _EXPANSION > value.size or _is_counted(each.op):
                ops.append(each.op)
                found += (operand for operand in _distinct(each.op.inputs) if operand not in found)
        elif each.size * _EXPANSION > value.size:
            return []
    return ops


def _is_counted(op: Op, depth: int = 6) -> bool:
    """Whether a few cheap operations make the result from iotas and constants alone."""
    if not depth or op.name not in support.RECOMPUTABLE:
        return False
    return all(_is_counted(v.op, depth - 1) if v.op else v.constant is not None for v in op.inputs)


def _sink_masks(graph: Graph, op: Op, inline: Inliner) -> None:
    """Makes the wide constants that a loop's scores meet inside the loop."""
    consts, _, stacks = _parts(op, op.inputs)
    if not any(map(_recipe, consts)):
        return
    body = Graph(op.params["jaxpr"], inline)
    scores = on_scores(body.ops)
    masks = [v for v, inner in zip(consts, body.inputs, strict=False) if _meets(inner, scores)]
    needed = {step for mask in masks for step in _recipe(mask)}
    if not needed:
        return
    steps = [step for step in graph.ops if step in needed]
    read = _distinct([*consts, *(value for step in steps for value in step.inputs)])
    sources = [value for value in read if value.op not in needed and value.constant is None]

    def rebuild(known: Arrays) -> Arrays:
        return dict(zip(consts, evaluate(steps, dict(known), consts), strict=True))

    _rebuild_in(graph, op, sources, stacks, rebuild)


def keep_scores_inside(graph: Graph, inline: Inliner) -> None:
    for op in filter(is_plain_scan, list(graph.ops)):
        _unstack_scores(graph, op, inline)
    for op in filter(is_plain_scan, list(graph.ops)):
        _sink_masks(graph, op, inline)
    graph.prune()
