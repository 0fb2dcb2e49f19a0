"""The ring of stages between the producer and the consumers, and a k loop that runs on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from analysis.ir.nodes import Load
from pallas_kernels.mosaic.machine.instructions import WARPGROUP, Machine, Reg, static
from pallas_kernels.mosaic.plan.routes import KernelPlan, global_loads
from pallas_kernels.mosaic.roles import exchange
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.tiling.tiler import KLoop, lanes_of

type Step = Callable[[Scope, Reg, list[Reg]], Sequence[Reg]]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each stage has an `empty` barrier, and a `full` one for each consumer that works alone.

    A thread's place in the ring is two registers: its stage, and the parity that it next waits for
    on each stage, one bit for each.
    """

    machine: Machine
    plan: KernelPlan

    @property
    def number(self) -> Reg:
        """Which of the block's rings this thread works on."""
        return self.machine.warpgroup % self.plan.config.rings

    def stage(self, slot: Reg) -> Reg:
        return self.machine.shared + (slot + self.number * self.plan.stages) * self.plan.stage

    def _barrier(self, slot: Reg, bank: Reg) -> Reg:
        """Banks 0 and 1 hold each ring's `empty` barriers; 2 and 3, each consumer's `full`."""
        return self.machine.shared + (slot + bank * self.plan.stages) * 8 + self.plan.barriers

    def empty(self, slot: Reg) -> Reg:
        return self._barrier(slot, self.number)

    def full(self, slot: Reg, consumer: Reg) -> Reg:
        return self._barrier(slot, (consumer if self.plan.alternates else self.number) + 2)

    @property
    def slots(self) -> Reg:
        return self.machine.constant(static(range(self.plan.stages)))

    def start(self) -> None:
        m, plan = self.machine, self.plan
        readers = 4 * plan.blocks * plan.config.sharing
        writers = 1 + WARPGROUP * plan.copies
        empty, full = (
            self._barrier(self.slots, m.constant(static(b, 1))) for b in ([0, 1], [2, 3])
        )
        m.make_barriers([(empty, readers), (full, writers), *exchange.barriers(m, plan)])

    def wait(self, barrier: Reg, slot: Reg, parities: Reg) -> Reg:
        self.machine.wait(barrier, parities >> slot & 1)
        return parities ^ self.machine.constant(1) << slot

    def after(self, slot: Reg) -> Reg:
        return slot.op("setp.eq.u32", self.plan.stages - 1).where(0, slot + 1)

    def turns(self, scope: Scope) -> Reg:
        """How many tiles pass through this ring."""
        first, stride = self._tiles()
        return (scope(self.plan.schedule.busy) + first * -1 + (stride - 1)) // stride

    def _tiles(self) -> tuple[Reg, int]:
        clusters = self.plan.clusters
        return self.machine.cluster + self.number * clusters, clusters * self.plan.config.rings

    def tile(self, scope: Scope, turn: Reg) -> Scope:
        first, stride = self._tiles()
        return scope.nested(tile=turn * stride + first).define(self.plan.program.body)


def k_loop(
    scope: Scope,
    k: KLoop,
    uses: Sequence[tuple[Any, Mapping[str, Any]]],
    carry: Sequence[Reg],
    step: Step,
    opening: Step | None = None,
    closing: Step | None = None,
) -> list[Reg]:
    """Runs `step(scope, number, carry)` for each step of `k`, and advances its pointers.

    `uses` lists the terms that a step evaluates, each with the lanes that it binds. Small loads
    among them are made before the loop if they do not move, and otherwise one step ahead, so that
    no step waits for global memory. `opening` and `closing` take the first and the last step.
    """
    m, pointers = scope.machine, list(k.pointers.values())
    moving = {"step", *(pointer.name for pointer in pointers)}
    first, count = scope(k.first), scope(k.count)

    def place(outer: Scope, values: Sequence[Reg]) -> Scope:
        return outer.bind(**dict(zip(["step", *(p.name for p in pointers)], values, strict=True)))

    ahead: dict[Any, tuple[Load, Mapping[str, Any]]] = {}
    for roots, lanes in uses:
        for load in global_loads(roots):
            if len(lanes_of(load) | load.names & {"row", "column"}) > 1:
                continue
            if load.names.isdisjoint(moving):
                scope.bind(**lanes).words(load)
            else:
                ahead.setdefault(scope.bind(**lanes).key(load), (load, lanes))

    def fetch(at: Scope) -> list[Reg]:
        return [at.bind(**lanes).words(load, early=True) for load, lanes in ahead.values()]

    position = [first, *(scope(pointer.start) for pointer in pointers)]
    cut = len(position), len(position) + len(ahead)

    def body(step: Step, number: Reg, state: list[Reg]) -> list[Reg]:
        position, loaded, carry = state[: cut[0]], state[cut[0] : cut[1]], state[cut[1] :]
        now = place(scope.nested(), position)
        for (load, lanes), words in zip(ahead.values(), loaded, strict=True):
            now.bind(**lanes).provide(load, words)
        advances = [m.constant(1), *(now(pointer.advance) for pointer in pointers)]
        following = [value + advance for value, advance in zip(position, advances, strict=True)]
        if ahead:  # The last step reads its own values again, and not past the end.
            more = (number + 1).op("setp.lt.s32", count)
            following = [more.where(new, old) for new, old in zip(following, position, strict=True)]
        return [*following, *fetch(place(now, following)), *step(now, number, carry)]

    state = [*position, *fetch(place(scope, position)), *carry]
    if opening:
        state = body(opening, m.constant(0), state)
    before, after = int(opening is not None), int(closing is not None)
    state = m.loop(count + -(before + after), state, lambda n, xs: body(step, n + before, xs))
    if closing:
        state = body(closing, count + -1, state)
    return state[cut[1] :]
