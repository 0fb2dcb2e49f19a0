"""Runs several steps of a `scan` at once, if no step needs the result of another.

Programs cut attention into such steps to keep its scores small. A chain stores no scores, so for it
the cut only makes kernels that are too short to fill the GPU. The steps are independent if all that
the loop carries is counters, and arrays in which each step writes the next tile.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis.idioms.matching import CAST, cone, is_plain, made_by
from analysis.program.graph import Graph, Op, Value, descendants, evaluate
from analysis.reasons import Refusal
from analysis.rules import elementwise, products, support

# These give each step the same values under `vmap`, for the same work. Branches, loops and some
# generators of random bits do not.
_MAPPABLE = support.KNOWN - products.NAMES | {"dot_general"}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    **dict.fromkeys({"broadcast_in_dim", CAST, *elementwise.IDENTITIES}, np.asarray),
}

type _Arrays = dict[Value, jax.Array]
type _State = tuple[jax.Array | int, list[jax.Array]]  # The next step, and the arrays so far.


def _constant(value: Value) -> np.ndarray:
    if value.constant is None or isinstance(value.constant, jax.core.Tracer):
        raise Refusal("a tile's place is data")
    return np.asarray(value.constant)


def _integers(value: Value, leaf: Callable[[Value], np.ndarray] = _constant) -> np.ndarray:
    """The numbers of a scalar or a vector that plain arithmetic makes from what `leaf` knows."""
    ops, leaves = cone(value)
    made = (value, *leaves, *(x for op in ops for x in op.inputs))
    if any(len(x.shape) > 1 or not jnp.isdtype(x.dtype, ("integral", "bool")) for x in made):
        raise Refusal("a tile's place is not made of integers alone")
    known = {x: leaf(x) for x in leaves} | {x: _constant(x) for x in made if x.scalar is not None}
    for op in ops:
        if op.name == "iota":
            numbers = np.arange(op.output.size)
        elif op.name in _ARITHMETIC:
            operands = (known[x].astype(x.dtype) for x in op.inputs)
            numbers = _ARITHMETIC[op.name](*operands)
        else:
            raise Refusal("a tile's place is not plain arithmetic")
        known[op.output] = numbers.astype(op.output.dtype)
    return known[value]


def _increment(before: Value, after: Value) -> Value | None:
    """The constant that each step adds to a counter, if this is one."""
    op = made_by(after, "add", "sub")
    if op is None or before.shape or not jnp.issubdtype(before.dtype, jnp.integer):
        return None
    return op.inputs[1] if op.inputs[0] is before and op.inputs[1].scalar is not None else None


def _sets_one_index(op: Op) -> bool:
    """Whether this is the scatter of `array.at[:, i].set(x)`, along any one axis."""
    (array, index, update), dims = op.inputs, op.params["dimension_numbers"]
    axes = tuple(dims.scatter_dims_to_operand_dims)
    rest = tuple(size for axis, size in enumerate(array.shape) if axis not in axes)
    is_whole = update.shape == rest and tuple(dims.inserted_window_dims) == axes
    return index.shape == (1,) and is_whole and op.params["update_jaxpr"] is None


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The boxes of `array` that the steps read or write. They lie side by side along `axis`.

    Attributes:
        tile: the contents of one box.
        first: where the first one starts along `axis`.
        corner: where all of them start along the other axes, or nothing if they span those.
    """

    array: Value
    tile: Value
    shape: tuple[int, ...]
    axis: int
    first: int
    corner: Sequence[Value]

    def _place(
        self, known: _Arrays, step: jax.Array | int, count: int
    ) -> tuple[list[jax.Array], tuple[int, ...]]:
        """The start and the shape of `count` boxes from that of `step` on."""
        size, start = self.shape[self.axis], [jnp.int32(0)] * len(self.shape)
        for axis, value in enumerate(self.corner):
            room = min(self.array.shape[axis] - self.shape[axis], jnp.iinfo(value.dtype).max)
            if room and axis != self.axis:
                (index,) = evaluate((), known, [value])
                start[axis] = jnp.clip(index, 0, room).astype(jnp.int32)
        start[self.axis] = jnp.int32(self.first + step * size)
        return start, (*self.shape[: self.axis], count * size, *self.shape[self.axis + 1 :])

    def read(self, known: _Arrays, step: jax.Array | int, count: int) -> jax.Array:
        """The tiles of `count` steps, along a new axis before `axis`."""
        (array,), (start, shape) = (
            evaluate((), known, [self.array]),
            self._place(known, step, count),
        )
        if shape != array.shape:
            array = lax.dynamic_slice(array, start, shape, allow_negative_indices=False)
        return lax.reshape(array, (*shape[: self.axis], count, *self.shape[self.axis :]))

    def write(
        self, known: _Arrays, step: jax.Array | int, array: jax.Array, tiles: jax.Array
    ) -> jax.Array:
        start, shape = self._place(known, step, tiles.shape[self.axis])
        box = lax.reshape(tiles, shape)
        if shape == array.shape:
            return box
        return lax.dynamic_update_slice(array, box, start, allow_negative_indices=False)


