"""One value, one set of bits.

Fusion computes some values twice: in a prologue and in XLA, in an epilogue and again from what it
stored, in the forward pass and again in the backward one. The two results may differ in the last
place, as compilers differ in their math functions, their multiply-adds and where they round. That
is harmless until something magnifies the last place: `z == max(z)` then holds nowhere.

A float is *observed* if it reaches such an operation: one that jumps, a maximum, a subtraction of
its own mean, or anything that the analysis cannot see into. An operation that makes an observed
value is computed once, unless every compiler gives it the same bits. Then its operands are observed
too, and both kernels and XLA round its result to its type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import dtypes
from analysis.dtypes import BF16, BOOL, F16, F32
from analysis.program.graph import Graph, Op, Value, descendants
from analysis.rules import elementwise, movement, products, reductions, support

KERNELS = frozenset({"gemm_fusion", "chain_fusion"})
# Sums, whose own last place depends on their order, so that nothing may rely on their operands'.
_SUMS = KERNELS | {"scatter-add"}
ADDITIONS = frozenset({"add", "add_any", "sub"})
_MOVEMENTS = frozenset(movement.PULL) | elementwise.IDENTITIES
EXACT = (
    _MOVEMENTS
    | {name for name, row in elementwise.TABLE.items() if row.closed}
    | {"neg", "abs", "reduce_precision", "bitcast_convert_type"}
)
MULTIPLICATIONS = frozenset({"mul", "div", "square", "integer_pow"})  # As XLA may compute them.
_CAST = "convert_element_type"
# These jump where a difference is zero, as `round` does not.
TIES = frozenset({*elementwise.COMPARISONS, "sign", "floor", "ceil", "rem"})


def _floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if dtypes.is_float(value.dtype)]


def _is_exact(op: Op) -> bool:
    """Whether an operation never rounds."""
    if op.name == _CAST:
        types = op.output.dtype, op.inputs[0].dtype
        return all(dtype in dtypes.NAMES for dtype in types) and dtypes.holds(*types)
    return op.name in EXACT


def _scales_by_power_of_two(op: Op) -> bool:
    factors = {"mul": op.inputs, "div": op.inputs[1:]}.get(op.name, ())
    numbers = (value.scalar for value in _floats(factors) if value.scalar is not None)
    return any(abs(math.frexp(number)[0]) == 0.5 for number in numbers)


def keeps_digits(op: Op) -> bool:
    """Whether a compiler can see through an operation, to merge the arithmetic on its two sides."""
    return op.name in EXACT or _scales_by_power_of_two(op)


def _jumps(op: Op) -> bool:
    """Whether the last place of an operand can decide an operation's whole result."""
    if op.name in reductions.KINDS:
        return reductions.KINDS[op.name] != "add"
    if op.name == _CAST:
        return not dtypes.is_float(op.output.dtype)
    if op.name in elementwise.COMPARISONS:
        return op.inputs[0] is not op.inputs[1]  # That is a test for NaN.
    if op.name in elementwise.TABLE:
        return elementwise.TABLE[op.name].sharp and op.name not in ("is_finite", "reduce_precision")
    return op.name == "bitcast_convert_type"


def may_tie(op: Op) -> bool:
    """Whether an operation can tell two equal floats from two that differ in the last place."""
    return bool(_floats(op.inputs)) and op.name in (*TIES, _CAST) and _jumps(op)


def meet_in_a_tie(groups: Iterable[Iterable[Value]], past: Container[Value] = ()) -> bool:
    """Whether values of two `groups` reach one operation that `may_tie`.

    No path counts that passes through a value in `past`, or through a sum, which hides last places.
    """

    def shows_operands(op: Op) -> bool:
        is_sum = op.name == "reduce_sum" or op.name in products.NAMES
        return not is_sum and not any(value in past for value in op.outputs)

    seen: set[Op] = set()
    for group in groups:
        users = (op for value in descendants(group, shows_operands) for op in value.users)
        ties = {op for op in users if may_tie(op) and shows_operands(op)}
        if not seen.isdisjoint(ties):
            return True
        seen |= ties
    return False


