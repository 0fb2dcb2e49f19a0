"""Arrays whose axes have labels, as in `einsum`, so that a rule need not track their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from analysis.dtypes import BF16, F16, F32, I32, DType
from analysis.program.graph import Op
from analysis.rules import products

type Labels = tuple[Hashable, ...]


def longer_than_one(labels: Sequence[Hashable], shape: Sequence[int]) -> Labels:
    """An axis of size 1 has no label, so it matches an axis of any size."""
    return tuple(label for label, size in zip(labels, shape, strict=True) if size != 1)


@dataclasses.dataclass(frozen=True)
class Labelled:
    array: jax.Array
    labels: Labels

    @staticmethod
    def of(array: jax.Array, labels: Sequence[Hashable]) -> Labelled:
        return Labelled(jnp.squeeze(array), longer_than_one(labels, jnp.shape(array)))

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))

    def arranged(self, labels: Sequence[Hashable]) -> jax.Array:
        """The array with its axes in the order of `labels`. Those that it lacks have size 1."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        lacking = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return lax.expand_dims(lax.transpose(self.array, order), lacking)

    def astype(self, dtype: DType) -> Labelled:
        return Labelled(self.array.astype(dtype), self.labels)

    def summed_to(self, kept: Sequence[Hashable]) -> Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = tuple(label for label in self.labels if label in kept)
        return Labelled(lax.reduce_sum(self.array, axes) if axes else self.array, labels)

    def __mul__(self, other: Labelled) -> Labelled:
        """Elementwise, in the order of this array's axes and then the other's."""
        labels = tuple(dict.fromkeys(self.labels + other.labels))
        return Labelled(self.arranged(labels) * other.arranged(labels), labels)


def contract(
    x: Labelled, y: Labelled, kept: Labels, precision: lax.PrecisionLike, dtype: DType
) -> Labelled:
    """The product that sums over the shared labels that are not `kept`."""
    shared = [label for label in x.labels if label in y.labels]
    batch = [label for label in shared if label in kept]
    summed = [label for label in shared if label not in kept]

    def axes(labels: Sequence[Hashable]) -> tuple[list[int], list[int]]:
        return list(map(x.labels.index, labels)), list(map(y.labels.index, labels))

    # None was resolved when the program was traced, and must not be resolved again.
    precision = lax.Precision.DEFAULT if precision is None else precision
    array = lax.dot_general(x.array, y.array, (axes(summed), axes(batch)), precision, dtype)
    return Labelled(array, (*batch, *(each for each in x.labels + y.labels if each not in shared)))


def sum_type(dtype: DType) -> DType:
    return F32 if dtypes.is_float(dtype) else dtype


@dataclasses.dataclass(frozen=True)
class Product:
    """An ordinary `dot_general`, with its axes' roles as labels."""

    op: Op
    roles: tuple[Sequence[products.Role], Sequence[products.Role]]
    result: Sequence[products.Role]

    @staticmethod
    def of(op: Op | None) -> Product | None:
        """None for a dot algorithm, or for types in which the product also rounds its operands."""
        if op is None or op.name != "dot_general" or op.output.dtype not in (F32, BF16, F16, I32):
            return None
        if products.has_algorithm(op):
            return None
        types = [value.dtype for value in op.inputs]
        if not all(t in dtypes.NAMES and dtypes.holds(op.output.dtype, t) for t in types):
            return None
        axes = products.axes(op)
        return Product(op, (axes.lhs, axes.rhs), axes.result)

    def labels(self, side: int) -> Labels:
        return longer_than_one(self.roles[side], self.op.inputs[side].shape)

    @property
    def kept(self) -> Labels:
        return longer_than_one(self.result, self.op.output.shape)

    @property
    def summed(self) -> Labels:
        return tuple(label for label in self.labels(0) if label not in self.result)

    def finish(self, result: Labelled) -> jax.Array:
        """`result` as the product would have given it."""
        return result.arranged(self.result).astype(self.op.output.dtype)
