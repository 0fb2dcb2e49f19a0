"""Lifts some operations out of a graph, with the neighbours that a kernel in their place affects.

A kernel costs more than its own time. XLA cannot fuse across it, must give it row-major arrays, and
copies a donated buffer that it would otherwise update in place. An excerpt is a program by itself
in which all of that happens too.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence

import jax
import numpy as np

from analysis.grow import reuse
from analysis.grow.cut import cheapest_stores
from analysis.grow.site import is_fusible_by_xla
from analysis.idioms.shortcuts import contention
from analysis.program.graph import Graph, Op, Value, bind_off_mesh
from analysis.rules import products, support
from fusion.primitives.grouped import grouped_dot_p, grouped_dot_reference

# Bounds that keep an excerpt about the size of a layer's part.
_MOST_NEIGHBOURS, _LOOKAHEAD = 64, 200

# XLA updates their first operand in place, and fuses what computes the update.
IN_PLACE = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul"}
)
# No kernel holds these, but they run on any data and have no effect.
_HARMLESS = IN_PLACE | {
    *("cummax", "cummin", "cumsum", "reduce_and", "reduce_or", "reduce_prod"),
    *("sort", "top_k", "reduce_precision", "optimization_barrier"),
}
# XLA repeats these in each of their users.
_REPEATED = frozenset(
    {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "slice", "squeeze", "transpose"}
)


@dataclasses.dataclass(frozen=True, eq=False)
class Alternative:
    """Another way to compute `outputs` from `inputs`.

    Attributes:
        label: names it in the tuning cache, so it must be the same in every process.
        call: takes an array for each input, as one device holds it, and returns the outputs.
    """

    label: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    call: Callable[..., Sequence[jax.Array]]


def is_portable(op: Op) -> bool:
    """Whether an operation can run on one device, outside its program and on made-up data."""
    if op.name not in _HARMLESS:
        return support.obstacle(op) is None
    return all(
        isinstance(value.dtype, np.dtype)
        and value.shape == value.aval.shape
        and all(isinstance(size, int) for size in value.shape)
        for value in (*op.inputs, *op.outputs)
    )


def _shares_layouts(product: Op, others: Iterable[Op]) -> bool:
    """Whether XLA might give a neighbouring product's arrays a layout that is not row-major."""
    if product.name != "dot_general":
        return False
    _, (batch, _) = product.params["dimension_numbers"]
    return bool(batch) or any(op.name == "transpose" for op in others)


def _followers(ops: Sequence[Op], core: Collection[Op]) -> tuple[list[Op], set[Value]]:
    """What XLA could fuse with the results of `core`, and all values that its products lead to."""
    found: list[Op] = []
    derived: set[Value] = set()
    late: set[Value] = set()  # These need an operation that is not in the excerpt.
    places = [place for place, op in enumerate(ops) if op in core]
    for op in ops[places[0] : places[-1] + _LOOKAHEAD]:
        is_product, follows = op.name in products.NAMES, not derived.isdisjoint(op.inputs)
        if op in core:
            derived.update(op.outputs if is_product or follows else ())
        elif op.dead:
            continue
        elif not late.isdisjoint(op.inputs):
            late.update(op.outputs)
        elif follows:
            fuses = is_fusible_by_xla(op) or op.name in IN_PLACE
            joins = fuses or (is_product and _shares_layouts(op, (*core, *found)))
            joins = joins and is_portable(op) and len(found) < _MOST_NEIGHBOURS
            found += [op] * joins
            (derived if joins and fuses else late).update(op.outputs)
    return found, derived


def _leaders(ops: Sequence[Op], members: Collection[Op]) -> list[Op]:
    """What XLA could fuse into `members` from before them."""
    inside, found = set(members), list[Op]()
    wanted = {value for op in inside for value in op.inputs}
    # Made-up extents are plausible only if nothing is computed from them.
    extents = {value for op in inside if op.name in products.NAMES for value in op.inputs[2:]}
    for op in reversed(ops):
        if op in inside or op.dead or wanted.isdisjoint(op.outputs) or op.output in extents:
            continue
        if len(found) == _MOST_NEIGHBOURS:
            break
        is_private = not op.output.returned and inside.issuperset(op.output.users)
        if op.name in products.NAMES:
            joins = is_private and _shares_layouts(op, inside)
        else:
            joins = op.name in _REPEATED or (is_private and is_fusible_by_xla(op))
        if joins and is_portable(op):
            inside.add(op)
            found.append(op)
            wanted.update(() if op.name in products.NAMES else op.inputs)
    return found


def _is_literal(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.Array)


