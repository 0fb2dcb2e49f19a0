"""What a backward pass may compute again, because a chain will keep it out of memory there too.

A forward pass then saves a product's operands, a row's statistics and the chain's result, and no
array of the scores' size.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

import jax

from analysis.chains.plane import REGROUPINGS, Plane, is_inner
from analysis.dtypes import BF16, F16
from analysis.grow.observed import keeps_digits, may_tie
from analysis.program.graph import Op, Value, descendants, evaluate
from analysis.program.witness import witness
from analysis.reasons import Refusal
from analysis.rules import elementwise, products, support


@dataclasses.dataclass
class Repeatable:
    """Attributes:
    ops: the products that make scores, and the work on them.
    operands: what those products read. Both passes must see the same bits of it.
    tied: statistics that must fit the scores exactly. A saved one might fit no recomputed score.
    results: for each chain's result, the operations from its weights on.
    """

    ops: set[Op] = dataclasses.field(default_factory=set)
    operands: list[Value] = dataclasses.field(default_factory=list)
    tied: set[Value] = dataclasses.field(default_factory=set)
    results: dict[Value, tuple[Value, list[Op]]] = dataclasses.field(default_factory=dict)

    def add(self, plane: Plane) -> None:
        own = {value.op for value in plane.at if value.op}
        self.ops |= own
        self.operands += plane.seed.inputs
        statistics = [sink.op for sink in plane.sinks if sink.is_statistic]
        row_values = _with_followers(op.output for op in statistics) - plane.at.keys()
        self.ops.update(value.op for value in row_values if value.op and value.op not in statistics)
        is_compared = any(op.name in elementwise.COMPARISONS or may_tie(op) for op in own)
        if is_compared or any(_varies_by_compiler(op, own) for op in statistics):
            self.ops.update(statistics)
            self.tied |= row_values
        for sink in (sink for sink in plane.sinks if sink.axis and statistics):
            path = [sink.op]
            while len(users := path[-1].output.users) == 1 and users[0].name in REGROUPINGS:
                if path[-1].output.returned or users[0].output.size != sink.op.output.size:
                    break
                path.append(users[0])
            self.results[path[-1].output] = sink.value, path

    def steps(self, ops: Sequence[Op], is_reproducible: Callable[[Op], bool]) -> set[Value]:
        """The values on the way to scores, which both passes must round.

        A maximum of the scores is saved, and another kind of kernel may compute them again. If only
        one of the two rounded a 16-bit step, `exp(score - maximum)` could be far off.
        """
        found: set[Value] = set()
        for op in reversed(ops):
            leads_to_scores = not is_reproducible(op) or not found.isdisjoint(op.outputs)
            if op in self.ops and op.name not in products.NAMES and leads_to_scores:
                found.update(value for value in op.inputs if value.op in self.ops)
        return found

    def witnessed(self, repeated: Sequence[Op]) -> list[Value]:
        """The results whose weights a backward pass rebuilds, and which it should have too."""
        rebuilt = {value for op in repeated for value in op.outputs}
        return [result for result, (weights, _) in self.results.items() if weights in rebuilt]

    def noted(
        self, known: dict[Value, jax.Array], results: Iterable[Value]
    ) -> dict[Value, jax.Array]:
        """`known`, with a `witness` of each of `results` on the weights that made it."""
        known = dict(known)
        for result in results:
            weights, path = self.results[result]
            given = {v: known.get(v, v.constant) for v in path[0].inputs}
            if all(array is not None for array in given.values()):
                (recomputed,) = evaluate(path, given, [result])
                known[weights] = witness(known[weights], recomputed, known[result])
        return known


def _varies_by_compiler(statistic: Op, own: Collection[Op]) -> bool:
    """Whether a maximum is of scores with a 16-bit step that XLA and a kernel compute differently.

    XLA divides by multiplying, and has its own math functions. One last place of a 16-bit score is
    enough to put `exp(score - maximum)` far off.
    """
    found = [statistic] if statistic.name == "reduce_max" else []
    for op in found:
        makers = dict.fromkeys(value.op for value in op.inputs)
        found += [maker for maker in makers if maker and maker in own and maker not in found]
    return any(
        op.name in elementwise.TABLE
        and op.output.dtype in (BF16, F16)
        and op.name not in ("add", "sub", "mul")
        and not keeps_digits(op)
        for op in found
    )


def _with_followers(values: Iterable[Value]) -> set[Value]:
    found = list(values)
    for value in found:
        small = (op for op in value.users if op.name in support.RECOMPUTABLE)
        found += (op.output for op in small if op.output not in found and len(found) < 256)
    return set(found)


def _is_chain_backwards(plane: Plane) -> bool:
    """Whether the plane's gradient will be chains: a softmax before a product, or a large plane."""
    has_maximum = any(sink.op.name == "reduce_max" for sink in plane.sinks)
    is_consumed = any(sink.matrix for sink in plane.sinks)
    if plane.before:
        return False
    return (has_maximum and is_consumed) or (plane.is_expanding and (has_maximum or is_consumed))


def _meets_a_picked_element(plane: Plane) -> bool:
    """Whether scores are compared with one that no chain finds, such as their minimum."""
    own = {value.op for value in plane.at} | {sink.op for sink in plane.sinks}
    picked = (v for value in plane.at for op in value.users if op not in own for v in op.outputs)
    unsummed = descendants(picked, lambda op: op.name not in ("reduce_sum", *products.NAMES))
    later = unsummed.intersection(plane.at)
    return any(value.op and may_tie(value.op) for value in later)


def repeatable(ops: Iterable[Op]) -> Repeatable:
    found = Repeatable()
    for op in filter(is_inner, ops):
        with contextlib.suppress(Refusal):
            if _is_chain_backwards(plane := Plane(op)) and not _meets_a_picked_element(plane):
                found.add(plane)
    return found
