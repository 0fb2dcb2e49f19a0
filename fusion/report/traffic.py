"""A rough model of how XLA runs a list of operations: what it stores, and what it reads.

XLA fuses movements and elementwise work into whatever consumes them, unless that is a product or
a custom call. It ends a fusion at a reduction, and chooses layouts so that a product's transposes
cost nothing. The planner never uses this model: it gives a report its totals.
"""

from __future__ import annotations

import collections
import dataclasses
import graphlib
import math
from collections.abc import Collection, Mapping, Sequence

from analysis import dtypes
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise, products, reductions, support
from pallas_kernels.cost import timing
from pallas_kernels.device import Device

_VIEWS = frozenset(
    {
        "reshape",
        "squeeze",
        "stop_gradient",
        "name",
        "pvary",
        "sharding_constraint",
        "layout_constraint",
    }
)
_WINDOWS = frozenset({"slice", "dynamic_slice", "gather"})
_REDUCTIONS = frozenset({*reductions.KINDS, "reduce"})
_IN_PLACE = frozenset({"dynamic_update_slice", "scatter", "scatter-add"})
# XLA stores a value that several fusions use, once computing it again reads this many times more.
_DUPLICATION_LIMIT = 2
_MOST_OPERANDS = 32
# The time of a product in f32 without the tensor cores, over that of one in 16 bits.
_FULL_F32_SLOWDOWN = 14
_FLOPS_AN_INSTRUCTION = 32  # What the tensor cores do while one thread runs one instruction.


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch, which computes `op` and the work that is fused into it.

    Attributes:
        reads: the stored arrays that it needs.
        writes: the arrays that it allocates.
        moved: its traffic to memory, in bytes.
        arithmetic: its elementwise operations, over all elements.
    """

    op: Op
    reads: Collection[Value]
    writes: Sequence[Value]
    moved: int
    arithmetic: int


def size(value: Value) -> int:
    """In bytes. What is symbolic, or no array, counts as nothing."""
    if not hasattr(value.dtype, "itemsize") or not all(isinstance(n, int) for n in value.shape):
        return 0
    return value.nbytes if value.dtype in dtypes.NAMES else value.size * value.dtype.itemsize


def _is_outer_product(op: Op) -> bool:
    """XLA runs a product that sums nothing as a multiplication."""
    return op.name == "dot_general" and _extents(op)["k"] == 1


def is_fusible(op: Op) -> bool:
    """Whether XLA computes it inside the fusions that use it."""
    return op.name in support.RECOMPUTABLE or op.name in _VIEWS or _is_outer_product(op)


def is_loop_work(op: Op) -> bool:
    """Whether XLA fuses its operands' work into it."""
    return is_fusible(op) or op.name in _REDUCTIONS or op.name in _IN_PLACE


def bytes_read(value: Value, readers: Sequence[Op]) -> int:
    """How much of an array some operations read, if they take only windows of it."""
    if readers and all(op.name in _WINDOWS and op.inputs[0] is value for op in readers):
        return min(size(value), sum(size(op.output) for op in readers))
    return size(value)


def _extents(op: Op) -> dict[str, int]:
    """Of a product. One that is symbolic, or that the analysis cannot read, is empty."""
    try:
        axes = products.axes(op)
    except Refusal:
        return dict.fromkeys("bmnk", 0)
    return {name: n if isinstance(n := axes.extent(name), int) else 0 for name in "bmnk"}


def flops(op: Op) -> int:
    """Of a product. A ragged one counts each row once."""
    return 2 * math.prod(_extents(op).values())