class Map:
    """A `scan` of independent steps. Raises `Refusal` for any other.

    Attributes:
        ops: the operations whose results differ from step to step, but for the writes of tiles.
    """

    def __init__(self, scan: Op, body: Graph, consts: int, carried: int) -> None:
        self.length: int = scan.params["length"]
        self._reverse: bool = scan.params["reverse"]
        if not all(is_plain(op) and not op.effects for op in body.ops):
            raise Refusal("its steps have effects, or are not plain")
        self._body, self._outside = body, dict(zip(body.inputs, scan.inputs, strict=True))
        self._consts, self._slices = body.inputs[:consts], body.inputs[consts + carried :]
        self._carry = dict(zip(body.inputs[consts : consts + carried], body.outputs, strict=False))
        self._stacked = body.outputs[carried:]
        self._varying = descendants(body.inputs[consts:], lambda _: True)
        self._counters = {x: by for x, y in self._carry.items() if (by := _increment(x, y))}
        self._writes = {x: self._written(x) for x in self._carry if x not in self._counters}
        writers = {self._carry[array].op for array in self._writes}
        self._shared = [op for op in body.ops if self._varying.isdisjoint(op.outputs)]
        self.ops = [op for op in body.ops if op.output in self._varying and op not in writers]
        if any(op.name not in _MAPPABLE for op in self.ops):
            raise Refusal("its steps cannot run side by side")
        moving = (op for op in self.ops if not self._varying.isdisjoint(op.inputs[1:]))
        self._reads = [self._read(op) for op in moving if op.name == "dynamic_slice"]

    def _at_each_step(self, value: Value) -> np.ndarray:
        """The numbers that an integer of the body's holds, in the order of the loop's stacks."""
        if value not in self._outside:
            return _constant(value)
        numbers = _integers(self._outside[value])
        if value in self._counters:
            steps = np.arange(self.length)[:: -1 if self._reverse else 1]
            return (numbers + self._gain(value) * steps).astype(value.dtype)
        return numbers

    def _gain(self, counter: Value) -> int:
        return int(self._counters[counter].scalar) * (
            -1 if made_by(self._carry[counter], "sub") else 1
        )

    def _first(self, index: Value, size: int, extent: int) -> int:
        """Where the boxes start, if each begins where the last one ends and none is clamped."""
        starts = np.broadcast_to(_integers(index, self._at_each_step), self.length).astype(np.int64)
        if (np.diff(starts) != size).any() or starts[0] < 0 or starts[-1] + size > extent:
            raise Refusal("its tiles do not lie side by side")
        return int(starts[0])

    def _tiles(self, array: Value, tile: Value, corner: Sequence[Value]) -> _Tiles:
        match [axis for axis, index in enumerate(corner) if index in self._varying]:
            case [axis]:
                first = self._first(corner[axis], tile.shape[axis], array.shape[axis])
                return _Tiles(array, tile, tile.shape, axis, first, corner)
        raise Refusal("its tiles do not move along one axis")

    def _read(self, op: Op) -> _Tiles:
        array, *corner = op.inputs
        if array in self._varying:
            raise Refusal("its steps would gather their operands")
        return self._tiles(array, op.output, corner)

    def _written(self, array: Value) -> _Tiles:
        result = self._carry[array]
        op = made_by(result, "dynamic_update_slice", "scatter")
        is_unread = not (array.returned or result.users) and self._body.outputs.count(result) == 1
        if op is None or op.inputs[0] is not array or array.users != [op] or not is_unread:
            raise Refusal("a step may need the result of another")
        if op.name == "dynamic_update_slice":
            return self._tiles(array, op.inputs[1], op.inputs[2:])
        if not _sets_one_index(op):
            raise Refusal("its steps scatter their results")
        (axis,) = map(int, op.params["dimension_numbers"].inserted_window_dims)  # NumPy's by vmap.
        shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        first = self._first(op.inputs[1], 1, array.shape[axis])
        return _Tiles(array, op.inputs[2], shape, axis, first, ())

    def _counted(self, counter: Value, initial: jax.Array, steps: jax.Array | int) -> jax.Array:
        """A counter after so many steps."""
        change = jnp.asarray(steps).astype(counter.dtype) * self._counters[counter].scalar
        return initial - change if made_by(self._carry[counter], "sub") else initial + change

    def _together(
        self,
        given: Mapping[Value, jax.Array],
        count: int,
        state: _State,
        slices: Sequence[jax.Array],
    ) -> tuple[_State, list[jax.Array]]:
        """`count` steps, as the body of a loop."""
        (step, arrays), known = state, {value: given[value] for value in self._consts}
        evaluate(self._shared, known, ())
        places = step + lax.iota(jnp.int32, count)
        done = self.length - 1 - places if self._reverse else places
        own = {x: (stack, 0) for x, stack in zip(self._slices, slices, strict=True)}
        own |= {x: (self._counted(x, given[x], done), 0) for x in self._counters}
        own |= {x.tile: (x.read(known, step, count), x.axis) for x in self._reads}
        writes = list(self._writes.values())

        def one_step(*operands: jax.Array) -> list[list[jax.Array]]:
            mine = known | dict(zip(own, operands, strict=True))
            evaluate([op for op in self.ops if op.output not in own], mine, ())
            return [evaluate((), mine, xs) for xs in ([x.tile for x in writes], self._stacked)]

        in_axes, out_axes = tuple(axis for _, axis in own.values()), [[x.axis for x in writes], 0]
        mapped = jax.vmap(one_step, in_axes, out_axes, axis_size=count)
        tiles, stacked = mapped(*(array for array, _ in own.values()))
        arrays = [x.write(known, step, *xs) for x, *xs in zip(writes, arrays, tiles, strict=True)]
        return (step + count, arrays), stacked

    def run(self, count: int, *operands: jax.Array) -> list[jax.Array]:
        """The loop's results, by `count` steps at a time. That divides its length."""
        given = dict(zip(self._body.inputs, operands, strict=True))
        arrays, stacks = ([given[x] for x in xs] for xs in (self._writes, self._slices))
        together = functools.partial(self._together, given, count)
        if count == self.length:
            (_, arrays), stacked = together((0, arrays), stacks)
        else:
            groups = self.length // count
            stacks = [x.reshape(groups, count, *x.shape[1:]) for x in stacks]
            first: _State = jnp.int32(0), arrays
            (_, arrays), stacked = lax.scan(together, first, stacks, groups)
            stacked = [x.reshape(self.length, *x.shape[2:]) for x in stacked]
        final = dict(zip(self._writes, arrays, strict=True))
        final |= {x: self._counted(x, given[x], self.length) for x in self._counters}
        return [*(final[x] for x in self._carry), *stacked]
