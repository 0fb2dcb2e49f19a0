"""What each movement of data does to coordinates. Emitters never see a reshape.

`PULL` rules go against the flow of data: given coordinates in an operation's result, they say which
element of which operand is there. `PUSH` rules go with it, out of a product: given coordinates in
an operand, they say where that element lands, and under which guard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from analysis.dtypes import I32, U32, is_float, is_signed, limits
from analysis.ir.guard import ALWAYS, NEVER, Guard, where, within
from analysis.ir.index import ZERO, Index, Read, flatten, substitute, unflatten
from analysis.ir.nodes import Constant, Node, Position, constant, convert, holding, select
from analysis.program.graph import Op, Value

type Coordinates = tuple[Index, ...]
type ElementAt = Callable[[Value, Coordinates], Node]


def _regroup(at: Coordinates, old: Sequence[int], new: Sequence[int]) -> Coordinates:
    """Reshapes one run of axes at a time, so that an axis that is kept keeps its coordinate."""
    result: list[Index] = []
    i = j = 0
    while j < len(new):
        first_i, first_j, have, want = i, j, 1, new[j]
        j += 1
        while have != want:
            if have < want:
                have, i = have * old[i], i + 1
            else:
                want, j = want * new[j], j + 1
        result += unflatten(flatten(at[first_i:i], old[first_i:i]), new[first_j:j])
    return tuple(result)


def _order(op: Op) -> Sequence[int]:
    """The order in which a transpose or a reshape takes its operand's axes."""
    order = op.params.get("permutation" if op.name == "transpose" else "dimensions")
    return range(len(op.inputs[0].shape)) if order is None or op.name == "squeeze" else order


def _slicing(op: Op) -> list[tuple[int, int]]:
    starts = op.params["start_indices"]
    return list(zip(starts, op.params["strides"] or [1] * len(starts), strict=True))


def _stepped(at: Index, start: int, step: int, count: int) -> tuple[Index, Guard]:
    """Which of `count` elements laid `step` apart from `start` is at `at`, if one is."""
    inside = within(at, start, start + (count - 1) * step + 1)
    return (at - start) // step, inside & where([-((at - start) % step)])


def _reversed(op: Op, at: Coordinates) -> Coordinates:
    axes, shape = op.params["dimensions"], op.output.shape
    return tuple(shape[d] - 1 - c if d in axes else c for d, c in enumerate(at))


def _guarded(read: ElementAt, value: Value, at: Coordinates, guard: Guard, otherwise: Node) -> Node:
    if guard is NEVER or value.size == 0:
        return otherwise
    return select(holding(guard), read(value, substitute(at, guard.narrowed())), otherwise)


def clamped(node: Node, first: int, last: int) -> Index:
    """An index from data, held in a range as XLA holds a start index."""
    if isinstance(node, Constant):
        return Index.of(min(max(node.value, first), last))
    if node.dtype == U32:
        node = node.apply("min", min(last, limits(I32)[1]))
    return Index.of(Read(convert(node, I32), first, last))


def _pull_reshape(op: Op, at: Coordinates, read: ElementAt) -> Node:
    (x,), order = op.inputs, list(_order(op))
    permuted = _regroup(at, op.output.shape, [x.shape[d] for d in order])
    return read(x, tuple(permuted[order.index(d)] for d in range(len(order))))


def _pull_broadcast(op: Op, at: Coordinates, read: ElementAt) -> Node:
    x, axes = op.inputs[0], op.params["broadcast_dimensions"]
    return read(x, tuple(ZERO if n == 1 else at[d] for d, n in zip(axes, x.shape, strict=True)))


def _pull_tile(op: Op, at: Coordinates, read: ElementAt) -> Node:
    return read(op.inputs[0], tuple(c % n for c, n in zip(at, op.inputs[0].shape, strict=True)))


def _pull_slice(op: Op, at: Coordinates, read: ElementAt) -> Node:
    steps = zip(at, _slicing(op), strict=True)
    return read(op.inputs[0], tuple(c * step + start for c, (start, step) in steps))


def _pull_dynamic_slice(op: Op, at: Coordinates, read: ElementAt) -> Node:
    x, *starts = op.inputs
    slack = [whole - part for whole, part in zip(x.shape, op.output.shape, strict=True)]
    offsets = [clamped(read(s, ()), 0, n) for s, n in zip(starts, slack, strict=True)]
    return read(x, tuple(c + offset for c, offset in zip(at, offsets, strict=True)))


def _pull_pad(op: Op, at: Coordinates, read: ElementAt) -> Node:
    x, fill = op.inputs
    inside, guard = [], ALWAYS
    for c, size, (low, _, gap) in zip(at, x.shape, op.params["padding_config"], strict=True):
        coordinate, found = _stepped(c, low, gap + 1, size)
        inside.append(coordinate)
        guard &= found
    return _guarded(read, x, tuple(inside), guard, read(fill, ()))


