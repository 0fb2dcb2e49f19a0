"""The rings of a chain's feeds, and the loop over tiles that the producer and consumers share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from pallas_kernels.mosaic.chains.feeds import Feed, FeedPlan
from pallas_kernels.mosaic.machine.instructions import Machine, Reg, static
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.tiling.program import Loop

# Runs one tile. It takes and returns the state that a role carries, and is told the tile's bit.
type Tile = Callable[[Scope, Reg, list[Reg]], list[Reg]]


@dataclasses.dataclass(frozen=True)
class Rings:
    """A role's place in every ring is how many steps it has taken there, one count for each."""

    machine: Machine
    plan: FeedPlan

    def barrier(self, number: Reg | int) -> Reg:
        m = self.machine
        offset = number if isinstance(number, Reg) else m.constant(number)
        return m.shared + offset * 8 + self.plan.barriers

    def full(self, feed: Feed, count: Reg) -> Reg:
        return self.barrier(count % feed.depth + feed.barriers)

    def empty(self, feed: Feed, count: Reg) -> Reg:
        return self.barrier(count % feed.depth + (feed.barriers + feed.depth))

    def parity(self, feed: Feed, count: Reg) -> Reg:
        return count // feed.depth & 1

    def stage(self, feed: Feed, count: Reg) -> Reg:
        return self.machine.shared + count % feed.depth * feed.size

    def count(self, feed: Feed, counts: Sequence[Reg]) -> Reg:
        if not feed.loops:
            return self.machine.constant(0)
        return counts[self.plan.rings.index(tuple(feed.loops))]

    def advanced(self, counts: Sequence[Reg], loop: Loop | None) -> list[Reg]:
        """The counts after one step of `loop`."""
        rings = self.plan.rings
        return [count + int(loop in ring) for count, ring in zip(counts, rings, strict=True)]

    def start(self) -> None:
        m, plan, warps = self.machine, self.plan, 4 * self.plan.consumers

        def run(first: int, count: int) -> Reg:
            return self.barrier(m.constant(static(range(first, first + count))))

        arrivals = [(run(plan.turns, plan.consumers), 4), (run(plan.finished, 1), warps)]
        for feed in plan.feeds.values():
            arrivals += [(run(feed.barriers, feed.depth), 1)]
            arrivals += [(run(feed.barriers + feed.depth, feed.depth), warps)]
        m.make_barriers(arrivals)

    def _tile(self, turn: Reg) -> Reg:
        """Blocks take tiles left to right and then right to left, which evens out a slope."""
        m, blocks = self.machine, self.plan.blocks
        is_odd = (turn & 1).op("setp.ne.u32", 0)
        return turn * blocks + is_odd.where(m.cluster * -1 + (blocks - 1), m.cluster)

    def over_tiles(
        self, state: list[Reg], tile: Tile, report: Callable[[list[Reg]], None]
    ) -> list[Reg]:
        """Runs each of this block's tiles, and then again those on which a consumer failed.

        After the first attempt `report` has each warp write a word, with a bit for each failed turn
        (modulo 32). Nobody waits for a verdict before that, so the producer can run ahead.
        """
        m, program, scope = self.machine, self.plan.program, Scope(self.machine, {})
        whole = m.constant(program.tiles // self.plan.blocks)
        turns = whole + self._tile(whole).op("setp.lt.u32", program.tiles).where(1, 0)

        def run(attempt: Reg, turn: Reg, state: list[Reg]) -> list[Reg]:
            at = scope.nested(tile=self._tile(turn), attempt=attempt)
            return tile(at, m.constant(1) << (turn & 31), state)

        if program.retry is None:
            return m.loop(turns, state, functools.partial(run, m.constant(0)))

        def verdict(state: list[Reg]) -> list[Reg]:
            report(state)
            m.wait(self.barrier(self.plan.finished), m.constant(0))
            starts = m.shared + self.plan.verdicts + static(range(self.plan.consumers)) * 16
            words = functools.reduce(Reg.__or__, m.load(None, starts, 16))
            return [functools.reduce(Reg.__or__, (words.take(0, i) for i in range(words.shape[0])))]

        def attempt(number: Reg, carried: list[Reg]) -> list[Reg]:
            wanted, *state = carried

            def turn(turn: Reg, state: list[Reg]) -> list[Reg]:
                return m.loop(wanted >> (turn & 31) & 1, state, lambda _, s: run(number, turn, s))

            state = m.loop(wanted.op("setp.ne.u32", 0).where(turns, 0), state, turn)
            return [*m.loop(number ^ 1, [wanted], lambda *_: verdict(state)), *state]

        return m.loop(m.constant(2), [m.constant(2**32 - 1), *state], attempt)[1:]