def _statistics(ops: Sequence[Op]) -> set[Value]:
    """The values that come from sums alone, as a mean does."""
    found: set[Value] = set()
    for op in ops:
        arrays = [value for value in op.inputs if value.scalar is None]
        if op.name == "reduce_sum" or (
            op.name in support.RECOMPUTABLE and not found.isdisjoint(arrays[:1])
        ):
            found.add(op.output)
    return found


def _unrounded(ops: Sequence[Op]) -> set[Value]:
    """The results of arithmetic, which a compiler may merge with the arithmetic that follows."""
    found: set[Value] = set()
    for op in ops:
        if op.name not in support.RECOMPUTABLE or op.name == _CAST or not _floats(op.outputs):
            continue
        if not keeps_digits(op) or not found.isdisjoint(op.inputs):
            found.add(op.output)
    return found


class Observed:
    """The observed values of `ops`, given that something elsewhere observes those in `outside`."""

    def __init__(self, ops: Sequence[Op], outside: Iterable[Value] = ()) -> None:
        self._values = set(_floats(outside))
        self._once: set[Op] = set()
        statistics, unrounded = _statistics(ops), _unrounded(ops)
        addends: set[Value] = set()

        def is_reproducible(op: Op) -> bool:
            if keeps_digits(op):
                return True
            if op.name == _CAST:  # XLA may drop a cast, and only one to 16 bits can be held to it.
                return dtypes.bits(op.output.dtype) >= 16 or _is_exact(op)
            # One correctly rounded operation, which is no part of a fused multiply-add.
            is_single = op.name in ADDITIONS or (op.name == "mul" and op.output not in addends)
            return is_single and unrounded.isdisjoint(op.inputs)

        for op in reversed(ops):
            if op.name in ADDITIONS or (keeps_digits(op) and op.output in addends):
                addends.update(op.inputs)
            is_opaque = op.name not in support.KNOWN and op.name not in _SUMS
            is_centring = op.name == "sub" and op.inputs[1] in statistics
            if is_opaque or is_centring or _jumps(op):
                self._values.update(_floats(op.inputs))
            if not self._values.isdisjoint(op.outputs):
                if is_reproducible(op):
                    self._values.update(_floats(op.inputs))
                else:
                    self._once.add(op)

    def __contains__(self, value: object) -> bool:
        return value in self._values

    def may_repeat(self, op: Op) -> bool:
        """Whether `op` may be computed in two places."""
        return op not in self._once

    def must_round(self, op: Op) -> bool:
        """Whether `op` makes an observed value that a compiler might keep wider than its type."""
        return (
            len(op.outputs) == 1
            and op.output in self._values
            and op.output.dtype in (BF16, F16)
            and not _is_exact(op)
        )

    def _may_contract(self, op: Op) -> bool:
        """Whether XLA might repeat an f32 product that it stores, inside a multiply-add."""
        return op.name in MULTIPLICATIONS and op.output.dtype == F32 and not self.may_repeat(op)

    def pin(
        self,
        graph: Graph,
        shared: Iterable[Value],
        may_widen: Callable[[Op], bool] = support.is_fusible_by_xla,
    ) -> None:
        """Makes XLA round what the `shared` values are made of, for they are used elsewhere too.

        It may pass a value unrounded to a user that `may_widen`, but keeps a `reduce_precision`.
        """
        reached, pins = {value for value in shared if value in self._values}, {}
        for op in reversed(graph.ops):
            if reached.isdisjoint(op.outputs) or op.name in KERNELS:
                continue
            if _is_exact(op):
                reached.update(_floats(op.inputs))
            elif (self.must_round(op) or self._may_contract(op)) and (pin := _pin(op, may_widen)):
                pins[op] = pin
                self._values.update(_floats(step.output for step in pin))
        graph.ops = [each for op in graph.ops for each in (op, *pins.get(op, ()))]


