"""Writes out a body as one device runs it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from analysis.program.graph import Op, Value, evaluate
from analysis.program.walk import with_bodies
from analysis.reasons import Refusal
from analysis.rules.products import NAMES
from fusion import compat
from fusion.meshes import crossing, indexing, products, rules, specs, tree
from fusion.meshes.compat import without_mesh
from fusion.meshes.crossing import Partial
from fusion.meshes.propagation import Shardings
from fusion.meshes.specs import Digits, Spec
from fusion.meshes.tree import Body

_RULES = rules.RULES | indexing.RULES

type Form = Spec | None
"""How a device's program holds an array: as a shard, or with None whole, for XLA alone to touch."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """The forms of what a body, or an operation, takes and returns."""

    inputs: Sequence[Form]
    outputs: Sequence[Form]


@dataclasses.dataclass(frozen=True)
class Policy:
    """The shardings to follow, and the products to leave to XLA for what they would move."""

    shardings: Shardings
    if_resharded: Refusal | None = None
    always: Refusal | None = None


def _type(value: Value, form: Form) -> jax.core.AbstractValue:
    return value.aval if form is None else crossing.shard_type(value.aval, form)


def device_program(body: Body, signature: Signature, policy: Policy) -> core.Jaxpr:
    """The jaxpr that each device runs in place of `body`."""

    def run(*args: jax.Array) -> list[jax.Array]:
        writer = _Writer(body, policy)
        for value, form, array in zip(body.graph.inputs, signature.inputs, args, strict=True):
            writer.define(value, form, array)
        for op in body.graph.ops:
            if body.patterns.isdisjoint(op.outputs):
                writer.write(op)
        return list(map(writer.read, body.graph.outputs, signature.outputs))

    with jax.sharding.use_abstract_mesh(crossing.NO_MESH):
        return tree.traced(run, list(map(_type, body.graph.inputs, signature.inputs)))


@contextlib.contextmanager
def in_place_of(op: Op) -> Iterator[None]:
    """What is bound inside has the source line, scopes and settings of `op`, but no mesh."""
    with (
        source_info_util.user_context(op.source.traceback, name_stack=op.source.name_stack),
        op.eqn.ctx.manager,
        jax.sharding.use_abstract_mesh(crossing.NO_MESH),
    ):
        yield


