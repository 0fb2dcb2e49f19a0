"""Products too thin for the tensor cores, which as elementwise work need no array in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import compat
from analysis.dtypes import BF16, F32
from analysis.idioms.matching import (
    CAST,
    DEPTH,
    Replacement,
    cone,
    feeds_product,
    history,
    is_plain,
    made_by,
    plus_zero,
)
from analysis.idioms.shortcuts.labelled import (
    Labelled,
    Labels,
    Product,
    contract,
    longer_than_one,
    sum_type,
)
from analysis.program.graph import Op, Value, evaluate

# A branch stalls the GPU's queue for about a tenth of the time in which XLA sums this many terms.
LEAST_TERMS = 1 << 29
LEAST_REUSE = 32  # Terms for each element that is read or written.
LEAST_GENERATED = 1 << 22  # Elements. A smaller array stays in L2.
_MOST_FACTORS, _MOST_TERMS = 6, 16


def outer_product(op: Op) -> Replacement:
    """A product that sums nothing is a multiplication, which its users can repeat."""
    product = Product.of(op)
    if product is None or product.summed:
        return None

    def multiply(*operands: jax.Array) -> jax.Array:
        x, y = (
            Labelled.of(operand, roles).arranged(product.result).astype(op.output.dtype)
            for operand, roles in zip(operands, product.roles, strict=True)
        )
        return x * y

    return multiply, op.inputs


def _is_generated(value: Value) -> bool:
    """Whether an array is elementwise work on broadcasts of much smaller ones."""
    ops, leaves = cone(value)
    if not ops or value.size < LEAST_GENERATED or any(op.name == "gather" for op in ops):
        return False
    return sum(leaf.size for leaf in leaves) * LEAST_REUSE <= value.size


def short_sum(op: Op) -> Replacement:
    """A sum of a few terms over an outer broadcast, as a distance is, written out term by term.

    As elementwise work it runs where it is used, so no array of all pairs is stored.
    """
    term, axes = op.inputs[0], op.params["axes"]
    if len(axes) != 1 or term.shape[axes[0]] > _MOST_TERMS or term.dtype not in (F32, BF16):
        return None
    if not (_is_generated(term) and feeds_product(op.output)):
        return None

    def add(terms: jax.Array) -> jax.Array:
        parts = (x.astype(F32) for x in jnp.unstack(terms, axis=axes[0]))
        total = functools.reduce(operator.add, parts).astype(term.dtype)
        return total if made_by(term, "square", "abs") else plus_zero(total)

    return add, op.inputs


def short_dots(op: Op) -> Replacement:
    """Dot products of a few terms between generated vectors, as a `short_sum` of their products."""
    if (product := Product.of(op)) is None or set(product.labels(0)) != set(product.labels(1)):
        return None
    if op.inputs[0].size > _MOST_TERMS * op.output.size or not feeds_product(op.output):
        return None
    if not all(map(_is_generated, op.inputs)):
        return None
    run = functools.partial(_multiply_and_sum, product, product.roles, Labelled.summed_to)
    return run, op.inputs


def matrix_vector(op: Op) -> Replacement:
    """Matrix-vector products are a multiplication and a sum, which fuse with the matrices' maker.

    That pays where the matrices are gathered or generated, or are another product, as in a
    quadratic form.
    """
    if (product := Product.of(op)) is None:
        return None
    for side in (0, 1):
        operand, vectors = op.inputs[side], op.inputs[1 - side]
        if operand.returned or not set(product.labels(side)).issuperset(product.labels(1 - side)):
            continue
        ops, leaves = cone(operand)
        is_gathered = any(o.name == "gather" and o.output.size == operand.size for o in ops)
        is_product = any(made_by(v, "dot_general") and v.size == operand.size for v in leaves)
        # Products of two vectors XLA runs as a multiplication and a sum by itself.
        is_generated = vectors.size < operand.size and _is_generated(operand)
        if is_gathered or ((is_product or is_generated) and set(operand.users) == {op}):
            matrices, transposes = history(operand, "transpose")
            roles = list(product.roles[side])
            for each in reversed(transposes):
                roles = [roles[d] for d in np.argsort(each.params["permutation"])]
            labels = roles, product.roles[1 - side]
            if is_gathered or is_product:
                add = _sum_gathered if is_gathered else Labelled.summed_to
                run = functools.partial(_multiply_and_sum, product, labels, add)
                return run, (matrices, vectors)
            run = functools.partial(_multiply_and_sum, product, labels, _sum_generated)
            return _generating(matrices, vectors, run)
    return None


def _generating(
    matrices: Value, vectors: Value, run: Callable[[jax.Array, jax.Array], jax.Array]
) -> Replacement:
    """`run` on matrices of its own. XLA would merge those that are spelt twice, and store them."""
    ops, leaves = cone(matrices)

    def generate_and_run(*arrays: jax.Array) -> jax.Array:
        *sources, vector = lax.optimization_barrier(arrays)
        (generated,) = evaluate(ops, dict(zip(leaves, sources, strict=True)), [matrices])
        return run(generated, vector)

    return generate_and_run, (*leaves, vectors)


def _sum_gathered(terms: Labelled, kept: Labels) -> Labelled:
    summed = [axis for axis, label in enumerate(terms.labels) if label not in kept]
    if not summed or terms.labels[-1] not in kept:
        return terms.summed_to(kept)
    left = tuple(label for label in terms.labels if label in kept)
    return Labelled(compat.sum_in_place(terms.array, summed), left)


def _sum_generated(terms: Labelled, kept: Labels) -> Labelled:
    summed = [label for label in terms.labels if label not in kept]
    if summed and len(terms.labels) > 1:
        longest = max(summed, key=terms.sizes.__getitem__)
        rows = tuple(label for label in terms.labels if label != longest)
        terms = Labelled(compat.sum_of_generated(terms.arranged([*rows, longest])), rows)
    return terms.summed_to(kept)


def _multiply_and_sum(
    product: Product,
    labels: Sequence[Sequence[Hashable]],
    add: Callable[[Labelled, Labels], Labelled],
    *operands: jax.Array,
) -> jax.Array:
    dtype = sum_type(product.op.output.dtype)
    x, y = (Labelled.of(*each).astype(dtype) for each in zip(operands, labels, strict=True))
    return product.finish(add(x * y, product.kept))


@dataclasses.dataclass(frozen=True)
class _Factor:
    value: Value
    axes: Sequence[Hashable]
    absolute: bool

    @property
    def labels(self) -> Labels:
        return longer_than_one(self.axes, self.value.shape)


class _Monomial:
    """`term` as a product of smaller arrays, with the operations that multiply them, in order."""

    def __init__(self, term: Value) -> None:
        self.factors: list[_Factor] = []
        self.ops: dict[Op, None] = {}
        self._size = term.size
        self._split(term, range(len(term.shape)), False, 0)

    def _split(self, value: Value, axes: Sequence[Hashable], absolute: bool, depth: int) -> None:
        op = value.op
        operands = self._operands(op, axes) if op and depth < DEPTH else []
        if op is None or not operands or len(self.factors) > _MOST_FACTORS:
            self.factors.append(_Factor(value, axes, absolute))
            return
        for operand, its_axes in operands:
            self._split(operand, its_axes, absolute or op.name == "abs", depth + 1)
        self.ops[op] = None

    def _operands(self, op: Op, axes: Sequence[Hashable]) -> list[tuple[Value, Sequence[Hashable]]]:
        if not op.inputs or any(v.dtype not in (F32, BF16) for v in op.inputs) or not is_plain(op):
            return []
        x = op.inputs[0]
        if op.name == "transpose":
            order = list(op.params["permutation"])
            return [(x, [axes[order.index(d)] for d in range(len(order))])]
        if op.name == "broadcast_in_dim":
            return [(x, [axes[d] for d in op.params["broadcast_dimensions"]])]
        if op.output.size < self._size:
            return []
        is_square = op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)
        if is_square or op.name in ("mul", "abs") or (op.name == CAST and op.output.dtype == F32):
            return [(v, axes[: len(v.shape)]) for v in op.inputs * (2 if is_square else 1)]
        return []

    def sides(self) -> tuple[list[_Factor], list[_Factor]] | None:
        """The factors in two groups, each of which has the axes of its first."""
        first, *rest = sorted(self.factors, key=lambda factor: -factor.value.size)
        left = [factor for factor in rest if set(first.labels).issuperset(factor.labels)]
        right = [factor for factor in rest if not set(first.labels).issuperset(factor.labels)]
        if right and all(set(right[0].labels).issuperset(factor.labels) for factor in right):
            return [first, *left], right
        return None


def summed_outer_products(op: Op) -> Replacement:
    """sum((x * y)**2) = sum(x**2 * y**2), a matrix product if x and y vary along different axes.

    So for any product of such arrays, their squares and their magnitudes. It runs in full f32 and
    adds the same terms. As `x**2` can leave the range of f32 where `x * y` does not, the program
    checks the factors' sizes, and computes the sum as written unless they are moderate.
    """
    term = op.inputs[0]
    if term.dtype not in (F32, BF16) or term.size < LEAST_TERMS:
        return None
    monomial = _Monomial(term)
    if len(monomial.factors) > _MOST_FACTORS or (sides := monomial.sides()) is None:
        return None
    covered = {label for side in sides for label in side[0].labels}
    moved = op.output.size + sum(side[0].value.size for side in sides)
    if math.prod(term.shape[d] for d in range(len(term.shape)) if d in covered) < term.size:
        return None
    if moved * LEAST_REUSE > term.size:
        return None
    values = list(dict.fromkeys(factor.value for factor in monomial.factors))
    kept = tuple(d for d in range(len(term.shape)) if d not in op.params["axes"])
    least, most = 2.0 ** (-80 / max(map(len, sides))), 2.0 ** (120 / len(monomial.factors))

    def as_product(*arrays: jax.Array) -> jax.Array:
        def read(factor: _Factor) -> Labelled:
            array = arrays[values.index(factor.value)].astype(F32)
            return Labelled.of(jnp.abs(array) if factor.absolute else array, factor.axes)

        x, y = (functools.reduce(operator.mul, map(read, side)) for side in sides)
        x, y = x.summed_to(kept + y.labels), y.summed_to(kept + x.labels)
        return contract(x, y, kept, lax.Precision.HIGHEST, F32).arranged(kept).astype(term.dtype)

    def as_written(*arrays: jax.Array) -> jax.Array:
        known = dict(zip(values, arrays, strict=True))
        return evaluate([*monomial.ops, op], known, op.outputs)[0]

    def run(*arrays: jax.Array) -> jax.Array:
        tops = jnp.stack([jnp.max(jnp.abs(array)).astype(F32) for array in arrays])
        is_moderate = jnp.all((tops <= most) & ((tops >= least) | (tops == 0)))
        return lax.cond(is_moderate, as_product, as_written, *arrays)

    return run, values
