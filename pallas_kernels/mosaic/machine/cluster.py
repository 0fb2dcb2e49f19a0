"""A simulated cluster of blocks: shared memory, barriers, and a detector of races and deadlocks.

Each warpgroup is a Python thread, and one runs at a time. Each keeps a vector clock, which barriers
carry from those that arrive to those that wait. Two accesses to the same 16 bytes of shared memory,
one of them a write, are a race unless the clocks order them.

TMA and wgmma reach shared memory through another proxy than threads do, and PTX orders them after
a thread's access only across a proxy fence. So a clock has a second row: the accesses that are
known to lie before a fence.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

import numpy as np


class RaceError(RuntimeError):
    """A kernel's result could depend on timing."""


@dataclasses.dataclass
class Barrier:
    count: int
    pending: int
    arrived: np.ndarray  # The clocks of the arrivals so far.
    released: np.ndarray  # Those of all completed phases.
    outstanding: int = 0  # Bytes.
    phase: int = 0

    def signal(self, clock: np.ndarray, arrivals: int = 0, size: int = 0) -> None:
        self.arrived = np.maximum(self.arrived, clock)
        self.pending -= arrivals
        self.outstanding += size
        if self.pending < 0:
            raise RaceError("a barrier had more arrivals than it expects")
        if self.pending == self.outstanding == 0:
            self.phase, self.pending, self.released = self.phase + 1, self.count, self.arrived


class _History:
    """The last write, and each warpgroup's last read, of every 16 bytes."""

    def __init__(self, cells: int, threads: int) -> None:
        self._writer = np.zeros(cells, np.int64)
        self._written = np.zeros(cells, np.int64)
        self._read = np.zeros((threads, cells), np.int64)

    def precedes(self, cells: np.ndarray, clock: np.ndarray, write: bool) -> bool:
        """Whether `clock` has seen each access that a new one conflicts with."""
        ordered = np.all(self._written[cells] <= clock[self._writer[cells]])
        return bool(ordered and not (write and np.any(self._read[:, cells] > clock[:, None])))

    def record(self, cells: np.ndarray, thread: int, time: int, write: bool) -> None:
        if write:
            self._writer[cells], self._written[cells] = thread, time
        else:
            self._read[thread, cells] = time


class Block:
    """One block's shared memory. It starts as NaN patterns, so that a stale read shows."""

    def __init__(self, size: int, threads: int) -> None:
        self.memory = np.full(size, 0xFF, np.uint8)
        self.barriers: dict[int, Barrier] = {}
        self._all, self._by_threads = (_History(size // 16, threads) for _ in range(2))

    def _cells(self, addresses: np.ndarray) -> np.ndarray:
        touched = np.zeros(self.memory.size // 16, bool)
        touched[addresses >> 4] = True
        return np.flatnonzero(touched)

    def access(
        self, addresses: np.ndarray, thread: int, clock: np.ndarray, write: bool, by_threads: bool
    ) -> None:
        cells, seen = self._cells(addresses), clock[0]
        if not self._all.precedes(cells, seen, write):
            verb = "wrote" if write else "read"
            raise RaceError(f"warpgroup {thread} {verb} shared memory that another may be using")
        for history in (self._all, self._by_threads)[: 1 + by_threads]:
            history.record(cells, thread, seen[thread], write)

    def check_fenced(self, addresses: np.ndarray, clock: np.ndarray, write: bool) -> None:
        """Checks an access by TMA or wgmma, as it starts."""
        if not self._by_threads.precedes(self._cells(addresses), clock[1], write):
            unit = "TMA wrote" if write else "wgmma read"
            raise RaceError(f"{unit} shared memory that threads had used, with no proxy fence")


class Cluster:
    def __init__(self, blocks: int, warpgroups: int, shared_memory: int) -> None:
        self.warpgroups, self.threads = warpgroups, blocks * warpgroups
        self.blocks = [Block(shared_memory, self.threads) for _ in range(blocks)]
        self._turn = threading.Condition()
        self._waiting: dict[int, Callable[[], bool]] = {}
        self._running = self.threads
        self._errors: list[BaseException] = []

    def wait_until(self, thread: int, ready: Callable[[], bool]) -> None:
        self._waiting[thread] = ready
        while not ready():
            stuck = len(self._waiting) == self._running
            if self._errors or (stuck and not any(test() for test in self._waiting.values())):
                raise RaceError(f"deadlock: warpgroups {sorted(self._waiting)} wait for ever")
            self._turn.notify_all()
            self._turn.wait()
        del self._waiting[thread]

    def run(self, program: Callable[[int], None]) -> None:
        """Runs `program(thread)` in every warpgroup, and raises the first error of any."""

        def main(thread: int) -> None:
            with self._turn, np.errstate(all="ignore"):
                try:
                    program(thread)
                except BaseException as error:  # Raised again in the caller's thread.
                    self._errors.append(error)
                self._running -= 1
                self._turn.notify_all()

        threads = [threading.Thread(target=main, args=(i,)) for i in range(self.threads)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