class _Writer:
    """Binds the operations of one body on shards, and remembers each form of each array."""

    def __init__(self, body: Body, policy: Policy) -> None:
        self._body, self._policy = body, policy
        self._shardings, self._grid = policy.shardings, policy.shardings.grid
        # The first form of an array is its own, from which the others are made.
        self._forms: dict[Value, dict[Form, jax.Array]] = {}
        for value in body.constants():
            if value.scalar is not None:
                self._forms[value] = {(): without_mesh(value.constant)}
            elif value not in body.patterns:
                self.define(value, None, value.constant)

    def define(self, value: Value, form: Form, array: jax.Array) -> None:
        own = form if form is not None else self._shardings.of(value)
        self._forms[value] = {own: self._convert(value, array, form, own), form: array}

    def _own(self, value: Value) -> Form:
        return None if value in self._body.patterns else next(iter(self._forms[value]))

    def read(self, value: Value, form: Form) -> jax.Array:
        forms = self._forms.setdefault(value, {})
        if form not in forms:
            if value in self._body.patterns:
                forms[form] = self._make_pattern(value, form)
            else:
                forms[form] = self._convert(value, forms[own := self._own(value)], own, form)
        return forms[form]

    def _convert(
        self, value: Value, array: jax.Array, old: Form, new: Form, partial: Partial | None = None
    ) -> jax.Array:
        if old == new and partial is None:
            return array

        def reshard(x: jax.Array) -> list[jax.Array]:
            x = x if old is None else crossing.join(x, old, value.aval, self._grid, partial)
            return [x if new is None else crossing.split(x, new, value.aval, self._grid)]

        counts = [specs.parts(sum(form, ())) for form in (old, new) if form is not None]
        is_gather = len(counts) == 2 and counts[1] < counts[0]
        return crossing.partitioned(reshard, [array], self._grid, is_gather=is_gather)[0]

    def _start(self, length: int, digits: Digits) -> jax.Array:
        def starts() -> list[jax.Array]:
            every = jnp.arange(count := specs.parts(digits), dtype=np.int32) * (length // count)
            return [crossing.split(every, (digits,), jax.typeof(every), self._grid)]

        return crossing.partitioned(starts, [], self._grid)[0].reshape(())

    def _make_pattern(self, value: Value, form: Form) -> jax.Array:
        if value.op is None:
            is_whole = form is not None and not any(form)
            constant = without_mesh(value.constant)
            return constant if is_whole else self._convert(value, constant, None, form)
        with in_place_of(value.op):
            local = None if form is None else self._rule(value.op, [form])
            if local is None:
                return self._convert(value, self._leave_to_xla(value.op)[0], None, form)
            return self._apply(value.op, local)[0]

    def _rule(self, op: Op, wanted: Sequence[Form]) -> rules.Local | None:
        """How a device runs `op`, if one can. For a product, a `Refusal` says why not."""
        sharded = [form for form in wanted if form is not None]
        is_even = len(sharded) == len(wanted) and all(map(tree.is_plain_array, op.inputs))
        held = list(map(self._own, op.inputs))
        if op.name in NAMES:
            return self._product(op, held, sharded[0] if is_even else None)
        if op.name not in _RULES or op.effects or not is_even:
            return None
        return _RULES[op.name](op, held, sharded)

    def _product(self, op: Op, held: rules.Held, wanted: Form) -> rules.Local:
        if self._policy.always:
            raise self._policy.always
        if wanted is None:
            raise Refusal(
                "the devices do not hold equal, finished shards of its result",
                "give each sharded axis a length that its number of devices divides",
            )
        local = products.local_product(op, held, wanted, self._grid)
        pairs = zip((*held, *local.results), (*local.operands, wanted), strict=True)
        if self._policy.if_resharded and any(a and not specs.contains(a, b) for a, b in pairs):
            raise self._policy.if_resharded
        return local

    def _apply(self, op: Op, local: rules.Local) -> Sequence[jax.Array]:
        results = local.apply(self._start, *map(self.read, op.inputs, local.operands))
        for value, spec, result in zip(op.outputs, local.results, results, strict=True):
            made, expected = jax.typeof(result), crossing.shard_type(value.aval, spec)
            if (made.shape, made.dtype) != (expected.shape, expected.dtype):
                raise TypeError(f"A shard of {op} came out as {made}, and not as {expected}.")
        return results

    def write(self, op: Op) -> None:
        wanted = list(map(self._shardings.of, op.outputs))
        with in_place_of(op):
            if op in self._body.inner:
                self._nest(op, wanted)
                return
            try:
                local, refusal = self._rule(op, wanted), None
            except Refusal as why:
                local, refusal = None, why.with_traceback(None)
            if local is None:
                for value, whole in zip(op.outputs, self._leave_to_xla(op, refusal), strict=True):
                    self.define(value, None, whole)
                return
            made = zip(op.outputs, self._apply(op, local), local.results, wanted, strict=True)
            for value, shard, spec, form in made:
                self._forms[value] = {form: self._convert(value, shard, spec, form, local.partial)}

    def _leave_to_xla(self, op: Op, refusal: Refusal | None = None) -> list[jax.Array]:
        """Runs `op` on whole arrays. The patterns that it reads are made there too.

        Nothing comes between two such operations, so XLA still knows two slices of one array and
        their concatenation for a rotation.
        """
        ops: dict[Op, None] = {}
        inputs: dict[Value, None] = {}

        def visit(user: Op) -> None:
            for value in user.inputs:
                if value.constant is None and value not in self._body.patterns:
                    inputs[value] = None
                elif value.op is not None and value.op not in ops:
                    visit(value.op)
            ops[user] = None

        def run(*arrays: jax.Array) -> list[jax.Array]:
            return evaluate(ops, dict(zip(inputs, arrays, strict=True)), op.outputs)

        visit(op)
        args = [self.read(value, None) for value in inputs]
        with source_info_util.reset_name_stack():  # The operations bring their own scopes.
            return crossing.partitioned(run, args, self._grid, refusal)

    def _nest(self, op: Op, wanted: Sequence[Form]) -> None:
        """A loop, a branch or a call, on shards."""
        inner = self._body.inner[op]
        outer, signatures = self._signatures(op, inner, wanted)
        bodies = {
            held: device_program(inner[held], signatures[held], self._policy) for held in inner
        }
        args = list(map(self.read, op.inputs, outer.inputs))
        if op.name == "jit":  # The shardings that it asks for are those of the signature.
            results = core.jaxpr_as_fun(bodies[op.params["jaxpr"]])(*args)
        else:
            results = op.primitive.bind(*args, **with_bodies(op.params, bodies))
        for value, form, result in zip(op.outputs, outer.outputs, results, strict=True):
            self.define(value, form, result)

    def _signatures(
        self, op: Op, inner: Mapping[core.Jaxpr, Body], wanted: Sequence[Form]
    ) -> tuple[Signature, Mapping[core.Jaxpr, Signature]]:
        """The forms at the edge of `op`, and at the edges of its bodies."""

        def taken(held: core.Jaxpr) -> list[Form]:
            return list(map(self._shardings.of, inner[held].graph.inputs))

        if op.name == "scan":
            outer, body = self._scan_signatures(op, taken(op.params["jaxpr"]), wanted)
            return outer, {op.params["jaxpr"]: body}
        if op.name == "while":
            test, step = op.params["cond_jaxpr"], op.params["body_jaxpr"]
            tested = taken(test)[: op.params["cond_nconsts"]]
            stepped = taken(step)[: op.params["body_nconsts"]]
            answer = specs.replicated(test.out_avals[0].ndim)
            return Signature([*tested, *stepped, *wanted], wanted), {
                test: Signature([*tested, *wanted], [answer]),
                step: Signature([*stepped, *wanted], wanted),
            }
        body = Signature(taken(next(iter(inner))), wanted)
        index: list[Form] = [()] * (op.name == "cond")
        return Signature([*index, *body.inputs], wanted), dict.fromkeys(inner, body)

    def _scan_signatures(
        self, op: Op, taken: Sequence[Form], wanted: Sequence[Form]
    ) -> tuple[Signature, Signature]:
        consts, carry, slices = compat.scan_operands(op.params, taken)
        stacks = [
            _stacked(form) if value in self._body.patterns else self._own(value)
            for value, form in zip(op.inputs[len(consts) + len(carry) :], slices, strict=True)
        ]
        carry = list(wanted[: len(carry)])
        read, written = (list(map(_sliced, forms)) for forms in (stacks, wanted[len(carry) :]))
        outer = Signature(
            [*consts, *carry, *map(_stacked, read)], [*carry, *map(_stacked, written)]
        )
        return outer, Signature([*consts, *carry, *read], [*carry, *written])


def _sliced(stack: Form) -> Form:
    """XLA slices a stack whose layers are on different devices."""
    return None if stack is None or stack[0] else stack[1:]


def _stacked(layer: Form) -> Form:
    return None if layer is None else ((), *layer)
