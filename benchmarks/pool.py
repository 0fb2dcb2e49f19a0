"""Compiles many programs in parallel processes, and then times them one process at a time.

Tracing and lowering hold Python's lock, so threads would not do. A process of its own also keeps a
kernel that faults from taking the other results with it.
"""

from __future__ import annotations

import collections
import dataclasses
import faulthandler
import multiprocessing
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

from filelock import FileLock

from benchmarks import memory

type Record = dict[str, Any]
# Does all the compiling of a task, and returns the function that times it.
type Prepare = Callable[[Any], Callable[[], Record]]

_PATIENCE = 600.0


@dataclasses.dataclass(frozen=True)
class Team:
    """Processes that share a list of tasks. Each calls `warm_up` after it has compiled its last."""

    prepare: Prepare
    tasks: Sequence[Any]
    jobs: int
    warm_up: Callable[[], None] | None = None


def _work(
    team: Team, tasks: Queue, results: Queue, gates: Sequence[Event], deadline: float, lock: str
) -> None:
    timing, leaving = gates
    faulthandler.enable()  # A crash in a compiler or a driver says where it happened.
    memory.use_pool()
    ready = []
    while time.time() < deadline and (task := tasks.get()) is not None:
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        try:
            ready.append((task, team.prepare(task)))
            results.put({"compiled": task})
        except Exception:  # Reported with the results: one failure must not end a long run.
            results.put({"task": task, "error": traceback.format_exc()[-1500:]})
    if ready and team.warm_up:
        team.warm_up()
    faulthandler.cancel_dump_traceback_later()
    results.put(os.getpid())
    timing.wait()
    with FileLock(lock):
        for task, measure in ready:
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                results.put({"task": task, **measure()})
            except Exception:
                results.put({"task": task, "error": traceback.format_exc()[-1500:]})
    faulthandler.cancel_dump_traceback_later()
    results.put(os.getpid())
    leaving.wait()  # The driver's clearing up after a process would slow another's timing.
    results.close()
    results.join_thread()
    os._exit(0)  # Quicker than tearing CUDA down.


def run(
    prepare: Prepare, tasks: Sequence[Any], jobs: int, seconds: float, lock: str
) -> Iterator[Record]:
    """A record for each task that was started within `seconds`."""
    return run_teams([Team(prepare, tasks, jobs)], seconds, lock)


def run_teams(
    teams: Sequence[Team],
    seconds: float,
    lock: str,
    on_compiled: Callable[[Any], None] = lambda task: None,
) -> Iterator[Record]:
    """`run`, for kinds of task that cannot share a process."""
    context = multiprocessing.get_context("spawn")
    results, gates = context.Queue(), (context.Event(), context.Event())
    queues = [context.Queue() for _ in teams]
    workers = []
    for team, pending in zip(teams, queues, strict=True):
        for task in (*team.tasks, *[None] * team.jobs):
            pending.put(task)
        pending.cancel_join_thread()
        arguments = (team, pending, results, gates, time.time() + seconds, lock)
        count = min(team.jobs, len(team.tasks))
        workers += [context.Process(target=_work, args=arguments) for _ in range(count)]
    for worker in workers:
        worker.start()
    arrivals: collections.Counter[int | None] = collections.Counter()  # At the gates.
    while True:
        alive = {worker.pid for worker in workers if worker.is_alive()}
        for passed, gate in enumerate(gates):
            if all(arrivals[pid] > passed for pid in alive):
                gate.set()
        try:
            result = results.get(timeout=0.2)
        except queue.Empty:
            if not alive:
                for worker in (worker for worker in workers if worker.exitcode):
                    print(f"A worker ended with status {worker.exitcode}.", file=sys.stderr)
                return
            continue
        if isinstance(result, int):
            arrivals[result] += 1
        elif "compiled" in result:
            on_compiled(result["compiled"])
        else:
            yield result
