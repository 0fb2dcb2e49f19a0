"""How a cut along one axis passes through an operation, and the operation on one piece."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax import lax

from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise, products

REDUCTIONS = frozenset(
    {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin"}
)
# The operations that may reduce the rows, each with how the results of its pieces combine.
COMBINING = {
    "reduce_sum": lax.add,
    "dot_general": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
}
# The parameter that holds the sizes of an operation's result.
_SIZES = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}

# Axes with equal labels are cut together. One labelled None cannot be cut.
type _Labels = Sequence[Hashable | None]


@dataclasses.dataclass(frozen=True)
class Piece:
    """`length` places from `start`. With no length it runs to the end, which differs by array."""

    start: jax.Array | int
    length: int | None

    def length_of(self, cut: Cut) -> int:
        return self.length or cut.extent - int(self.start)


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis that is read as `(outer, extent, inner)`, and cut along the middle of these.

    `outer` and `inner` are 1 until a reshape merges the axis with its neighbours.
    """

    axis: int
    outer: int
    extent: int
    inner: int

    def shape(self, whole: Sequence[int], piece: Piece) -> tuple[int, ...]:
        size = self.outer * piece.length_of(self) * self.inner
        return (*whole[: self.axis], size, *whole[self.axis + 1 :])

    def _unmerged(self, x: jax.Array) -> jax.Array:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        return x if self.outer == 1 else x.reshape(*before, self.outer, -1, *after)

    def read(self, whole: jax.Array, piece: Piece) -> jax.Array:
        part = lax.dynamic_slice_in_dim(
            self._unmerged(whole),
            piece.start * self.inner,
            piece.length_of(self) * self.inner,
            self.axis + (self.outer > 1),
            allow_negative_indices=False,
        )
        return part.reshape(self.shape(whole.shape, piece))

    def write(self, whole: jax.Array, part: jax.Array, piece: Piece) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            self._unmerged(whole),
            self._unmerged(part),
            piece.start * self.inner,
            self.axis + (self.outer > 1),
            allow_negative_indices=False,
        ).reshape(whole.shape)


def _window_labels(
    shape: Sequence[int], sizes: Sequence[int], dropped: Sequence[int], indexed: Sequence[int]
) -> list[Hashable | None]:
    """For each axis of a gather's or a scatter's window, the operand's axis that it covers."""
    axes = [axis for axis in range(len(shape)) if axis not in dropped]
    covers = zip(axes, sizes, strict=True)
    return [axis if size == shape[axis] and axis not in indexed else None for axis, size in covers]


def _indexing_labels(op: Op) -> list[_Labels]:
    """Those of the operand, the indices and the windows of a gather or a scatter."""
    (operand, indices, *updates), dims = op.inputs, op.params["dimension_numbers"]
    if updates:
        windows, places = updates[0], dims.update_window_dims
        dropped, indexed = dims.inserted_window_dims, dims.scatter_dims_to_operand_dims
        batches = dims.scatter_indices_batching_dims
    else:
        windows, places = op.output, dims.offset_dims
        dropped, indexed = dims.collapsed_slice_dims, dims.start_index_map
        batches = dims.start_indices_batching_dims
    paired = dict(zip(batches, dims.operand_batching_dims, strict=True))
    of_indices = [paired.get(axis) for axis in range(len(indices.shape))]
    sizes = [windows.shape[axis] for axis in places]
    inside = iter(_window_labels(operand.shape, sizes, (*dropped, *paired.values()), indexed))
    outside = iter(of_indices)
    of_windows = [next(inside if a in places else outside) for a in range(len(windows.shape))]
    return [
        [a if a in of_windows else None for a in range(len(operand.shape))],
        of_indices,
        of_windows,
    ]


