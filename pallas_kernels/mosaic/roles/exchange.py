"""Trades values of rows between the two blocks of a cluster, which each hold half of every row."""

from __future__ import annotations

import itertools

from pallas_kernels.mosaic.machine.instructions import Machine, Reg, join, static
from pallas_kernels.mosaic.plan.routes import MAILBOX, KernelPlan


def _mailbox(m: Machine, plan: KernelPlan, number: Reg) -> Reg:
    return m.shared + number * MAILBOX + plan.mailboxes


def barriers(m: Machine, plan: KernelPlan) -> list[tuple[Reg, int]]:
    """The barrier at the start of each mailbox. It waits for one arrival, and for the bytes."""
    numbers = static(range(4 * plan.exchanges))
    return [(_mailbox(m, plan, m.constant(numbers)), 1)] if plan.exchanges else []


class Exchange:
    """A consumer's trades in its `turn`, with the same consumer of the other block.

    Each trade has two mailboxes, which turns take in turn. Neither block can be two turns ahead of
    the other, so a mailbox has been read by the time that it is filled again.
    """

    def __init__(self, m: Machine, plan: KernelPlan, turn: Reg) -> None:
        self._machine, self._plan, self._turn = m, plan, turn
        self._numbers = itertools.count()

    def __call__(self, rows: Reg) -> Reg:
        """What the other block has for the thread's two rows. The four threads of a row agree."""
        m, turn = self._machine, self._turn
        barrier = _mailbox(m, self._plan, m.warpgroup * 2 + (turn & 1) + 4 * next(self._numbers))
        at, rows = barrier + m.thread // 4 * 8 + 16, rows.spread((1, 2, 1))
        m.expect(barrier, MAILBOX - 16)
        m.send(at, [rows.take(1, 0), rows.take(1, 1)], barrier, (m.thread % 4).op("setp.eq.u32", 0))
        m.wait(barrier, turn >> 1 & 1)
        return join(m.load(None, at, 8), 1)
