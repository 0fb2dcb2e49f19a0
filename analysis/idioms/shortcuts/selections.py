"""A slice, a gather or a diagonal of a product computes only those elements.

The selection moves to the product's operands, past any elementwise work between the two. Axes are
labelled by their number in the array that is selected from.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.idioms.matching import (
    Replacement,
    is_positive_zero,
    made_by,
    plus_zero,
)
from analysis.idioms.one_hot import one_hot
from analysis.idioms.shortcuts.gathers import Picks, take
from analysis.idioms.shortcuts.labelled import Labelled, Labels
from analysis.idioms.shortcuts.narrowing import FLOPS_PER_BYTE, LAUNCH_BYTES, Narrowed, Pick, Recipe
from analysis.program.graph import Op, Value

_SECTOR_BYTES = 32  # What memory delivers for one element, if its neighbours are not wanted.
LEAST_GAIN = 2


@dataclasses.dataclass(frozen=True)
class _Selection:
    """What `consumer` takes of `source`.

    Attributes:
        window: the new size of each axis that is sliced.
        picked, count: the axes that are indexed together, and by how many points.
        labels: those of what is selected.
        run: takes a function from a `Pick` to what it selects of `source`, and then `args`.
    """

    source: Value
    consumer: Op
    args: Sequence[Value]
    labels: Labels
    run: Callable[..., jax.Array]
    window: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    picked: Sequence[Hashable] = ()
    count: int = 1

    def size(self, sizes: Mapping[Hashable, int]) -> int:
        """How many elements it takes of an array with these axes."""
        whole = (self.window.get(a, size) for a, size in sizes.items() if a not in self.picked)
        return math.prod(whole) * (self.count if any(a in sizes for a in self.picked) else 1)


def _window(op: Op) -> _Selection:
    source, shape = op.inputs[0], op.output.shape
    window: dict[Hashable, int] = {d: n for d, n in enumerate(shape) if n != source.shape[d]}

    def run(select: Callable[[Pick], Labelled], *starts: jax.Array) -> jax.Array:
        def pick(x: Labelled) -> Labelled:
            array = x.array
            for d, size in enumerate(shape):
                if d not in window or d not in x.labels:
                    continue
                if starts:
                    array = lax.dynamic_slice_in_dim(
                        array, starts[d], size, x.labels.index(d), allow_negative_indices=False
                    )
                else:
                    ends = op.params["start_indices"][d], op.params["limit_indices"][d]
                    step = op.params["strides"][d] if op.params["strides"] else 1
                    array = lax.slice_in_dim(array, *ends, step, x.labels.index(d))
            return Labelled(array, x.labels)

        return select(pick).arranged(range(len(shape)))

    return _Selection(source, op, op.inputs[1:], tuple(range(len(shape))), run, window)


def _at_points(places: Mapping[int, jax.Array], points: Labels) -> Pick:
    def pick(x: Labelled) -> Labelled:
        picked = [axis for axis in places if axis in x.labels]
        rest = [label for label in x.labels if label not in picked]
        if not picked:
            return x
        taken = take(x.arranged([*picked, *rest]), *(places[axis] for axis in picked))
        return Labelled.of(taken, [*points, *rest])

    return pick


def _reshaped_window(op: Op) -> _Selection | None:
    """A window of the axes into which a reshape cuts one axis is a gather along that one."""
    whole, reshape = op.inputs[0], made_by(op.inputs[0], "reshape")
    if reshape is None or reshape.params["dimensions"] or whole.returned or len(whole.users) > 1:
        return None
    source, window = reshape.inputs[0], _window(op)
    # The row-major numbering of the elements shows which new axes an old one became.
    strides = [math.prod(whole.shape[d + 1 :]) for d in range(len(whole.shape))]
    for axis, size in enumerate(source.shape):
        stride = math.prod(source.shape[axis + 1 :])
        parts = [d for d, s in enumerate(strides) if stride <= s < stride * size]
        shape = [whole.shape[d] for d in parts]
        is_cut = parts and strides[parts[-1]] == stride and math.prod(shape) == size
        if is_cut and window.window and set(parts).issuperset(window.window):
            break
    else:
        return None
    labels = tuple("point" if d == axis else d for d in range(len(source.shape)))

    def run(select: Callable[[Pick], Labelled], *starts: jax.Array) -> jax.Array:
        places = Labelled.of(lax.iota(jnp.int32, size).reshape(shape), parts)
        kept = window.run(lambda pick: pick(places), *starts).reshape(-1)
        found = select(_at_points({axis: kept}, ("point",))).arranged(labels)
        return found.reshape(op.output.shape)

    count = math.prod(op.output.shape[d] for d in parts)
    return _Selection(source, reshape, window.args, labels, run, {}, [axis], count)


def _slice(op: Op) -> _Selection:
    return _reshaped_window(op) or _window(op)


def _gather(op: Op) -> _Selection | None:
    if (picks := Picks.of(op)) is None or op.output.dtype not in dtypes.NAMES:
        return None

    def run(select: Callable[[Pick], Labelled], indices: jax.Array) -> jax.Array:
        places, valid = picks.places(indices)
        found = select(_at_points(places, picks.points)).arranged(picks.layout)
        if picks.fill is None:
            return found
        valid = Labelled.of(valid, picks.points).arranged(picks.layout)
        return jnp.where(valid, found, jnp.full_like(found, picks.fill))

    source, args = op.inputs[0], op.inputs[1:]
    return _Selection(source, op, args, picks.layout, run, {}, picks.picked, picks.count)


def _masked_sum(op: Op) -> _Selection | None:
    """A sum under a one-hot mask, as `trace` and `einsum("ii->i")` have."""
    term, summed = op.inputs[0], op.params["axes"]
    masking = made_by(term, "select_n", "mul")
    if masking is None or term.returned or set(term.users) != {op}:
        return None
    if masking.name == "mul":
        choices = [masking.inputs, masking.inputs[::-1]]
    else:
        is_where = len(masking.inputs) == 3 and is_positive_zero(masking.inputs[1])
        choices = [masking.inputs[::2]] * is_where
    found = (
        (source, hot)
        for mask, source in choices
        for axis in summed
        if source.shape == term.shape and len(mask.shape) == len(term.shape)
        if (hot := one_hot(mask, axis))
    )
    source, hot = next(found, (term, None))
    if hot is None:
        return None
    others = [d for d in range(len(term.shape)) if d != hot.axis]
    shape, points = [term.shape[d] for d in others], tuple(("point", d) for d in others)

    def run(select: Callable[[Pick], Labelled], *sources: jax.Array) -> jax.Array:
        place, valid = hot.places(*sources)
        places = {d: lax.broadcasted_iota(jnp.int32, shape, i) for i, d in enumerate(others)}
        places[hot.axis] = jnp.broadcast_to(jnp.where(valid, place, 0), shape)
        chosen = plus_zero(select(_at_points(places, points)).arranged(points))
        terms = jnp.broadcast_to(jnp.where(valid, chosen, jnp.zeros_like(chosen)), shape)
        return lax.reduce_sum(terms, [i for i, d in enumerate(others) if d in summed])

    axes = range(len(term.shape))
    return _Selection(source, masking, hot.sources, points, run, {}, axes, math.prod(shape))


def _costs(product: Narrowed, selection: _Selection) -> tuple[float, float]:
    """What the whole product and the selected one take, in bytes of memory traffic."""
    op = product.product.op
    operands = [
        {label: size for label, size in zip(labels, value.shape, strict=True) if size > 1}
        for labels, value in zip(product.labels, op.inputs, strict=True)
    ]
    depth = math.prod(size for a, size in operands[0].items() if not isinstance(a, int))
    per_result = 2 * depth / FLOPS_PER_BYTE + op.output.dtype.itemsize
    results = selection.size(dict(enumerate(selection.source.shape)))
    # A batch of matrix-vector products reads its gathered operands where they are.
    is_fused = bool(selection.picked) and results * depth in map(selection.size, operands)
    narrowed = results * per_result
    for sizes, value in zip(operands, op.inputs, strict=True):
        count = selection.size(sizes)
        size = count * value.nbytes / value.size
        if any(axis in selection.picked for axis in list(sizes)[-1:]):
            narrowed += min(count * _SECTOR_BYTES, value.nbytes)
        is_copied = any(axis in selection.picked or axis in selection.window for axis in sizes)
        narrowed += 3 * size + LAUNCH_BYTES if is_copied and not is_fused else size
    return op.output.size * per_result + sum(value.nbytes for value in op.inputs), narrowed


def selected_product(op: Op) -> Replacement:
    kinds = {"gather": _gather, "reduce_sum": _masked_sum}
    if not op.output.size or (selection := kinds.get(op.name, _slice)(op)) is None:
        return None
    recipe = Recipe.of(selection.source, selection.consumer)
    costs = [_costs(product, selection) for product in recipe.products.values()]
    if not costs or any(after * LEAST_GAIN > before for before, after in costs):
        return None
    args = [*recipe.args, *selection.args]

    def run(*arrays: jax.Array) -> jax.Array:
        given = dict(zip(args, arrays, strict=True))
        select = functools.partial(recipe.select, given, selection.labels)
        result = selection.run(select, *(given[value] for value in selection.args))
        return jnp.broadcast_to(result, op.output.shape)

    return run, args