def _labels(op: Op) -> list[_Labels]:
    """The labels of the axes of each operand, and then of each result."""
    params, values = op.params, (*op.inputs, *op.outputs)
    first, result = range(len(values[0].shape)), op.output.shape

    def alike(fixed: Sequence[int] = ()) -> list[_Labels]:
        return [[None if a in fixed else a for a in range(len(v.shape))] for v in values]

    match op.name:
        case "dot_general":
            axes = products.axes(op)
            return [axes.lhs, axes.rhs, axes.result]
        case "broadcast_in_dim":
            return [params["broadcast_dimensions"], range(len(result))]
        case "transpose":
            return [first, params["permutation"]]
        case name if name in REDUCTIONS or name == "squeeze":
            gone = params["dimensions" if name == "squeeze" else "axes"]
            return [first, [axis for axis in first if axis not in gone]]
        case "iota":
            return alike()
        case "concatenate":
            return alike([params["dimension"]])
        case "top_k" | "cumsum":
            return alike([params["axis"]])
        case "slice":
            return alike([a for a in first if result[a] != values[0].shape[a]])
        case "pad":
            return alike([a for a in first if any(params["padding_config"][a])])
        case "gather":
            return _indexing_labels(op)
        case "scatter" | "scatter-add":
            labels = _indexing_labels(op)
            return [*labels, labels[0]]
        case name if name in elementwise.NAMES and len(values[0].shape) <= len(result):
            return alike()
    raise Refusal(f"{op.name} cannot run in pieces")


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut:
    before = math.prod(old[: cut.axis]) * cut.outer
    for axis, size in enumerate(new):
        outer, rest = divmod(before, math.prod(new[:axis]))
        if outer and not rest and size % (outer * cut.extent) == 0:
            return Cut(axis, outer, cut.extent, size // (outer * cut.extent))
    raise Refusal("a reshape splits the rows")


def _moves_only_the_end(op: Op, axis: int) -> bool:
    """Whether `op` drops or adds the last places of `axis`, as a shift to the next token does."""
    if op.name == "pad":
        before, _, between = op.params["padding_config"][axis]
        return not (before or between)
    if op.name == "slice":
        strides = op.params["strides"]
        return not op.params["start_indices"][axis] and (not strides or strides[axis] == 1)
    return False


def passed(op: Op, place: int, cut: Cut) -> list[Cut | None]:
    """The cuts of the operands and then the results of `op`, if the one at `place` has `cut`.

    An operand with none is read whole. A result with none combines those of its pieces.
    """
    values = (*op.inputs, *op.outputs)
    if op.name == "reshape" and op.params["dimensions"] is None:
        return [_reshaped(cut, values[place].shape, value.shape) for value in values]
    if cut.outer == cut.inner == 1 and _moves_only_the_end(op, cut.axis):
        return [Cut(cut.axis, 1, v.shape[cut.axis], 1) if v.shape else None for v in values]
    labels = _labels(op)
    label, size = labels[place][cut.axis], values[place].shape[cut.axis]

    def cut_of(value: Value, own: _Labels) -> Cut | None:
        if label not in own or value.shape[axis := own.index(label)] != size:
            return None
        return dataclasses.replace(cut, axis=axis)

    cuts = list(map(cut_of, values, labels))
    if label is None or (cuts[-1] is None and op.name not in COMBINING):
        raise Refusal(f"{op.name} mixes the rows")
    return cuts


def resized(op: Op, cuts: Sequence[Cut | None], piece: Piece) -> Mapping[str, object]:
    """The parameters of `op` on one piece."""
    if op.name == "pad" and (old := cuts[0]) and (new := cuts[-1]):
        config = list(op.params["padding_config"])
        config[new.axis] = 0, piece.length_of(new) - piece.length_of(old), 0
        return {"padding_config": tuple(config)}
    name, cut = ("slice_sizes", cuts[0]) if op.name == "gather" else (_SIZES.get(op.name), cuts[-1])
    if name is None or cut is None:
        return op.params
    if op.name == "gather" and cut.axis in op.params["dimension_numbers"].operand_batching_dims:
        return op.params
    return {**op.params, name: cut.shape(op.params[name], piece)}