def components(op: Op) -> int:
    """Of a ragged product, whose last operand has one 32-bit extent for each."""
    return max(size(op.inputs[2]) // 4, 1)


def seconds(launch: Pass, device: Device) -> float:
    """By the roofline."""
    op, memory = launch.op, timing.xla_pass(launch.moved, device)
    if op.name not in products.NAMES:
        return max(memory, launch.arithmetic * _FLOPS_AN_INSTRUCTION / device.flops)
    slowdown = min(getattr(value.dtype, "itemsize", 2) for value in op.inputs[:2]) / 2
    if slowdown >= 2 and "HIGHEST" in str(op.params.get("precision")):
        slowdown = _FULL_F32_SLOWDOWN
    if op.name != "dot_general":  # XLA multiplies every row by every component's weight.
        slowdown *= components(op)
    return timing.overlapped(memory, flops(op) * slowdown / device.flops)


class _Scheduler:
    def __init__(self, ops: Sequence[Op], results: Collection[Value]) -> None:
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        self._stored = set(results)
        self._free: set[Op] = set()
        self._products = {op.output for op in ops if op.name in products.NAMES}
        for op in reversed(ops):
            if self._is_free(op):
                self._free.add(op)
            passes_on = op in self._free and op.output in self._stored
            if passes_on or not (op in self._free or is_loop_work(op)):
                self._stored.update(op.inputs)
            for value in op.inputs:
                self._users[value].append(op)
        # For a value that is not stored, the bytes that computing it reads from each that is.
        self._sources: dict[Value, dict[Value, int]] = {}
        self._arithmetic: dict[Value, int] = {}  # Of those. It counts in their first user.
        # Fusions between two products that read one array are taken to merge, as a softmax's do.
        self._just_read: set[Value] = set()

    def _is_free(self, op: Op) -> bool:
        """Whether its result is the same memory, as far as its users are concerned."""
        if op.name == "bitcast_convert_type":
            return True
        if op.name in _VIEWS or (op.name == "transpose" and op.inputs[0] in self._products):
            return True
        is_widening = op.name == "convert_element_type" and size(op.output) >= size(op.inputs[0])
        if op.name != "transpose" and not is_widening:
            return False
        users = self._users[op.output]
        return bool(users) and all(map(self._leads_to_products, users))

    def _leads_to_products(self, op: Op) -> bool:
        if op.name in products.NAMES:
            return True
        users = self._users[op.output] if op in self._free else []
        return bool(users) and all(map(self._leads_to_products, users))

    def _reads(self, op: Op, limits: Mapping[Value, int]) -> dict[Value, int]:
        reads: dict[Value, int] = {}
        for value in op.inputs[op.name in _IN_PLACE :]:
            share = limits.get(value, bytes_read(value, [op])) / (size(value) or 1)
            for source, count in self._sources.get(value, {value: size(value)}).items():
                total = reads.get(source, 0) + int(count * share)
                reads[source] = min(total, size(source))
        return {source: count for source, count in reads.items() if count}

    def _stays_fused(self, op: Op, reads: Mapping[Value, int]) -> bool:
        if op in self._free:
            return True
        if not is_fusible(op) or op.output in self._stored or len(reads) > _MOST_OPERANDS:
            return False
        is_shared = len(set(self._users[op.output])) > 1
        return not is_shared or sum(reads.values()) <= _DUPLICATION_LIMIT * size(op.output)

    def launch(self, op: Op, limits: Mapping[Value, int]) -> Pass | None:
        reads = self._reads(op, limits)
        arithmetic = sum(self._arithmetic.pop(value, 0) for value in op.inputs)
        if (op.name in elementwise.TABLE or _is_outer_product(op)) and size(op.output):
            arithmetic += op.output.size
        if self._stays_fused(op, reads):
            self._sources[op.output], self._arithmetic[op.output] = reads, arithmetic
            return None
        if not is_loop_work(op):
            self._just_read.clear()
        moved = sum(count for source, count in reads.items() if source not in self._just_read)
        if op.name == "optimization_barrier":  # It runs no code, but its operands are stored.
            return Pass(op, reads, op.outputs, 0, 0)
        if op.name in _IN_PLACE:
            return Pass(op, reads, (), moved + max(map(size, op.inputs[1:])), arithmetic)
        if is_loop_work(op):
            self._just_read.update(reads)
        return Pass(op, reads, op.outputs, moved + sum(map(size, op.outputs)), arithmetic)


def passes(
    ops: Sequence[Op], results: Collection[Value], kernels: Mapping[Op, Sequence[Op]]
) -> list[Pass]:
    """The launches that compute `results`. `kernels` has the operations inside each of ours."""
    scheduler, found = _Scheduler(ops, results), []
    for op in ops:
        limits = {
            value: bytes_read(value, [inner for inner in kernels[op] if value in inner.inputs])
            for value in (op.inputs if op in kernels else ())
        }
        if launch := scheduler.launch(op, limits):
            found.append(launch)
    return found


def _neighbours(start: Sequence[Op], downstream: bool) -> list[Op]:
    """XLA's loop work that touches `start`, and what it fuses with, nearest first."""
    found = list(start)
    for i, op in enumerate(found):
        if i >= len(start) and downstream and not is_fusible(op):
            continue
        if downstream:
            near = [user for value in op.outputs for user in value.users]
        else:
            near = [value.op for value in op.inputs if value.op]
        # An operation with very many operands is next to as many kernels, and fuses with none.
        narrow = (
            x for x in dict.fromkeys(near[:_MOST_OPERANDS]) if len(x.inputs) <= _MOST_OPERANDS
        )
        found += [x for x in narrow if is_loop_work(x) and x not in found]
        if len(found) > len(start) + _MOST_OPERANDS:
            break
    return found[len(start) :]


def _in_order(ops: Sequence[Op]) -> list[Op]:
    maker = {value: op for op in ops for value in op.outputs}
    needs = {op: [maker[value] for value in op.inputs if value in maker] for op in ops}
    return list(graphlib.TopologicalSorter(needs).static_order())


def bytes_saved(kernel: Op, absorbed: Sequence[Op]) -> int:
    """How much more XLA would move if it ran `absorbed` itself, fused with the work around it."""
    around = [*_neighbours([kernel], downstream=False), *_neighbours([kernel], downstream=True)]
    repeated = [op for op in absorbed if not op.dead]
    around = list(dict.fromkeys([*around, *repeated]))
    known = {kernel, *around}
    results = {
        value
        for op in known
        for value in op.outputs
        if value.returned or not known.issuperset(value.users)
    }

    def moved(ops: Sequence[Op]) -> int:
        launches = passes(_in_order(list(dict.fromkeys(ops))), results, {kernel: absorbed})
        return sum(launch.moved for launch in launches)

    return max(moved([*around, *absorbed]) - moved([*around, kernel]), 0)
