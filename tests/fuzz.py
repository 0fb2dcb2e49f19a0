"""Runs random programs through the kernels and holds each result to the contract.

    python -m tests.fuzz --count 1000 --backend both --jobs 8
    python -m tests.fuzz --start 417 --count 1 --backend triton    # one failure again
    python -m tests.fuzz --start 417 --count 1 --show              # only its source

Kernels run on the GPU if there is one, and are interpreted otherwise.
"""

import argparse
import collections
import dataclasses
import faulthandler
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

import jax

from fusion import oracle
from tests.random_programs import program, trial, verify

ERROR_LINES = 6
#: Compiled programs are never used again, and each holds memory and mappings.
PROGRAMS_BETWEEN_CLEARS = 40
#: A worker may take this much longer over its first program, while it imports and starts CUDA.
START_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Started:
    """What a worker is about to do, which is all that is known if it dies doing it."""

    backend: str
    source: str = ""


@dataclasses.dataclass(frozen=True)
class Outcome:
    seed: int
    backend: str
    source: str
    reach: trial.Reach = dataclasses.field(default_factory=trial.Reach)
    failure: str = ""
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Finished:
    """A worker is done with its seed. After a CUDA error its process is of no further use."""

    healthy: bool


def _describe(error: BaseException) -> str:
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    lines = [line[:240] for line in lines[:ERROR_LINES]]
    if not isinstance(error, oracle.ContractError):
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename]
        lines += [f"at {os.path.relpath(f.filename)}:{f.lineno} in {f.name}" for f in ours[-3:]]
    return "\n".join(lines)


def _try_seed(seed: int, options: argparse.Namespace) -> Iterator[Started | Outcome | Finished]:
    source, expected = "", None
    for backend in options.backends:
        reach, failure = trial.Reach(), None
        try:
            if expected is None:
                yield Started("oracle")
                subject = program(seed, exact=options.exact, aligned=options.aligned)
                source = subject.source
                expected = oracle.evaluate(subject.fn, *subject.args, tf32=trial.on_gpu())
            yield Started(backend, source)
            result, reach = trial.run(subject, backend, seed)
            verify(subject, result, expected=expected)
        except Exception as error:  # Any failure at all is a finding, and is reported.
            failure = error
        if failure is None:
            yield Outcome(seed, backend, source, reach)
            continue
        kind = "mismatch" if isinstance(failure, oracle.ContractError) else "error"
        yield Outcome(seed, backend, source, reach, kind, _describe(failure))
        if "CUDA_ERROR" in str(failure):
            yield Finished(healthy=False)
            return
    yield Finished(healthy=True)


def _serve(pipe: Connection, options: argparse.Namespace) -> None:
    faulthandler.enable(all_threads=False)
    for count, seed in enumerate(iter(pipe.recv, None), 1):
        for message in _try_seed(seed, options):
            pipe.send(message)
        if count % PROGRAMS_BETWEEN_CLEARS == 0:
            jax.clear_caches()


