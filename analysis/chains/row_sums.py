"""Sums a whole plane row by row, as for a learnt scale's gradient, so that a sweep shares the work.

A sum or a maximum over both rows and columns would otherwise be a chain with one row, on one SM.
And a sum over the batch that comes first, as for a learnt slope, would leave an array of the
scores' size, so it is postponed. A sum of one term, as the derivative of `keepdims` leaves, would
hide a row's statistic from the scores that use it, so it becomes a reshape.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jax import lax

from analysis import dtypes
from analysis.chains.plane import REDUCTIONS, REGROUPINGS, Plane, is_inner
from analysis.dtypes import BF16, F16, F32
from analysis.idioms.matching import CAST, DEPTH, Replacement, cone, is_plain, is_private
from analysis.program.graph import Graph, Op, Value, evaluate
from analysis.reasons import Refusal
from analysis.rules.support import RECOMPUTABLE

_MOVES = REGROUPINGS | {"neg"}
_KEEPING_FINITE = _MOVES | {CAST, "iota", "add", "sub", "abs", "max", "min"}
_MAX_ROW_VALUES = 64  # It keeps planning linear.


def _whole_sums(plane: Plane) -> Iterator[tuple[Op, tuple[int, ...]]]:
    """Each sum over rows and columns, with the axes that the plane's first product sums over."""
    product = next((sink for sink in plane.sinks if sink.matrix), None)
    if product is None or product.matrix is None:
        return
    shared = frozenset().union(*(c.names for c in product.matrix[1]))
    rows = plane.digits.keys() - shared
    longest = max(sorted(rows), key=plane.digits.__getitem__, default=None)
    for sink in plane.sinks:
        if sink.is_statistic and longest in sink.over and product.over < sink.over:
            axes = tuple(d for d, c in enumerate(sink.at) if c.names and c.names <= product.over)
            if axes and is_plain(sink.op):
                yield sink.op, axes


def _in_two_steps(op: Op, first: tuple[int, ...], x: jax.Array) -> jax.Array:
    kept = [d for d in range(x.ndim) if d not in first]
    second = [i for i, d in enumerate(kept) if d in op.params["axes"]]
    if op.name == "reduce_max":
        return lax.reduce_max(lax.reduce_max(x, first), second)
    return lax.reduce_sum(lax.reduce_sum(x.astype(F32), first), second).astype(x.dtype)


def _is_position(value: Value) -> bool:
    """Whether `value` is made from integers alone, by steps that keep it finite."""
    ops, leaves = cone(value)
    numbers = (v.scalar for op in ops for v in op.inputs if v.scalar is not None)
    return (
        value.dtype in (F32, BF16)
        and all(op.name in _KEEPING_FINITE and op.output.dtype != F16 for op in ops)
        and not any(dtypes.is_float(leaf.dtype) for leaf in leaves)
        and all(abs(float(number)) < 2**31 for number in numbers)
    )


def _way_to_next_sum(first: Op) -> list[Op]:
    """The only uses of a sum up to a further one, if they just move it or weigh it by positions."""
    way, value = list[Op](), first.output
    while is_private(value) and len(way) < DEPTH:
        way.append(op := value.users[0])
        if op.name == "reduce_sum" and op.output.size < value.size:
            return way
        factors = (other for other in op.inputs if other is not value)
        is_linear = op.name in _MOVES | {"reduce_sum"} or (
            op.name == "mul" and all(map(_is_position, factors))
        )
        if not is_linear or op.output.size != value.size or not is_plain(op):
            break
        value = op.output
    return []


def _summed_last(
    first: Op, way: Sequence[Op], factors: Sequence[Value], x: jax.Array, *arrays: jax.Array
) -> jax.Array:
    def rest(term: jax.Array) -> jax.Array:
        known = {first.output: term, **dict(zip(factors, arrays, strict=True))}
        for op in way[:-1]:
            if op.name == "reduce_sum":  # It sums one term, and a plane would end there.
                known[op.output] = known[op.inputs[0]].reshape(op.output.shape)
            else:
                evaluate([op], known, [])
        return evaluate(way[-1:], known, [way[-1].output])[0]

    each: Callable[[jax.Array], jax.Array] = rest
    for axis in sorted(first.params["axes"]):
        each = jax.vmap(each, axis)
    return each(x).sum(range(len(first.params["axes"])))


def _postponed(plane: Plane) -> Iterator[tuple[Op, Replacement]]:
    """The last sum of each pair whose first leaves both rows and columns, and what replaces it."""
    contracted = frozenset().union(*(sink.over for sink in plane.sinks if sink.matrix))
    for sink in plane.sinks if contracted else ():
        if sink.op.name != "reduce_sum" or not sink.over.isdisjoint(contracted):
            continue
        if is_plain(sink.op) and (way := _way_to_next_sum(sink.op)):
            made = {sink.op.output, *(op.output for op in way)}
            factors = list(dict.fromkeys(v for op in way for v in op.inputs if v not in made))
            fn = functools.partial(_summed_last, sink.op, way, factors)
            yield way[-1], (fn, [sink.value, *factors])


def _sums_of_one_term(plane: Plane) -> Iterator[Op]:
    """Those that follow the plane's statistics."""
    found = [sink.op.output for sink in plane.sinks if sink.is_statistic]
    for value in found:
        for op in value.users:
            is_idle = op.name == "reduce_sum" and op.output.size == value.size and is_plain(op)
            if is_idle:
                yield op
            is_row = (is_idle or op.name in RECOMPUTABLE) and op.output.size == value.size
            if is_row and op.output not in found and len(found) < _MAX_ROW_VALUES:
                found.append(op.output)


def _by_rows(plane: Plane) -> Iterator[tuple[Op, Replacement]]:
    for op in _sums_of_one_term(plane):
        yield op, (functools.partial(lax.reshape, new_sizes=op.output.shape), op.inputs)
    for op, axes in _whole_sums(plane):
        yield op, (functools.partial(_in_two_steps, op, axes), op.inputs)


def _restate(graph: Graph, rule: Callable[[Plane], Iterable[tuple[Op, Replacement]]]) -> None:
    sums = (op for op in graph.ops if op.name in REDUCTIONS and is_plain(op))
    sizes, found = {op.inputs[0].size for op in sums}, dict[Op, Replacement]()
    for op in filter(is_inner, graph.ops):
        if op.output.size in sizes:
            with contextlib.suppress(Refusal):
                found = dict(rule(Plane(op))) | found
    ops, graph.ops = graph.ops, []
    for op in ops:
        graph.ops.append(op)
        if replacement := found.get(op):
            fn, args = replacement
            graph.replace(op.output, *graph.trace(op, fn, *args))
    graph.prune()


def sum_by_rows(graph: Graph) -> None:
    """Restates each sum of `graph` that runs over the rows and the columns of a chain's scores."""
    _restate(graph, _postponed)
    _restate(graph, _by_rows)