def _joined(op: Op) -> tuple[int, list[int]]:
    """The axis of a concatenation or a stack, and where on it each operand starts and ends."""
    axis = op.params["axis" if op.name == "stack" else "dimension"]
    ends = [0]
    for piece in op.inputs:
        ends.append(ends[-1] + (1 if op.name == "stack" else piece.shape[axis]))
    return axis, ends


def _pull_concatenate(op: Op, at: Coordinates, read: ElementAt) -> Node:
    axis, ends = _joined(op)
    result: Node | None = None
    for piece, start, stop in zip(op.inputs, ends, ends[1:], strict=False):
        if (guard := within(at[axis], start, stop)) is NEVER:
            continue
        along = () if op.name == "stack" else (at[axis] - start,)
        inner = (*at[:axis], *along, *at[axis + 1 :])
        node = read(piece, substitute(inner, guard.narrowed()))
        result = (
            node if result is None else select(holding(where([at[axis] - start])), node, result)
        )
    return constant(0, op.output.dtype) if result is None else result


def fill_value(op: Op) -> Constant:
    """What a gather gives for an index out of range."""
    dtype, value = op.output.dtype, op.params["fill_value"]
    if value is None:
        value = jnp.nan if is_float(dtype) else limits(dtype)[0 if is_signed(dtype) else 1]
    return constant(dtype.type(value), dtype)


def _pull_gather(op: Op, at: Coordinates, read: ElementAt) -> Node:
    (x, indices), dims = op.inputs, op.params["dimension_numbers"]
    entry = tuple(c for d, c in enumerate(at) if d not in dims.offset_dims)
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    window = iter(at[d] for d in dims.offset_dims)
    inside = [ZERO if d in dropped else next(window) for d in range(len(x.shape))]
    for d, e in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        inside[d] = entry[e]
    checks = []
    for i, d in enumerate(dims.start_index_map):
        start = read(indices, (*entry, Index.of(i)))
        last = x.shape[d] - op.params["slice_sizes"][d]
        inside[d] += clamped(start, 0, last)
        wide = convert(start, I32)
        checks.append(wide.compare("ge", 0) & wide.compare("le", last))
    result = read(x, tuple(inside))
    if op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        for check in checks:
            result = select(check, result, fill_value(op))
    return result


def _pull_iota(op: Op, at: Coordinates, read: ElementAt) -> Node:
    return convert(Position(I32, at[op.params["dimension"]]), op.output.dtype)


PULL: dict[str, Callable[[Op, Coordinates, ElementAt], Node]] = {
    "broadcast_in_dim": _pull_broadcast,
    "reshape": _pull_reshape,
    "squeeze": _pull_reshape,
    "transpose": _pull_reshape,
    "rev": lambda op, at, read: read(op.inputs[0], _reversed(op, at)),
    "tile": _pull_tile,
    "slice": _pull_slice,
    "dynamic_slice": _pull_dynamic_slice,
    "pad": _pull_pad,
    "concatenate": _pull_concatenate,
    "stack": _pull_concatenate,
    "gather": _pull_gather,
    "iota": _pull_iota,
}


def _push_reshape(op: Op, operand: int, at: Coordinates) -> tuple[Coordinates, Guard]:
    shape, order = op.inputs[0].shape, _order(op)
    return _regroup(tuple(at[d] for d in order), [shape[d] for d in order], op.output.shape), ALWAYS


def _push_broadcast(op: Op, operand: int, at: Coordinates) -> tuple[Coordinates, Guard]:
    placed = dict(zip(op.params["broadcast_dimensions"], at, strict=True))
    return tuple(placed.get(d, ZERO) for d in range(len(op.output.shape))), ALWAYS


def _push_slice(op: Op, operand: int, at: Coordinates) -> tuple[Coordinates, Guard]:
    inside, guard = [], ALWAYS
    for c, (start, step), count in zip(at, _slicing(op), op.output.shape, strict=True):
        coordinate, kept = _stepped(c, start, step, count)
        inside.append(ZERO if count == 1 else coordinate)
        guard &= kept
    return tuple(inside), guard


def _push_concatenate(op: Op, operand: int, at: Coordinates) -> tuple[Coordinates, Guard]:
    axis, ends = _joined(op)
    if op.name == "stack":
        return (*at[:axis], Index.of(operand), *at[axis:]), ALWAYS
    return (*at[:axis], at[axis] + ends[operand], *at[axis + 1 :]), ALWAYS


PUSH: dict[str, Callable[[Op, int, Coordinates], tuple[Coordinates, Guard]]] = {
    "broadcast_in_dim": _push_broadcast,
    "reshape": _push_reshape,
    "squeeze": _push_reshape,
    "transpose": _push_reshape,
    "rev": lambda op, operand, at: (_reversed(op, at), ALWAYS),
    "slice": _push_slice,
    "concatenate": _push_concatenate,
    "stack": _push_concatenate,
}