class Worker:
    """A process that tries one seed at a time."""

    def __init__(self, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.seed, self.doing = -1, Started("start-up")
        self.deadline = time.monotonic() + options.timeout + START_SECONDS

    def give(self, seed: int) -> None:
        self.seed = seed
        self.pipe.send(seed)

    def lost(self, failure: str, detail: str) -> Outcome:
        return Outcome(
            self.seed, self.doing.backend, self.doing.source, trial.Reach(), failure, detail
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def outcomes(options: argparse.Namespace) -> Iterator[Outcome]:
    """Spreads the seeds over workers, and replaces any worker that crashes or hangs."""
    seeds = collections.deque(range(options.start, options.start + options.count))
    end = time.monotonic() + options.seconds
    workers: list[Worker] = []

    def has_work() -> bool:
        return bool(seeds) and time.monotonic() < end

    try:
        while workers or has_work():
            while len(workers) < options.jobs and has_work():
                workers.append(Worker(options))
                workers[-1].give(seeds.popleft())
            wait([worker.pipe for worker in workers], timeout=1)
            for worker in list(workers):
                match _listen(worker, options.timeout):
                    case Outcome() as outcome:
                        yield outcome
                        if outcome.failure not in ("crash", "hang"):
                            continue
                    case Finished(healthy=True) if has_work():
                        worker.give(seeds.popleft())
                        continue
                    case None:
                        continue
                workers.remove(worker)
                worker.stop()
    finally:
        for worker in workers:
            worker.stop()


def _listen(worker: Worker, timeout: float) -> Outcome | Finished | None:
    if not worker.pipe.poll():
        late = time.monotonic() > worker.deadline
        return worker.lost("hang", f"no answer in {timeout:g} s") if late else None
    try:
        message = worker.pipe.recv()
    except (EOFError, ConnectionResetError):
        worker.process.join(5)
        return worker.lost("crash", f"the worker ended with status {worker.process.exitcode}")
    worker.deadline = time.monotonic() + timeout
    if isinstance(message, Started):
        worker.doing = message
        return None
    return message


def summary(results: Sequence[Outcome]) -> str:
    lines = []
    for backend in sorted({outcome.backend for outcome in results}):
        own = [outcome for outcome in results if outcome.backend == backend]
        reached = [outcome.reach for outcome in own if outcome.reach.kernels]
        line = f"{backend}: {len(own)} programs"
        if backend not in trial.CONTROLS:
            line += (
                f", {len(reached)} reached the emitter "
                f"({sum(not reach.declined for reach in reached)} with every product, "
                f"{sum(reach.kernels for reach in reached)} kernels)"
            )
        lines.append(f"{line}, {sum(bool(outcome.failure) for outcome in own)} failed")
        for failure in sorted({outcome.failure for outcome in own} - {""}):
            seeds = sorted(outcome.seed for outcome in own if outcome.failure == failure)
            lines.append(f"  {failure}: seeds {' '.join(map(str, seeds))}")
    return "\n".join(lines)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("--count", type=int, default=100, help="how many programs (default 100)")
    add("--start", type=int, default=0, help="the first seed (default 0)")
    add("--backend", choices=("triton", "mosaic", "both", "auto", *trial.CONTROLS), default="both",
        help="xla and widened emit no kernel: they test the generator and the oracle")  # fmt: skip
    add("--jobs", type=int, default=1, help="worker processes (default 1)")
    add("--seconds", type=float, default=math.inf, help="start no program after this long")
    add("--timeout", type=float, default=90, help="seconds until a program counts as hung")
    add("--exact", action=either, help="only programs on small integers, or none")
    add("--aligned", action=either, help="only programs with aligned extents, or none")
    add("--sources", type=int, default=5, help="how many failures are shown with their source")
    add("--show", action="store_true", help="print the programs and run nothing")
    options = parser.parse_args(argv)
    if options.count < 1 or options.jobs < 1:
        parser.error(f"--count and --jobs must be positive, not {options.count} and {options.jobs}")
    options.backends = ("triton", "mosaic") if options.backend == "both" else (options.backend,)
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    if options.show:
        for seed in range(options.start, options.start + options.count):
            print(f"# seed {seed}\n{program(seed, exact=options.exact, aligned=options.aligned)}\n")
        return 0
    # Workers inherit these. They share one GPU, and have a core each.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}".strip()
    )
    results, failures, start = [], 0, time.monotonic()
    for outcome in outcomes(options):
        results.append(outcome)
        if outcome.failure:
            failures += 1
            print(f"seed {outcome.seed}, {outcome.backend}: {outcome.failure}")
            print("  " + outcome.detail.replace("\n", "\n  "), flush=True)
            if failures <= options.sources:
                print(outcome.source, flush=True)
        if len(results) % 200 == 0:
            elapsed = time.monotonic() - start
            print(f"{len(results)} run, {failures} failed, {elapsed:.0f} s", file=sys.stderr)
    print(f"{summary(results)}\n{time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
