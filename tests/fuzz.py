"""Runs random programs through the kernels and holds each result to the contract.

    python -m tests.fuzz --count 1000 --jobs 8
    python -m tests.fuzz --seconds 60 --jobs 8 --family chains --backend mosaic
    python -m tests.fuzz --seeds 417 --backend triton    # one failure again
    python -m tests.fuzz --seeds 417 --show              # only its source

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
from tests.random_programs import (
    FAMILIES,
    InvariantError,
    Program,
    family_of,
    program,
    trial,
    verify,
)

KERNEL_BACKENDS = ("triton", "mosaic", "auto")
#: Outcomes that say nothing of `fuse`.
NOT_JUDGED = INVALID, UNFINISHED = "plain JAX raises too", "out of time"
ERROR_LINES = 6
SEEDS_SHOWN = 40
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


def _subject(seed: int, options: argparse.Namespace) -> Program:
    family = options.family or family_of(seed)
    return program(seed, family, exact=options.exact, aligned=options.aligned)


def _backends(seed: int, options: argparse.Namespace) -> Sequence[str]:
    choice, family = options.backend, FAMILIES[options.family or family_of(seed)]
    any_one = [family.backend or KERNEL_BACKENDS[seed % len(KERNEL_BACKENDS)]]
    return {"any": any_one, "all": KERNEL_BACKENDS, "both": KERNEL_BACKENDS[:2]}.get(
        choice, [choice]
    )


def _verdict(error: Exception, subject: Program | None) -> str:
    if isinstance(error, oracle.ContractError):
        return "invariant" if isinstance(error, InvariantError) else "mismatch"
    if subject is not None and "CUDA_ERROR" not in str(error):
        try:
            trial.run(subject, "xla")
        except Exception:  # Whatever plain JAX refuses, `fuse` may.
            return INVALID
    return "error"


def _try_seed(seed: int, options: argparse.Namespace) -> Iterator[Started | Outcome | Finished]:
    subject, expected = None, None
    for backend in _backends(seed, options):
        outcome = Outcome(seed, backend, "")
        try:
            if expected is None:
                yield Started("oracle")
                subject = _subject(seed, options)
                expected = oracle.evaluate(subject.fn, *subject.args, tf32=trial.on_gpu())
            yield Started(backend, str(subject))
            keeps_casts = not trial.may_drop_casts(subject, seed)
            result, reach = trial.run(subject, backend, seed, keeps_casts=keeps_casts)
            outcome = dataclasses.replace(outcome, reach=reach)
            verify(subject, result, expected=expected, keeps_casts=keeps_casts)
        except Exception as error:  # Any failure at all is a finding, and is reported.
            failure, detail = _verdict(error, subject), _describe(error)
            outcome = Outcome(seed, backend, str(subject), outcome.reach, failure, detail)
        yield outcome
        if "CUDA_ERROR" in outcome.detail:
            yield Finished(healthy=False)
            return
    yield Finished(healthy=True)


def _serve(pipe: Connection, options: argparse.Namespace) -> None:
    faulthandler.enable(all_threads=False)
    jax.config.update("jax_num_cpu_devices", 2)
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
    seeds = collections.deque(options.seeds)
    end = time.monotonic() + options.seconds
    workers: list[Worker] = []
    try:
        while workers or seeds:
            if time.monotonic() > end:
                yield from (worker.lost(UNFINISHED, "") for worker in workers)
                return
            while len(workers) < options.jobs and seeds:
                workers.append(Worker(options))
                workers[-1].give(seeds.popleft())
            wait([worker.pipe for worker in workers], timeout=1)
            for worker in list(workers):
                match _listen(worker, options.timeout):
                    case Outcome() as outcome:
                        yield outcome
                        if outcome.failure not in ("crash", "hang"):
                            continue
                    case Finished(healthy=True) if seeds:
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


def _tally(name: str, results: Sequence[Outcome]) -> str:
    reached = [outcome.reach for outcome in results if outcome.reach.kernels]
    line = f"{name}: {len(results)} programs"
    if name not in trial.CONTROLS:
        line += (
            f", {len(reached)} reached the emitter "
            f"({sum(not reach.declined for reach in reached)} with every product, "
            f"{sum(reach.kernels for reach in reached)} kernels)"
        )
    if rewritten := sum(bool(outcome.reach.rewritten) for outcome in results):
        line += f", {rewritten} were rewritten"
    return f"{line}, {sum(bool(outcome.failure) for outcome in results)} failed"


def summary(results: Sequence[Outcome], family: str | None) -> str:
    """A line for each family, and one for each back end with its failures' seeds."""
    judged = [outcome for outcome in results if outcome.failure not in NOT_JUDGED]
    lines = []
    for name in FAMILIES:
        if own := [outcome for outcome in judged if (family or family_of(outcome.seed)) == name]:
            lines.append(_tally(name, own))
    for backend in sorted({outcome.backend for outcome in results}):
        lines.append(_tally(backend, [outcome for outcome in judged if outcome.backend == backend]))
        own = [outcome for outcome in results if outcome.backend == backend]
        for failure in sorted({outcome.failure for outcome in own} - {""}):
            seeds = sorted(outcome.seed for outcome in own if outcome.failure == failure)
            lines.append(f"  {failure}: seeds {' '.join(map(str, seeds[:SEEDS_SHOWN]))}")
            lines[-1] += f" and {len(seeds) - SEEDS_SHOWN} more" * (len(seeds) > SEEDS_SHOWN)
    return "\n".join(lines)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("--count", type=int, help="how many programs (default 100, or as many as --seconds allows)")
    add("--start", type=int, default=0, help="the first seed (default 0)")
    add("--seeds", type=int, nargs="+", help="these seeds, in place of --start and --count")
    add("--family", choices=FAMILIES, help="by default each seed draws its own")
    add(
        "--backend",
        choices=("any", "all", "both", *KERNEL_BACKENDS, *trial.CONTROLS),
        default="any",
        help="any (the default) takes triton, mosaic and auto in turn, all takes each, and both "
        "the first two; xla and widened emit no kernel: they test the generator and the oracle",
    )
    add("--jobs", type=int, default=1, help="worker processes (default 1)")
    add("--seconds", type=float, default=math.inf, help="stop after this long, even in a program")
    add("--timeout", type=float, default=90, help="seconds until a program counts as hung")
    add("--exact", action=either, help="only programs on small integers, or none")
    add("--aligned", action=either, help="only programs with aligned extents, or none")
    add("--sources", type=int, default=5, help="how many failures are shown with their source")
    add("--show", action="store_true", help="print the programs and run nothing")
    options = parser.parse_args(argv)
    if options.count is None:
        options.count = 100 if options.seconds == math.inf else 1_000_000
    if options.count < 1 or options.jobs < 1:
        parser.error(f"--count and --jobs must be positive, not {options.count} and {options.jobs}")
    options.seeds = options.seeds or range(options.start, options.start + options.count)
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    if options.show:
        for seed in options.seeds:
            print(f"# seed {seed}\n{_subject(seed, options)}\n")
        return 0
    # Workers inherit these. They share one GPU, and have a core each.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("FUSION_MEASURE", "0")  # The seed makes the choices.
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}".strip()
    )
    results, failures, start = [], 0, time.monotonic()
    for outcome in outcomes(options):
        results.append(outcome)
        if outcome.failure not in ("", *NOT_JUDGED):
            failures += 1
            print(f"seed {outcome.seed}, {outcome.backend}: {outcome.failure}")
            print("  " + outcome.detail.replace("\n", "\n  "), flush=True)
            if failures <= options.sources:
                print(outcome.source, flush=True)
        if len(results) % 200 == 0:
            elapsed = time.monotonic() - start
            print(f"{len(results)} run, {failures} failed, {elapsed:.0f} s", file=sys.stderr)
    print(f"{summary(results, options.family)}\n{time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
