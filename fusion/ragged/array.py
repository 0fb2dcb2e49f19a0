"""`Ragged`: an array with one axis divided into components whose extents are data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from analysis.program.tracing import PyTree
from fusion.arguments import is_traced, static_integers
from fusion.primitives.grouped import grouped_dot
from fusion.primitives.splits import split_view_p
from fusion.ragged.components import Components
from fusion.ragged.mapping import map_rows

type Operator = Callable[..., Ragged]


class _ProductOptions(TypedDict):
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None


def _elementwise(fn: Callable[..., jax.Array]) -> Operator:
    """An operator whose derivatives are finite at zero, so that cleared rows are harmless."""
    return lambda self, *others: self._from_results(
        fn(self._cleared(), *map(self._operand, others))
    )


def _singular(fn: Callable[..., jax.Array]) -> Operator:
    return lambda self, other: self.map(fn, other)


def _both_ways(
    fn: Callable[..., jax.Array], make: Callable[..., Operator] = _elementwise
) -> tuple[Operator, Operator]:
    return make(fn), make(lambda a, b: fn(b, a))


def _equality(fn: Callable[..., jax.Array]) -> Operator:
    """As for an array, an object of an unrelated type is simply not equal."""

    def compare(self: Ragged, other: object) -> Ragged:
        if not isinstance(other, Ragged | jax.Array | np.ndarray | np.generic | Number | list):
            return NotImplemented
        return _elementwise(fn)(self, other)

    return compare


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Ragged:
    """The rows of `data` along `axis`, divided into components. `partition` makes one.

    Rows that belong to no component keep their place in `data`. Every operation ignores what they
    hold, and gives zeros there, in its result and in its gradient.
    """

    data: jax.Array
    layout: Components
    axis: int = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def component_shape(self) -> tuple[int, ...]:
        """The shape of the extents."""
        return self.layout.shape

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of `data`, with `axis` replaced by the component axes and a None."""
        return self._around((*self.component_shape, None))

    @property
    def extents(self) -> jax.Array:
        """The number of rows in each component, as int32, after any repair of traced extents."""
        return jnp.asarray(self._layout.extents).reshape(self.component_shape)

    def __repr__(self) -> str:
        # Transformations fill pytrees with placeholders, so this may not assume arrays.
        data = jax.typeof(self.data) if isinstance(self.data, jax.Array) else self.data
        return f"Ragged({data}, axis={self.axis}, components={self.component_shape})"

    # Taking it apart.

    def components(self) -> list[PyTree]:
        """The components as separate arrays, in lists nested like the extents."""
        if is_traced(self._layout):
            raise TypeError(
                f"components needs concrete extents, because they decide the shapes, but those of "
                f"{self} are traced. padded() gives a view with a mask."
            )
        spans = zip(*self.layout.spans(), strict=True)
        ranges = tuple((start, start + extent) for start, extent in spans)
        pieces = np.empty(len(ranges), dtype=object)
        for index, piece in enumerate(split_view_p.bind(self.data, axis=self.axis, ranges=ranges)):
            pieces[index] = piece
        return pieces.reshape(self.component_shape).tolist()

    def padded(self, length: int | None = None, fill: ArrayLike = 0) -> tuple[jax.Array, jax.Array]:
        """The components padded with `fill` or cut to `length` rows, and a mask of the real rows.

        The values have `shape` with `length` for the None; the mask is `[*components, length]`.
        `length` defaults to the largest extent or, if the extents are traced, to the whole axis.
        """
        layout = self._layout
        if length is None:
            length = layout.rows if is_traced(layout) else max(layout.spans()[1], default=0)
        length = _count("padded", "a length", length)
        position = jnp.arange(length, dtype=jnp.int32)
        mask = position < layout.extents[:, None]
        # A row of `fill` after the last serves every padded position, even of an empty array.
        rows = self._rows_first()
        rows = jnp.concatenate([rows, jnp.full_like(rows, fill, shape=(1, *rows.shape[1:]))])
        index = jnp.where(mask, layout.starts[:, None] + position, layout.rows)
        values = jnp.moveaxis(rows[index], (0, 1), (self.axis, self.axis + 1))
        padded_shape = (*self.component_shape, length)
        return values.reshape(self._around(padded_shape)), mask.reshape(padded_shape)

    def narrow(self, group_offset: ArrayLike, count: int) -> Ragged:
        """The same data with only `count` components, from flat number `group_offset` on."""
        layout, count = self._layout, _count("narrow", "a count", count)
        if is_traced(group_offset):
            first = jnp.asarray(group_offset)
            if first.ndim or not jnp.issubdtype(first.dtype, jnp.integer):
                raise TypeError(f"A group offset is one integer, but got {jax.typeof(first)}.")
            first = first.astype(jnp.int32) if first.dtype.itemsize < 4 else first
            lowest = max(-count, jnp.iinfo(first.dtype).min)
            first = jnp.clip(first, lowest, layout.count).astype(jnp.int32)
        else:
            number = _count("narrow", "a group offset", group_offset)
            if number + count > layout.count:
                raise ValueError(
                    f"{count} groups from the group offset {number} run past the {layout.count} "
                    f"components of {self}."
                )
            first = jnp.int32(number)
        return replace(self, layout=layout.narrow(first, count))

    # Elementwise work.

    def with_data(self, data: ArrayLike) -> Ragged:
        """Another array with the same rows on the same axis, divided in the same way."""
        data = jnp.asarray(data)
        if data.shape[self.axis : self.axis + 1] != (self.layout.rows,):
            raise ValueError(
                f"Data for {self} needs {self.layout.rows} rows on axis {self.axis}, but has shape "
                f"{data.shape}."
            )
        return replace(self, data=data)

    def map(self, fn: Callable[..., PyTree], *others: Ragged | ArrayLike) -> PyTree:
        """Applies `fn` to the data of `self` and of `others`. It must treat each row on its own.

        Each array that `fn` returns becomes a `Ragged`. An operand that is not a `Ragged`
        broadcasts against the shape of `sum()`, so it may hold a value for each component.
        """
        operands = [self._cleared(), *map(self._operand, others)]
        by_row = [
            i
            for i, (given, x) in enumerate(zip((self, *others), operands, strict=True))
            if isinstance(given, Ragged) or (np.ndim(x) and np.shape(x)[self.axis] != 1)
        ]

        def of_rows(*rows: jax.Array) -> PyTree:
            given = dict(zip(by_row, rows, strict=True))
            return fn(*(given.get(i, x) for i, x in enumerate(operands)))

        rows = [jnp.asarray(operands[i]) for i in by_row]
        return self._from_results(map_rows(of_rows, rows, self._layout.owned(), self.axis))

    def astype(self, dtype: DTypeLike) -> Ragged:
        return self._from_results(self._cleared().astype(dtype))

    def broadcast(self, value: ArrayLike) -> Ragged:
        """Repeats a value for each component over its rows: `[g, n]` becomes `[rows, n]`."""
        value = jnp.asarray(value)
        stop = self.axis + len(self.component_shape)
        if value.shape[self.axis : stop] != self.component_shape:
            raise ValueError(
                f"broadcast needs a value with the components {self.component_shape} from axis "
                f"{self.axis} on, but got shape {value.shape}."
            )
        flat = jnp.moveaxis(lax.collapse(value, self.axis, stop), self.axis, 0)
        return self._from_rows_first(self._layout.spread(flat))

    def sum(self) -> jax.Array:
        """The sum of each component's rows: `[rows, n]` becomes `[g, n]`. It repeats exactly."""
        dtype = jax.eval_shape(jnp.sum, self.data).dtype
        sums = self._layout.sum(self._rows_first().astype(dtype))
        return jnp.moveaxis(sums, 0, self.axis).reshape(self._around(self.component_shape))

    # Products.

    def dot(
        self,
        w: ArrayLike,
        *,
        group_offset: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
    ) -> Ragged:
        """Multiplies each component `[rows, k]` by its own weight in `w: [g, k, n]`.

        A `[k, n]` weight is shared by all. With `group_offset`, `w` holds the weights of only
        some components, from that flat number on, and the rows of the others give zeros.
        """
        options: _ProductOptions = {
            "precision": precision,
            "preferred_element_type": preferred_element_type,
        }
        layout, w = self._layout, jnp.asarray(w)
        if self.axis == self.data.ndim - 1 or w.ndim < 2 or w.shape[-2] != self.data.shape[-1]:
            raise ValueError(
                f"A grouped product needs data [rows, k] and weights [g, k, n], but got {self} "
                f"and shape {w.shape}."
            )
        if group_offset is not None:
            if w.ndim != 3:
                raise ValueError(f"A group offset needs weights [g, k, n], but got {w.shape}.")
            return self.with_data(self.narrow(group_offset, len(w)).dot(w, **options).data)
        if w.ndim == 2:
            return self._from_results(jnp.matmul(self._cleared(), w, **options))
        if w.shape[:-2] not in (layout.shape, (layout.count,)):
            raise ValueError(
                f"The extents have shape {layout.shape}, which counts {layout.count} components, "
                f"but the weights {w.shape} count {math.prod(w.shape[:-2])}. If the weights are "
                "those of only some components, use dot(w, group_offset=first)."
            )
        x, w = _promote(layout.clear_gaps(self._rows_first()), w)
        # Any axes between the rows and k make each row several rows of the product.
        offsets = layout.offsets * math.prod(x.shape[1:-1]) if x.ndim > 2 else layout.offsets
        y = grouped_dot(lax.collapse(x, 0, -1), lax.collapse(w, 0, -2), offsets, **options)
        return self._from_rows_first(layout.clear_gaps(y.reshape(*x.shape[:-1], w.shape[-1])))

    def contract(
        self,
        other: Ragged | ArrayLike,
        *,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
    ) -> jax.Array:
        """The product over the ragged axis: `[rows, k]` and `[rows, n]` give `[g, k, n]`.

        An `other` that is not a `Ragged` has its rows on axis 0.
        """
        layout = self._layout
        if not isinstance(other, Ragged):
            other = replace(self, axis=0).with_data(other)
        self._require_same_components(other)
        a, b = _promote(self._rows_first(), other._rows_first())
        lhs, rhs = (layout.clear_gaps(x).reshape(len(x), math.prod(x.shape[1:])) for x in (a, b))
        product = grouped_dot(
            lhs,
            rhs,
            layout.offsets,
            mode="contraction",
            precision=precision,
            preferred_element_type=preferred_element_type,
        )
        return product.reshape(*layout.shape, *a.shape[1:], *b.shape[1:])

    @property
    def T(self) -> Ragged:
        """The data with its axes reversed, so that `r.T @ s` is `r.contract(s)`."""
        return replace(self, data=self.data.T, axis=self.data.ndim - 1 - self.axis)

    def __matmul__(self, other: Ragged | ArrayLike) -> PyTree:
        contracts_rows = self.axis == self.data.ndim - 1
        if isinstance(other, Ragged):
            if not contracts_rows or other.axis != 0:
                raise ValueError(
                    "A product of two Ragged values contracts their ragged axes, as r.T @ s does, "
                    f"but got {self} and {other}."
                )
            return self.contract(other)
        return self.contract(other) if contracts_rows else self.dot(other)

    __array_ufunc__ = None  # Makes NumPy leave `array + ragged` to the reflected operators.
    __neg__, __abs__ = _elementwise(operator.neg), _elementwise(operator.abs)
    __invert__ = _elementwise(operator.invert)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, _singular)
    __pow__, __rpow__ = _both_ways(operator.pow, _singular)
    __lt__, __le__ = _elementwise(operator.lt), _elementwise(operator.le)
    __gt__, __ge__ = _elementwise(operator.gt), _elementwise(operator.ge)
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self.dtype == bool:  # Otherwise `if r == s` would always hold.
            raise ValueError(f"The truth of {self} is ambiguous. Reduce it first, as with sum().")
        return True

    @property
    def _layout(self) -> Components:
        """The layout, once it is known not to be a stack that `vmap` or `scan` returned."""
        if self.layout.offsets.ndim != 1:
            raise ValueError(
                f"{self} is a stack of {self.layout.offsets.shape[:-1]} Ragged values. Work on it "
                "under jax.vmap, or take its data with combine."
            )
        return self.layout

    def _around[Size](self, middle: tuple[Size, ...]) -> tuple[int | Size, ...]:
        return (*self.data.shape[: self.axis], *middle, *self.data.shape[self.axis + 1 :])

    def _rows_first(self) -> jax.Array:
        return jnp.moveaxis(self.data, self.axis, 0)

    def _from_rows_first(self, rows: jax.Array) -> Ragged:
        return replace(self, data=jnp.moveaxis(rows, 0, self.axis))

    def _from_results(self, results: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self.with_data(self.with_data(x)._cleared()), results)

    def _cleared(self) -> jax.Array:
        return self._layout.clear_unowned(self.data, self.axis)

    def _operand(self, other: Ragged | ArrayLike) -> ArrayLike:
        """`other` as an array that broadcasts against `data`."""
        if isinstance(other, Ragged):
            self._require_same_components(other)
            if (other.axis, other.data.ndim) != (self.axis, self.data.ndim):
                raise ValueError(f"{self} and {other} need the same rank and ragged axis.")
            return other._cleared()
        if np.ndim(other) == 0:
            return other
        value, target = jnp.asarray(other), self._around(self.component_shape)
        given, stop = value.shape, self.axis + len(self.component_shape)
        if value.ndim == len(target) + 1 and value.shape[stop] == 1:
            value = value.squeeze(stop)  # [g, 1, n] spells out the ragged axis.
        shape = (1,) * (len(target) - value.ndim) + value.shape
        before, middle, after = shape[: self.axis], shape[self.axis : stop], shape[stop:]
        if len(shape) != len(target) or any(
            size not in (1, count) for size, count in zip(middle, self.component_shape, strict=True)
        ):
            raise ValueError(
                f"An operand of {self} must broadcast against {target}, a value for each "
                f"component, but has shape {given}. For a value for each row, use with_data."
            )
        if math.prod(middle) == 1:
            return value.reshape(*before, 1, *after)
        return self.broadcast(jnp.broadcast_to(value, before + self.component_shape + after)).data

    def _require_same_components(self, other: Ragged) -> None:
        ours, theirs = self._layout, other._layout
        if (ours.shape, ours.rows) != (theirs.shape, theirs.rows):
            raise ValueError(f"{self} and {other} must have the same rows and components.")
        if ours is theirs or is_traced((ours, theirs)):
            return
        a, b = ours.spans(), theirs.spans()
        if a != b:
            raise ValueError(
                f"Ragged operands must have the same components, but one has extents {a[1]} from "
                f"rows {a[0]}, and the other {b[1]} from rows {b[0]}."
            )


def _promote(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.result_type(a, b)
    return a.astype(dtype), b.astype(dtype)


def _count(name: str, what: str, value: ArrayLike) -> int:
    if is_traced(value):
        raise TypeError(f"{name} needs {what} known while tracing, but got {value}.")
    array = static_integers(name, what, value)
    if array.ndim or array.item() < 0:
        raise ValueError(f"{name} needs {what} that is one integer from 0 up, but got {value!r}.")
    return array.item()