def _pin(op: Op, may_widen: Callable[[Op], bool]) -> list[Op]:
    """Puts a rounding between `op` and those of its users that may widen its result."""
    value = op.output
    users = list(filter(may_widen, value.users))
    if all(user.name == "reduce_precision" for user in users):
        return []
    pinned = Value.of(value.aval)
    for user in users:
        user.inputs = [pinned if operand is value else operand for operand in user.inputs]
    pinned.users, value.users = users, [user for user in value.users if not may_widen(user)]
    info = jnp.finfo(value.dtype)
    params = {"exponent_bits": info.nexp, "mantissa_bits": info.nmant}
    if value.dtype == BF16 or op.name not in MULTIPLICATIONS:
        return [op.derive(lax.reduce_precision_p, params, [value], pinned)]
    # XLA computes f16 and f32 natively, so that rounding is no instruction, and LLVM may join the
    # product with a later sum in a multiply-add. It cannot across a select, here of -NaN for NaN.
    rounded, negated = Value.of(value.aval), Value.of(value.aval)
    is_nan = Value.of(value.aval.update(dtype=BOOL, weak_type=False))
    return [
        op.derive(lax.reduce_precision_p, params, [value], rounded),
        op.derive(lax.ne_p, {}, [rounded, rounded], is_nan),
        op.derive(lax.neg_p, {}, [rounded], negated),
        op.derive(lax.select_n_p, {}, [is_nan, rounded, negated], pinned),
    ]


def _before_movements(value: Value, user: Op) -> tuple[Value, Op]:
    """What `value` is a cast or a movement of, and the first step from there to `user`."""
    while (op := value.op) and (op.name == _CAST or op.name in _MOVEMENTS) and op.inputs:
        value, user = op.inputs[0], op
    return value, user


def pin_scaled_codes(graph: Graph, repeated: Iterable[Op]) -> None:
    """Keeps the scale of quantised operands inside the `repeated` products.

    A kernel that moved it to the finished sums would not round `codes * scale`. Its result would
    then differ from that of another kernel, or of XLA, by far more than the order of a sum does.
    """
    pins: dict[Op, list[Op]] = {}
    for product in repeated:
        for operand in product.inputs:
            scaled, user = _before_movements(operand, product)
            if not (op := scaled.op) or op.name != "mul" or scaled.dtype not in (BF16, F16, F32):
                continue
            sources = (_before_movements(factor, op)[0] for factor in op.inputs)
            if any(_may_be_codes(source) for source in sources):
                pins.setdefault(op, []).extend(_pin(op, {user}.__contains__))
    graph.ops = [each for op in graph.ops for each in (op, *pins.get(op, ()))]


def _may_be_codes(value: Value) -> bool:
    """Wide integers count, as codes may be unpacked from them."""
    is_narrow = not dtypes.is_float(value.dtype) or dtypes.bits(value.dtype) <= 8
    return is_narrow and value.size > 1


def _twins(ops: Sequence[Op]) -> list[list[Op]]:
    """Groups of operations that apply one function to equal operands, each group in order."""
    first: dict[Value, Value] = {}
    groups: dict[Hashable, list[Op]] = {}

    def identity(value: Value) -> Hashable:
        if value.scalar is not None:
            return value.dtype, np.asarray(value.scalar).tobytes()
        return first.get(value, value)

    for op in ops:
        if op.name in support.KNOWN:
            key = op.primitive, op.output.aval, *op.params.items(), *map(identity, op.inputs)
            group = groups.setdefault(key, [])
            group.append(op)
            first[op.output] = group[0].output
    return [group for group in groups.values() if len(group) > 1]


def merge_twins(graph: Graph, observed: Container[Value]) -> bool:
    """Makes one value of an observed one that the program spells twice. Says if there was any.

    XLA does so too, and `f(x) == max(f(x))` relies on it.
    """
    merged = False
    for first, *others in _twins(graph.ops):
        if _is_exact(first) or not any(op.output in observed for op in (first, *others)):
            continue
        for op in others:
            graph.replace(op.output, first.output)
            merged = True
    if merged:
        graph.prune()
    return merged


def observe(graph: Graph) -> Observed:
    """The observed values of `graph`, in which each of them is then made by one operation."""
    observed = Observed(graph.ops)
    return Observed(graph.ops) if merge_twins(graph, observed) else observed
