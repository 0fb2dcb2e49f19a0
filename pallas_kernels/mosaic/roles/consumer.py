"""A consumer: one of the two warpgroups that compute tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from analysis.ir.index import Index, total
from analysis.ir.nodes import Accumulator
from pallas_kernels.mosaic.machine.instructions import Reg, join
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.epilogue import Registers, Writeback
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.mosaic.roles.exchange import Exchange
from pallas_kernels.mosaic.roles.mainloop import MainLoop
from pallas_kernels.mosaic.roles.pipeline import Ring
from pallas_kernels.tiling.program import Assign, Loop, Statement, Sum, Variable


def _steps(body: Sequence[Statement]) -> Index:
    """How many stages of the ring the loops of `body` take."""
    loops = [statement for statement in body if isinstance(statement, Loop)]
    return total(
        loop.count if loop.stretch else _steps(loop.body) * loop.count.offset for loop in loops
    )


def _numbers(loop: Loop) -> list[int]:
    return [target.number for target in loop.assigned if isinstance(target, Accumulator)]


class _Consumer:
    """Interprets the tile program. A `place` is the thread's place in the ring."""

    def __init__(self, ring: Ring) -> None:
        m, plan = ring.machine, ring.plan
        self._ring, self._plan = ring, plan
        top = m.constant(0) if plan.config.pingpong else m.warpgroup * plan.config.rows
        self._blocks = blocks = plan.config.rows // 64
        rows = [top + fragments.rows(m, b, plan.row_order or 16, blocks) for b in range(blocks)]
        scratch = m.shared + m.warpgroup * plan.scratch + plan.spare
        self._main_loops = {
            loop: MainLoop(ring, stretch, top, rows, scratch)
            for loop, stretch in plan.stretch_of.items()
        }
        self._epilogue = Writeback(ring, top, rows)

    def turn(self, scope: Scope, number: Reg, place: list[Reg]) -> list[Reg]:
        ring, plan, body = self._ring, self._plan, self._plan.program.body
        scope = scope.bind(exchange=Exchange(ring.machine, plan, number))
        if plan.alternates:  # Step over the stages of the other consumer's last tile.
            number = number * 2 + ring.machine.warpgroup
            steps = ring.tile(scope, (number + -1).op("max.s32", 0))(_steps(body))
            skipped = number.op("setp.gt.s32", 0).where(steps, 0)
            place = [(place[0] + skipped) % plan.stages, place[1]]
        tile = ring.tile(scope, number)
        self._epilogue.load_early(tile)
        registers: Registers = {}
        place = self._run(body, tile, place, registers)
        return self._epilogue.run(tile, place, registers)

    def _run(
        self, body: Sequence[Statement], scope: Scope, place: list[Reg], registers: Registers
    ) -> list[Reg]:
        """Runs all but the stores, which the epilogue makes together. It updates `registers`."""
        totals: list[Reg] = []  # The accumulators side by side, while k loops follow each other.
        for statement in body:
            match statement:
                case Assign(Accumulator(_, number), value):
                    registers[number] = self._epilogue.evaluate(scope, value, registers)
                case Assign(Variable(_, name), value):
                    registers[name] = [scope(value)] * self._blocks
                case Loop() if statement.stretch:
                    place, totals = self._multiply(statement, scope, place, totals, registers)
                case Loop():
                    place = self._repeat(statement, scope, place, registers)
        return place

    def _multiply(
        self, loop: Loop, scope: Scope, place: list[Reg], totals: list[Reg], registers: Registers
    ) -> tuple[list[Reg], list[Reg]]:
        numbers, groups = _numbers(loop), self._plan.config.block_n // 8
        if is_first := not totals:
            blocks = zip(*(registers[number] for number in numbers), strict=True)
            totals = scope.machine.begin_products([join(row, 0) for row in blocks])
        names = [x.target.name for x in loop.body if isinstance(x, Sum)]
        rows = [block for name in names for block in registers[name]]
        place, totals, rows = self._main_loops[loop].run(scope, place, totals, rows, is_first)
        for i, name in enumerate(names):
            registers[name] = rows[i * self._blocks : (i + 1) * self._blocks]
        for i, number in enumerate(numbers):
            registers[number] = [block.take(0, i * groups, groups) for block in totals]
        for first in (x.first for x in self._plan.stretch_of[loop].products if x.is_interleaved):
            both = (block.take(0, first * groups, 2 * groups) for block in totals)
            evens, odds = zip(*map(fragments.deinterleaved, both), strict=True)
            registers[first], registers[first + 1] = list(evens), list(odds)
        return place, totals

    def _repeat(
        self, loop: Loop, scope: Scope, place: list[Reg], registers: Registers
    ) -> list[Reg]:
        carried = [number for number in _numbers(loop) if number in registers]

        def packed(place: list[Reg], registers: Registers) -> list[Reg]:
            return [*place, *(block for number in carried for block in registers[number])]

        def unpacked(state: list[Reg]) -> Registers:
            blocks = map(list, itertools.batched(state[2:], self._blocks))
            return dict(zip(carried, blocks, strict=True))

        def step(counter: Reg, state: list[Reg]) -> list[Reg]:
            inner, at = registers | unpacked(state), scope.nested(**{loop.counter: counter})
            return packed(self._run(loop.body, at, state[:2], inner), inner)

        state = scope.machine.loop(scope(loop.count), packed(place, registers), step)
        registers |= unpacked(state)
        return state[:2]


def consume(ring: Ring, scope: Scope) -> None:
    """Computes half the rows of every tile of this block, or with ping-pong every other tile.

    Then one consumer's epilogue runs under the other's main loop. Only the ring orders them.
    """
    m, plan, consumer = ring.machine, ring.plan, _Consumer(ring)
    # Every stage starts empty.
    m.arrive(ring.empty(ring.slots), m.warpgroup.op("setp.eq.u32", 0) if plan.alternates else None)
    turns = ring.turns(scope)
    if plan.alternates:
        turns = (turns + m.warpgroup * -1 + 1) // 2
    m.loop(turns, [m.constant(0)] * 2, functools.partial(consumer.turn, scope))
