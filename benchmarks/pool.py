"""Compiles many programs in parallel processes, and then times them one process at a time.

Tracing and lowering hold Python's lock, so threads would not do. A process of its own also keeps a
kernel that faults from taking the other results with it.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from filelock import FileLock

type Record = dict[str, Any]
# Does all the compiling of a task, and returns the function that times it.
type Prepare = Callable[[Any], Callable[[], Record]]

_PATIENCE = 240.0


def _work(prepare: Prepare, tasks: Any, results: Any, timing: Any, deadline: float, lock: str) -> None:
    # Workers share one GPU, so each gives memory back as soon as it can.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    ready = []
    while time.time() < deadline and (task := tasks.get()) is not None:
        faulthandler.dump_traceback_later(min(_PATIENCE, deadline - time.time() + 40), exit=True)
        try:
            ready.append((task, prepare(task)))
        except Exception:  # Reported with the results: one failure must not end a long run.
            results.put({"task": task, "error": traceback.format_exc()[-1500:]})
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
    results.close()
    results.join_thread()
    os._exit(0)  # Tearing CUDA down would disturb the next worker's timings.


def run(prepare: Prepare, tasks: Sequence[Any], jobs: int, seconds: float, lock: str) -> Iterator[Record]:
    """A record for each task that was started within `seconds`."""
    context = multiprocessing.get_context("spawn")
    pending, results, timing = context.Queue(), context.Queue(), context.Event()
    for task in (*tasks, *[None] * jobs):
        pending.put(task)
    pending.cancel_join_thread()
    arguments = (prepare, pending, results, timing, time.time() + seconds, lock)
    workers = [context.Process(target=_work, args=arguments) for _ in range(min(jobs, len(tasks)))]
    for worker in workers:
        worker.start()
    prepared = set()
    while True:
        alive = {worker.pid for worker in workers if worker.is_alive()}
        if alive <= prepared:
            timing.set()
        try:
            result = results.get(timeout=0.2)
        except queue.Empty:
            if not alive:
                return
            continue
        if isinstance(result, int):
            prepared.add(result)
        else:
            yield result
