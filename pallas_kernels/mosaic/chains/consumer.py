"""A consumer of a chain: a warpgroup that interprets the tile program on 64 rows.

A contraction only starts its wgmma. The consumer waits where a result is first used, so each
product runs under whatever does not need it. A stage is released once its products have finished.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from analysis.dtypes import F32
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import find
from pallas_kernels.mosaic.chains.feeds import Feed
from pallas_kernels.mosaic.chains.rings import Rings
from pallas_kernels.mosaic.machine.instructions import Matrix, Memory, Reg, join
from pallas_kernels.mosaic.plan.tiles import contiguous
from pallas_kernels.mosaic.plan.traffic import LINE, PANEL, runs
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.evaluate import Scope
from pallas_kernels.mosaic.roles.staging import Staging, read_pairs
from pallas_kernels.tiling.program import (
    Assign,
    Bind,
    Contract,
    Loop,
    Register,
    Statement,
    Store,
    Variable,
)


@dataclasses.dataclass
class _Running:
    """A committed group of wgmma: what it writes and reads, and the barriers that wait for it."""

    targets: list[Register]
    operands: list[Node]
    releases: list[tuple[Reg, Reg | None]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _State:
    """What a statement may change. `turn` counts the times that this consumer has had its turn."""

    counts: list[Reg]
    turn: Reg
    registers: dict[Register, Reg] = dataclasses.field(default_factory=dict)
    running: list[_Running] = dataclasses.field(default_factory=list)


def _last_products(body: Sequence[Statement]) -> list[Contract]:
    """The contractions into totals at the end of a step."""
    last: list[Contract] = []
    for statement in reversed(body):
        if not (isinstance(statement, Contract) and statement.accumulate):
            break
        last.insert(0, statement)
    return last


class Consumer:
    def __init__(self, rings: Rings) -> None:
        self._rings, self._plan, self._machine = rings, rings.plan, rings.machine
        m, plan = rings.machine, rings.plan
        self._lanes, self._top = plan.program.lanes, m.warpgroup * 64
        self._names = {
            lane: self._top + fragments.rows(m, 0) if lane == "i" else fragments.columns(m, 0, size)
            for lane, size in self._lanes.items()
        }
        self._staging = Staging(m, plan.scratch, self._top + m.thread // 32 * 16)

    def run(self) -> None:
        m, plan, rings = self._machine, self._plan, self._rings
        for feed in (feed for feed in plan.feeds.values() if not feed.loops):
            m.wait(rings.full(feed, m.constant(0)), m.constant(0))
        if plan.config.pingpong:
            m.arrive(rings.barrier(plan.turns), m.warpgroup.op("setp.eq.u32", 0))
        rings.over_tiles([m.constant(0)] * (len(plan.rings) + 2), self._tile, self._report)

    def _tile(self, scope: Scope, bit: Reg, carried: list[Reg]) -> list[Reg]:
        program, (*counts, turn, failed) = self._plan.program, carried
        state = _State(counts, turn)
        scope = scope.bind(**self._names, tiles=list(self._plan.feeds.values()))
        scope = self._run(program.body, None, scope, state)
        if program.retry is not None:
            rows = self._within(scope, state, "")(program.retry).spread((1, 2, 1))
            failed |= (rows.take(1, 0) | rows.take(1, 1)).where(bit, 0)
        return [*state.counts, state.turn, failed]

    def _report(self, carried: list[Reg]) -> None:
        m, plan = self._machine, self._plan
        failed = functools.reduce(lambda x, d: x | m.shuffle(x, d), (4, 8, 16), carried[-1])
        at = m.shared + (m.warpgroup * 4 + m.thread // 32) * 4 + plan.verdicts
        m.store(None, at, 4, [failed], (m.thread % 32).op("setp.eq.u32", 0))
        m.arrive(self._rings.barrier(plan.finished))

    def _run(
        self, body: Sequence[Statement], loop: Loop | None, scope: Scope, state: _State
    ) -> Scope:
        m, rings, spans = self._machine, self._rings, self._plan.spans(body, loop)
        first_in_turn, last_in_turn = self._turn(body, loop)
        for place, statement in enumerate(body):
            for feed in (feed for feed, (first, _) in spans.items() if first == place):
                count = rings.count(feed, state.counts)
                m.wait(rings.full(feed, count), rings.parity(feed, count))
            self._await(state, self._needs(statement))
            if place == first_in_turn:
                m.wait(rings.barrier(m.warpgroup + self._plan.turns), state.turn & 1)
                state.turn += 1
            match statement:
                case Bind(name, value):
                    scope = scope.bind(**{name: scope(value)})
                case Assign(Variable() as target, value):
                    state.registers[target] = self._value(scope, state, value, target.lanes[-1])
                case Contract():
                    self._contract(statement, scope, state, ends_turn=place == last_in_turn)
                case Loop():
                    self._repeat(statement, scope, state)
                case Store():
                    self._store(statement, scope, state)
            for feed in (feed for feed, (_, last) in spans.items() if last == place):
                self._release(feed, state)
        state.counts = rings.advanced(state.counts, loop)
        return scope

    def _turn(self, body: Sequence[Statement], loop: Loop | None) -> tuple[int | None, int | None]:
        """Under ping-pong, the statements of a step that one consumer runs at a time.

        They start when its scores are ready and end when it starts its last product. So one
        consumer's exponentials run under another's products, and never beside its exponentials.
        """
        last = _last_products(body)
        if not (loop and last and self._plan.config.pingpong):
            return None, None
        uses = (self._needs(statement) for statement in body)
        scores = {s.target for s in body if isinstance(s, Contract) and not s.accumulate}
        return next(i for i, used in enumerate(uses) if scores.intersection(used)), len(body) - 1

    def _needs(self, statement: Statement) -> list[Register]:
        """The registers whose products must have finished. A wgmma may follow one on its sum."""
        return list(find(statement.lhs if isinstance(statement, Contract) else statement, Variable))

    def _await(self, state: _State, registers: Sequence[Register]) -> None:
        writers = [i for i, group in enumerate(state.running) if set(group.targets) & {*registers}]
        if not writers:
            return
        done, state.running = state.running[: writers[-1] + 1], state.running[writers[-1] + 1 :]
        targets = list(dict.fromkeys(target for group in done for target in group.targets))
        totals = [state.registers[target] for target in targets]
        ready = self._machine.await_products(len(state.running), totals)
        state.registers.update(zip(targets, ready, strict=True))
        for barrier, condition in (release for group in done for release in group.releases):
            self._machine.arrive(barrier, condition)

    def _await_all(self, state: _State) -> None:
        self._await(state, [target for group in state.running for target in group.targets])

    def _release(self, feed: Feed, state: _State) -> None:
        empty = self._rings.empty(feed, self._rings.count(feed, state.counts))
        if readers := [group for group in state.running if feed.load in group.operands]:
            readers[-1].releases.append((empty, None))
        else:
            self._machine.arrive(empty)

    def _within(self, scope: Scope, state: _State, lane: str) -> Scope:
        """A scope in which threads hold adjacent pairs of `lane`.

        A value of each row may be a reduction of the scores, so there the pairs are of columns.
        """
        rings, feeds = self._rings, self._plan.feeds.values()
        lane = "j" if lane in ("", "i") else lane
        return scope.bind(
            **{x.name: value for x, value in state.registers.items() if isinstance(x, Variable)},
            stages=[rings.stage(feed, rings.count(feed, state.counts)) for feed in feeds],
            along=(lane, self._lanes[lane]),
        )

    def _value(self, scope: Scope, state: _State, node: Node, lane: str) -> Reg:
        """A fragment with all its registers. Those of 16 bits hold two elements each."""
        scope, node = self._within(scope, state, lane), self._plan.from_tiles(node)
        scope = scope.bind(matrices=self._matrices(state, scope.names["along"][0]))
        if lane == "i":
            return scope(node).spread((1, 2, 1))
        groups = self._lanes[lane] // 8
        if node.dtype == F32:
            return scope(node).spread((groups, 2, 2))
        return scope.pair(node).spread((groups, 2, 1))

    def _matrices(self, state: _State, lane: str) -> dict[int, Callable[[], Reg]]:
        """Readers by ldmatrix, for the 16-bit tiles that have an element for each of a fragment."""
        rings, top = self._rings, self._top + self._machine.thread // 32 * 16
        return {
            feed.number: functools.partial(
                read_pairs, feed.layout, rings.stage(feed, rings.count(feed, state.counts)), top
            )
            for feed in self._plan.feeds.values()
            if feed.box.lanes == ("i", lane) and feed.load.dtype in fragments.PAIRED
            if feed.layout.width == 2 * self._lanes[lane]
        }

    def _matrix(self, load: Node, depth: str, k: int, state: _State, top: Reg | int) -> Matrix:
        assert isinstance(load, Load)
        feed = self._plan.feeds[load]
        stage = self._rings.stage(feed, self._rings.count(feed, state.counts))
        return feed.layout.matrix(stage, top, k * feed.box.itemsize, feed.box.lanes[0] == depth)

    def _contract(self, product: Contract, scope: Scope, state: _State, ends_turn: bool) -> None:
        m, target, dtype = self._machine, product.target, product.rhs.dtype
        assert isinstance(target, Variable)
        left = None
        if isinstance(product.lhs, Variable):
            left = state.registers[product.lhs]
        elif not isinstance(product.lhs, Load):
            left = self._value(scope, state, product.lhs, product.depth)
        if left is not None and dtype == F32:  # The two columns of a thread go in two steps of k.
            halves = (left.take(0, g).take(2, c) for g in range(left.shape[0]) for c in range(2))
            left = join(list(halves), 0)
        if ends_turn:
            following = (m.warpgroup + 1) % self._plan.consumers
            m.arrive(self._rings.barrier(following + self._plan.turns))
        lefts = [] if left is None else [left]
        totals = [state.registers[target]] if product.accumulate else []
        # Weights are new in every step. Anything else may be held from before the loop.
        is_new = any("j" in x.lanes for x in find(product.lhs, Variable))
        ready = m.begin_products([*totals, *lefts]) if is_new else m.begin_products(totals, lefts)
        zero = m.constant(0).spread((self._lanes[target.lanes[1]] // 8, 2, 2))
        total, *fresh = ready if product.accumulate else [zero, *ready]
        for step, k in enumerate(range(0, self._lanes[product.depth], 32 // dtype.itemsize)):
            a = (
                fresh[0].take(0, 2 * step, 2)
                if fresh
                else self._matrix(product.lhs, product.depth, k, state, self._top)
            )
            b = self._matrix(product.rhs, product.depth, k, state, 0)
            total = m.multiply(total, a, b, (dtype, dtype), product.accumulate or step > 0)
        m.commit_products()
        state.registers[target] = total
        state.running.append(_Running([target], [product.lhs, product.rhs]))

    def _repeat(self, loop: Loop, scope: Scope, state: _State) -> None:
        m, rings = self._machine, self._rings
        self._await_all(state)
        carried = [register for register in loop.assigned if register in state.registers]
        last = _last_products(loop.body) if self._plan.config.overlap else []
        operands = [x for product in last for x in (product.lhs, product.rhs)]
        held = [feed for feed in self._plan.spans(loop.body, loop) if feed.load in operands]

        def unpacked(values: list[Reg], has_run: Reg) -> _State:
            """The state between two steps, when the earlier one's last products still run."""
            count = len(state.counts)
            registers = state.registers | dict(zip(carried, values[count + 1 :], strict=True))
            new = _State(values[:count], values[count], registers)
            releases = [(rings.empty(x, rings.count(x, new.counts) + -1), has_run) for x in held]
            new.running = [_Running([x.target for x in last], [], list(releases))] if last else []
            return new

        def packed(state: _State) -> list[Reg]:
            return [*state.counts, state.turn, *(state.registers[x] for x in carried)]

        def step(number: Reg, values: list[Reg]) -> list[Reg]:
            inner = unpacked(values, number.op("setp.gt.s32", 0))
            self._run(loop.body, loop, scope.nested(**{loop.counter: number}), inner)
            earlier = inner.running[: len(inner.running) - len(last)]
            self._await(inner, [target for group in earlier for target in group.targets])
            return packed(inner)

        count = scope(loop.count)
        after = unpacked(m.loop(count, packed(state), step), count.op("setp.gt.s32", 0))
        self._await_all(after)
        state.counts, state.turn, state.registers = after.counts, after.turn, after.registers

    def _store(self, store: Store, scope: Scope, state: _State) -> None:
        """Whole lines go through the warp's staging, and what is left straight from the threads."""
        m, size = self._machine, store.value.dtype.itemsize
        memory = Memory(self._plan.first_output + store.buffer, size)
        store = dataclasses.replace(store, value=self._plan.from_tiles(store.value))
        lane = next((x for x in self._lanes if x != "i" and x in store.address.names), "")
        scope, extent = self._within(scope, state, lane), self._lanes.get(lane, 0)
        if not lane:
            m.store(
                memory, scope(store.address), size, [scope(store.value)], scope.mask(store.guard)
            )
            return
        has_lines = size > 1 and runs(store.address, extent, lane)
        is_paired = size > 1 and contiguous(store.address, store.guard, lane, extent, 2)
        for first in range(0, extent, PANEL):
            width = min(PANEL, extent - first)
            tiles = {
                x.name: state.registers[x].take(0, first // 8, width // 8)
                for x in find(store, Variable)
                if lane in x.lanes
            }
            panel = scope.bind(**tiles, **{lane: fragments.columns(m, first, width)})
            if has_lines and width * size % LINE == 0:
                self._staging.store(panel, store, memory, (lane, extent), first, width)
                continue
            at, mask = panel(store.address), panel.mask(store.guard)
            if not is_paired:
                m.store(memory, at, size, [panel(store.value)], mask)
                continue
            value = panel.pair(store.value) if size == 2 else panel(store.value)
            words = [value.take(2, c) for c in range(size // 2)]
            m.store(memory, at.take(2, 0), 2 * size, words, mask and mask.take(2, 0))
