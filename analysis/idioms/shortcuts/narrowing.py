"""An array of products and elementwise work, of which any part can be computed on its own.

Axes are labelled by their number in that array.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp

from analysis.idioms.matching import DEPTH, history, is_plain
from analysis.idioms.shortcuts.labelled import Labelled, Labels, Product, contract
from analysis.program.graph import Op, Value, evaluate
from analysis.rules import elementwise

FLOPS_PER_BYTE = 200  # What tensor cores do while memory delivers a byte.
LAUNCH_BYTES = 4 << 20  # What memory delivers while a kernel starts.
ELEMENTWISE = frozenset(elementwise.TABLE) | {"convert_element_type", "stop_gradient", "name"}

type Pick = Callable[[Labelled], Labelled]


@dataclasses.dataclass(frozen=True)
class Narrowed:
    """A product that only the selection needs, with its operands labelled as that is."""

    product: Product
    labels: tuple[Sequence[Hashable], Sequence[Hashable]]

    @staticmethod
    def of(value: Value) -> Narrowed | None:
        origin, transposes = history(value, "transpose")
        product = Product.of(origin.op)
        if product is None or not is_plain(product.op):
            return None
        if any(op.inputs[0].returned or len(op.inputs[0].users) > 1 for op in transposes):
            return None
        roles = list(product.result)
        for op in transposes:
            roles = [roles[d] for d in op.params["permutation"]]
        lhs, rhs = ([roles.index(r) if r in roles else r for r in side] for side in product.roles)
        return Narrowed(product, (lhs, rhs))

    def selected(self, pick: Pick, operands: Sequence[jax.Array], kept: Labels) -> Labelled:
        x, y = (pick(Labelled.of(*each)) for each in zip(operands, self.labels, strict=True))
        op = self.product.op
        return contract(x, y, kept, op.params["precision"], op.output.dtype)


def _only_for(consumer: Op, source: Value) -> tuple[list[Op], dict[Value, Narrowed]]:
    """The elementwise operations, in order, and the products that nothing else needs."""
    cone: dict[Op, None] = {}

    def gather(value: Value, depth: int) -> None:
        op = value.op
        if op is None or op in cone or value.shape != source.shape:
            return
        if op.name in ELEMENTWISE and depth < DEPTH and len(cone) < 2 * DEPTH:
            for operand in op.inputs:
                gather(operand, depth + 1)
        cone[op] = None

    gather(source, 0)
    inside, between, narrowed = {consumer}, [], {}
    for op in reversed(cone):
        if op.output.returned or not op.output.users or not inside.issuperset(op.output.users):
            continue
        if op.name in ELEMENTWISE:
            inside.add(op)
            between.append(op)
        elif product := Narrowed.of(op.output):
            narrowed[op.output] = product
    return between[::-1], narrowed


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How `source` is made: by the operations `between`, of `products` and of `others`."""

    source: Value
    between: Sequence[Op]
    products: Mapping[Value, Narrowed]
    others: Sequence[Value]

    @staticmethod
    def of(source: Value, consumer: Op) -> Recipe:
        """Goes back from `source` as far as nothing but `consumer` needs the work."""
        between, products = _only_for(consumer, source)
        made = {*products, *(op.output for op in between)}
        others = dict.fromkeys(v for op in between for v in op.inputs if v not in made)
        return Recipe(source, between, products, list(others))

    @property
    def args(self) -> list[Value]:
        operands = (value for each in self.products.values() for value in each.product.op.inputs)
        return [*self.others, *operands]

    def select(self, given: Mapping[Value, jax.Array], labels: Labels, pick: Pick) -> Labelled:
        """What `pick` takes of `source`, which has these `labels`, from the arrays of `args`."""
        found = {v: pick(Labelled.of(given[v], range(len(v.shape)))) for v in self.others}
        for value, each in self.products.items():
            both = [given[operand] for operand in each.product.op.inputs]
            found[value] = each.selected(pick, both, labels)
        known = {v: x.arranged(labels) for v, x in found.items()}
        shape = jnp.broadcast_shapes(*(x.shape for x in known.values()))
        known = {v: jnp.broadcast_to(x, shape) for v, x in known.items()}
        (result,) = evaluate(self.between, known, [self.source])
        return Labelled.of(result, labels)