class Excerpt:
    """The operations `core` of a graph and their neighbours, as they are now.

    Attributes:
        ops: copies of them, in order.
        inputs: the arrays that they read.
        updated: for each input that is donated, the value that takes its buffer.
        digest: tells apart the places where equal operations could deserve different choices.
    """

    def __init__(
        self,
        graph: Graph,
        core: Collection[Op],
        donated: Collection[Value] = (),
        as_written: bool = False,
    ) -> None:
        """`as_written` says that no later pass of the planner will change the operations."""
        core, self._as_written = set(core), as_written
        followers, derived = _followers(graph.ops, core)
        inside = core.union(followers, _leaders(graph.ops, core.union(followers)))
        originals = [op for op in graph.ops if op in inside]
        self.ops = [dataclasses.replace(op, inputs=list(op.inputs)) for op in originals]
        self._makers = {value: op for op in self.ops for value in op.outputs}
        read = dict.fromkeys(value for op in self.ops for value in op.inputs)
        self.inputs = [v for v in read if v not in self._makers and not _is_literal(v)]
        # XLA's side runs the program as written, as it would if no kernel took an idiom's form.
        at_hand = {*self._makers, *read}
        self._restated = [
            x for x in graph.tentative if x.result in self._makers and at_hand.issuperset(x.args)
        ]

        # What must be in memory afterwards, and what later operations could compute again.
        self._stored: set[Value] = set()
        self._wanted: set[Value] = set()
        for value in self._makers:
            users = [user for user in value.users if user not in inside]
            # Other products could read an operand as this one does, through a prologue.
            hard = (u for u in users if value in derived or u.name not in products.NAMES)
            if value.returned or not all(map(is_fusible_by_xla, hard)):
                self._stored.add(value)
            elif users:
                self._wanted.add(value)
        self.updated = self._updates(graph, donated)
        self._stored.update(self.updated.values())
        # What comes before a product changes with earlier choices, and seldom changes this one.
        telling = (op for op in self.ops if op.output in derived or op.name in products.NAMES)
        facts = [*map(self._describe, telling), len(self.updated)]
        self.digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    def admit(self, alternative: Alternative) -> None:
        """Adds the inputs that only `alternative` reads, such as a result that was saved."""
        for value in alternative.inputs:
            if not (value in self._makers or value in self.inputs or _is_literal(value)):
                self.inputs.append(value)

    def _updates(self, graph: Graph, donated: Collection[Value]) -> dict[Value, Value]:
        pairs = {
            op.inputs[0]: op.output
            for op in self.ops
            if op.name in IN_PLACE and op.inputs[0] in self.inputs
        }
        for given, taker in reuse.takers(graph, donated).items():
            if given in self.inputs and taker in self._makers and taker not in pairs.values():
                pairs.setdefault(given, taker)
        return {value: pairs[value] for value in self.inputs if value in pairs}

    def _describe(self, op: Op) -> tuple[str, list[str], bool, bool]:
        axes = sorted(f"{k}={v}" for k, v in op.params.items() if isinstance(v, int | tuple))
        return str(op), axes, op.output in self._stored, op.output in self._wanted

    @property
    def nbytes(self) -> int:
        """About the memory that XLA needs for it, without its autotuner's."""
        results = (op.output for op in self.ops if op.name in products.NAMES)
        return sum(value.nbytes for value in {*self.inputs, *self._stored, *results})

    def _needed(self, wanted: Iterable[Value], known: Collection[Value]) -> list[Op]:
        """The operations that lead from `known` to `wanted`, in order."""
        missing, needed = set(wanted), []
        for op in reversed(self.ops):
            if any(value in missing and value not in known for value in op.outputs):
                needed.append(op)
                missing.update(op.inputs)
        return needed[::-1]

    def _replaced(self, alternative: Alternative | None) -> list[Op]:
        return self._needed(alternative.outputs, set(alternative.inputs)) if alternative else []

    def products_left(self, alternative: Alternative | None) -> set[str]:
        """The types of the products that XLA still runs."""
        left = set(self.ops).difference(self._replaced(alternative))
        return {str(op) for op in left if op.name in products.NAMES}

    def _outputs(self, alternative: Alternative | None) -> list[Value]:
        """The values that take donated buffers, and then the least that later operations need."""
        given = set(alternative.outputs if alternative else ())
        replaced = self._replaced(alternative)
        gone: set[Value] = set()  # These exist only inside the kernel.
        sources: dict[Value, Sequence[Value] | None] = {}
        for value, op in self._makers.items():
            is_inner = op.name in products.NAMES and op in replaced
            if value not in given and (is_inner or not gone.isdisjoint(op.inputs)):
                gone.add(value)
            else:
                can_repeat = op.name in support.RECOMPUTABLE and gone.isdisjoint(op.inputs)
                sources[value] = op.inputs if can_repeat else None
        stored = self._stored | cheapest_stores(
            sources, lambda value: 0 if value in self._stored else value.nbytes or 1, self._wanted
        )
        return list(
            dict.fromkeys([*self.updated.values(), *filter(stored.__contains__, self._makers)])
        )

    def _bind(self, op: Op, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if op.primitive is grouped_dot_p:  # As itself it would get a kernel, even outside `fuse`.
            return [grouped_dot_reference(*operands, **op.params)]
        # The plan widens this sum whichever side wins. As written, its waits would drown the trial.
        is_sum = op.name == "scatter-add" and not self._as_written
        if is_sum and (widened := contention.sum_in_f32(0, op)):
            return jax.tree.leaves(widened[0](*operands))
        return bind_off_mesh(op, operands)

    def program(self, alternative: Alternative | None) -> Callable[..., list[jax.Array]]:
        """A function of `inputs`, which uses `alternative`, or with None leaves all to XLA."""

        def trial(*arrays: jax.Array) -> list[jax.Array]:
            # XLA joins an addend to its own product only if that is an argument. So what the
            # program has computed must not look like one.
            known = {
                value: jax.lax.optimization_barrier(array) if value.op else array
                for value, array in zip(self.inputs, arrays, strict=True)
            }

            def read(values: Sequence[Value]) -> list[jax.Array]:
                return [known.get(value, value.constant) for value in values]

            def run(ops: Sequence[Op]) -> None:
                for op in ops:
                    known.update(zip(op.outputs, self._bind(op, read(op.inputs)), strict=True))

            def compute(values: Sequence[Value]) -> list[jax.Array]:
                run(self._needed(values, known))
                return read(values)

            for restated in () if alternative else self._restated:
                compute(restated.args)
                run(restated.written)
                known[restated.result] = known[restated.written[-1].output]
            if alternative:
                operands = map(jax.numpy.asarray, compute(alternative.inputs))
                known.update(zip(alternative.outputs, alternative.call(*operands), strict=True))
            return compute(self._outputs(alternative))

        return trial
