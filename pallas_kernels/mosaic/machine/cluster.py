"""A simulated cluster of blocks: shared memory, barriers, and a detector of races and deadlocks.

Each warpgroup is a Python thread, and one runs at a time. Each keeps a vector clock, which barriers
carry from those that arrive to those that wait. Two accesses to the same 16 bytes of shared memory,
one of them a write, are a race unless the clocks order them.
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


class Block:
    """One block's shared memory. It starts as NaN patterns, so that a stale read shows."""

    def __init__(self, size: int, threads: int) -> None:
        self.memory = np.full(size, 0xFF, np.uint8)
        self.barriers: dict[int, Barrier] = {}
        self._writer = np.zeros(size // 16, np.int64)
        self._written = np.zeros(size // 16, np.int64)
        self._read = np.zeros((threads, size // 16), np.int64)

    def access(self, addresses: np.ndarray, thread: int, clock: np.ndarray, write: bool) -> None:
        touched = np.zeros(self._writer.size, bool)
        touched[addresses >> 4] = True
        cells = np.flatnonzero(touched)
        ordered = np.all(self._written[cells] <= clock[self._writer[cells]])
        if not ordered or (write and np.any(self._read[:, cells] > clock[:, None])):
            verb = "wrote" if write else "read"
            raise RaceError(f"warpgroup {thread} {verb} shared memory that another may be using")
        if write:
            self._writer[cells], self._written[cells] = thread, clock[thread]
        else:
            self._read[thread, cells] = clock[thread]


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
