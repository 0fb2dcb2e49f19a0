"""The operations around a huge product, and a way to cut them all along its rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from analysis.idioms.matching import is_plain, made_by
from analysis.pieces.cuts import REDUCTIONS, Cut, passed
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import products, support

type Cuts = Mapping[Op, Sequence[Cut | None]]

_CHEAP = support.RECOMPUTABLE | {"iota"}


def following(ops: Iterable[Op], starts: Collection[Op]) -> set[Op]:
    """`starts`, and those of `ops` that depend on them."""
    found = set(starts)
    for op in ops:
        if any(value.op in found for value in op.inputs):
            found.add(op)
    return found


def _preceding(ops: Sequence[Op], ends: Collection[Op]) -> set[Op]:
    found = set(ends)
    for op in reversed(ops):
        if op in found:
            found.update(value.op for value in op.inputs if value.op)
    return found


@dataclasses.dataclass(frozen=True)
class Section:
    """What must be in the loop if no array of the size of `seed`'s result is to be stored.

    Attributes:
        ops: those that make or read such arrays, and all that lie between them, in order.
        copied: those among them that only spread small arrays, and may serve others too.
        huge: the arrays of that size that come from a product.
        statistic: a reduction along each row that later work on the row needs.
    """

    seed: Op
    ops: Sequence[Op]
    copied: Collection[Op]
    huge: Collection[Value]
    statistic: Op

    @property
    def results(self) -> list[Value]:
        """What the rest of the program reads."""
        inside = set(self.ops)
        made = (value for op in self.ops if op not in self.copied for value in op.outputs)
        return [v for v in made if v.returned or not inside.issuperset(v.users)]

    @property
    def width(self) -> int:
        """The elements of a row, which are the words of the vocabulary."""
        return self.statistic.inputs[0].size // self.statistic.output.size

    @property
    def kept(self) -> int:
        """How many huge arrays wait for the statistic: the logits, and under a cap its tanh too."""
        before = _preceding(self.ops, [self.statistic])
        return sum(v.op in before and not before.issuperset(v.users) for v in self.huge)

    @property
    def operands(self) -> list[Value]:
        inside = set(self.ops)
        read = (value for op in self.ops for value in op.inputs)
        return list(dict.fromkeys(v for v in read if v.op not in inside and v.scalar is None))

    def cut(self, axis: int) -> Cuts:
        """The cuts at each operation, if the seed's result is cut along `axis`."""
        inside, cuts = set(self.ops), dict[Op, Sequence[Cut | None]]()
        pending = [(self.seed.output, Cut(axis, 1, self.seed.output.shape[axis], 1))]
        for value, cut in pending:
            for op in (value.op, *value.users):
                if op is not None and op in inside and op not in cuts:
                    values = (*op.inputs, *op.outputs)
                    cuts[op] = passed(op, values.index(value), cut)
                    found = zip(values, cuts[op], strict=True)
                    pending += ((v, c) for v, c in found if c and v.op in inside)
        if len(cuts) != len(inside):
            raise Refusal("some of the work needs all the rows")
        for op in self.ops:
            for value, wanted in zip(op.inputs, cuts[op], strict=False):
                if value.op in cuts and (wanted is None or wanted != cuts[value.op][-1]):
                    raise Refusal("some of the work needs all the rows")
        return cuts


def _is_filled(value: Value, user: Op) -> bool:
    """Whether an operand is one number in every place, which the plan of the body should see."""
    spread = made_by(value, "broadcast_in_dim")
    return spread is not None and not spread.inputs[0].shape and value.shape == user.output.shape


def around(seed: Op, ops: Sequence[Op]) -> Section | None:
    """The section of `ops` around a product, or None if a loop would save nothing.

    Raises `Refusal` if it would, but there can be none.
    """

    def is_large(value: Value) -> bool:
        return isinstance(value.size, int) and 2 * value.size > seed.output.size

    stemming: set[Value] = set()
    for op in ops:
        if op.name == "dot_general" or not stemming.isdisjoint(op.inputs):
            stemming.update(filter(is_large, op.outputs))
    core, huge, pending = set[Op](), set[Value](), [seed]
    for op in pending:
        if op not in core:
            core.add(op)
            for value in stemming.intersection((*op.inputs, *op.outputs)) - huge:
                huge.add(value)
                pending += filter(None, (value.op, *value.users))
    if not any(op.name == "dot_general" and not huge.isdisjoint(op.inputs) for op in core):
        return None  # One kernel can reduce it as it is made.
    reductions = (op for op in ops if op in core and op.name in REDUCTIONS)
    needed = _preceding(ops, [value.op for value in huge if value.op])
    if (statistic := next((op for op in reductions if op in needed), None)) is None:
        return None  # It is not normalised, so kernels pass over it only once.
    if any(value.returned for value in huge):
        raise Refusal("its result is needed whole")
    inside = following(ops, core) & _preceding(ops, core)
    if any(op.name in products.NAMES for op in inside - core):
        raise Refusal("other layers lie between its uses")
    copied: set[Op] = set()
    for op in reversed(ops):
        if op in inside or op in copied:
            cheap = (v for v in op.inputs if is_large(v) or _is_filled(v, op))
            copied.update(
                v.op for v in cheap if v.op and v.op not in inside and v.op.name in _CHEAP
            )
    members = [op for op in ops if op in inside or op in copied]
    if any(op.effects or not is_plain(op) for op in members):
        raise Refusal("some of the work has effects, or is spread over devices")
    return Section(seed, members, copied, huge, statistic)
