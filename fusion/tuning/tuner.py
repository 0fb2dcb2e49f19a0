"""`autotune`: measures the planner's candidates for each product, and remembers the fastest.

A trial is the user's whole function on the user's arrays, with one product's choice changed. So it
pays for whatever the choice leaves to XLA, and ragged products see real extents. Products are tuned
in program order, because what one absorbs decides what the next one can.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import itertools
import os
import pathlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import jax

from analysis.program.tracing import Function, PyTree
from fusion import stopwatch, targets
from fusion.api import fuse
from fusion.options import KernelBuildWarning, plain_jit
from fusion.plan import chooser, tuning_cache
from fusion.plan.candidates import Candidate, shortlist
from fusion.plan.tuning_cache import Entry
from fusion.report.explaining import explain
from fusion.report.spelling import spell_seconds
from fusion.tuning.subject import Subject
from pallas_kernels.device import H100

_MOST_TRIALS, _FINALISTS, _FINAL_ROUNDS = 24, 4, 7
# Shares of the budget after which nothing more is lowered, compiled, checked or timed.
_LOWERING, _COMPILING, _CHECKING, _TIMING = 0.45, 0.55, 0.75, 0.9
# The planner's choice stays unless another takes less than this share of its time.
_MARGIN = 0.99

type _Programs = dict[Trial, concurrent.futures.Future[jax.stages.Compiled]]
type _Call = Callable[[], list[jax.Array]]


@dataclasses.dataclass(eq=False)
class Trial:
    """One candidate, with the function's time under it or the `fault` that ruled it out."""

    candidate: Candidate
    seconds: float | None = None
    fault: str | None = None

    def __str__(self) -> str:
        name = self.candidate.label
        return f"{name}: {self.fault if self.seconds is None else spell_seconds(self.seconds)}"


@dataclasses.dataclass(frozen=True)
class TunedProduct:
    """The choice for one product and all that equal it. It has no trials if the cache held it."""

    entry: Entry
    trials: tuple[Trial, ...]

    def __str__(self) -> str:
        entry = self.entry
        origin = f"best of {sum(t.fault is None for t in self.trials)}" if self.trials else "cached"
        times = f"{spell_seconds(entry.seconds)}, {spell_seconds(entry.xla_seconds)} with XLA's"
        faults = (f"  rejected {trial}" for trial in self.trials if trial.fault)
        return "\n".join([f"{entry.product}: {entry.backend}, {times} ({origin})", *faults])


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `autotune` chose, and the file that `fuse` reads it from."""

    products: tuple[TunedProduct, ...]
    cache: pathlib.Path

    def __repr__(self) -> str:
        if not self.products:
            return "No product that a kernel could run. fusion.explain says why."
        return "\n".join([*map(str, self.products), f"Cache: {self.cache}"])


class _Tuner:
    """Tunes the products of one function, one after another."""

    def __init__(
        self, subject: Subject, budget: float, interpret: bool, say: Callable[[str], None]
    ) -> None:
        self._subject = subject
        self._budget, self._interpret, self._say = budget, interpret, say
        self._start = time.monotonic()
        self.tuned: dict[str, TunedProduct] = {}

    def next_product(self) -> list[Candidate] | None:
        """The candidates of the first product that is not tuned. Its budget starts now."""
        self._start = time.monotonic()
        untuned = []

        def pick(candidates: list[Candidate]) -> Candidate:
            if candidates[0].key not in self.tuned:
                untuned.append(candidates)
            return self._so_far(candidates)

        with chooser.choose_with(pick):
            explain(self._subject.flat, *self._subject.arrays)
        return untuned[0] if untuned else None

    def tune(self, candidates: list[Candidate]) -> TunedProduct:
        xla = Trial(next(c for c in candidates if c.config is None))
        kernels = (Trial(c) for c in shortlist(candidates) if c.config)
        trials = [xla, *itertools.islice(kernels, _MOST_TRIALS - 1)]
        planned = trials[1] if candidates[0].config else xla
        label = xla.candidate.product
        self._say(f"Tuning {label}: compiling up to {len(trials)} candidates")
        calls = dict(self._checked(self._compiled(trials)))
        self._say(f"  timing {len(calls)} of them")
        times = self._timed(calls, {xla, planned} & calls.keys())
        best = min(times, key=lambda trial: times[trial] * (_MARGIN if trial is planned else 1))
        self._say(f"  chose {best}")
        entry = Entry.of(best.candidate, times[best], times[xla])
        return TunedProduct(entry, tuple(t for t in trials if t.fault or t in calls))

    def _left(self, share: float) -> float:
        return self._start + share * self._budget - time.monotonic()

    def _so_far(self, candidates: list[Candidate]) -> Candidate:
        known = self.tuned.get(candidates[0].key)
        return known.entry.pick(candidates) if known else candidates[0]

    def _lowered(self, trial: Trial) -> jax.stages.Lowered | None:
        """The function under a trial's candidate, or None if its kernel cannot exist."""
        wanted, taken = trial.candidate, []

        def pick(candidates: list[Candidate]) -> Candidate:
            if candidates[0].key != wanted.key:
                return self._so_far(candidates)
            same = [
                c
                for c in candidates
                if (c.config, c.growth.parts) == (wanted.config, wanted.growth.parts)
            ]
            taken.append(bool(same))
            return (same or [c for c in candidates if c.config is None] or candidates)[0]

        with chooser.choose_with(pick), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelBuildWarning)
            lowered = self._subject.lower(fuse(self._subject.flat, interpret=self._interpret))
        # The lowering has put XLA's product in the place of a kernel that failed.
        for warning in caught:
            if warning.category is KernelBuildWarning and f"({wanted.config})" in str(
                warning.message
            ):
                trial.fault = f"it failed to build: {_first_line(warning.message)}"
                return None
        return lowered if wanted.config is None or (taken and all(taken)) else None

    def _compiled(self, trials: list[Trial]) -> _Programs:
        """Lowers in this thread, as the planner's context is here, while other threads compile.

        XLA and the first kernel are tried whatever the budget. No compilation outlives this call:
        XLA times kernels of its own as it compiles, and they would count as a trial's.
        """
        futures: _Programs = {}
        pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            for trial in trials:
                if len(futures) >= 2 and self._left(_LOWERING) < 0:
                    break
                if (lowered := self._lowered(trial)) is not None:
                    futures[trial] = pool.submit(lowered.compile)
            concurrent.futures.wait(list(futures.values())[:2])
            concurrent.futures.wait(futures.values(), max(self._left(_COMPILING), 0))
        finally:
            pool.shutdown(cancel_futures=True)
        return {trial: future for trial, future in futures.items() if not future.cancelled()}

    def _checked(self, futures: _Programs) -> Iterator[tuple[Trial, _Call]]:
        """The trials that run and agree with the first, which is XLA's."""
        (xla, reference), *others = futures.items()
        yield xla, self._subject.stepper(reference.result())
        for place, (trial, future) in enumerate(others):
            if place and self._left(_CHECKING) < 0:
                return
            try:
                difference, agrees = self._subject.compare(future.result(), reference.result())
            except jax.errors.JaxRuntimeError as error:
                trial.fault = _first_line(error)
                continue
            if agrees:
                yield trial, self._subject.stepper(future.result())
            else:
                trial.fault = f"its result differs from XLA's by {difference:.2g} of its norm"

    def _timed(self, calls: dict[Trial, _Call], always: set[Trial]) -> dict[Trial, float]:
        """Times all trials once, then the leaders as often as the budget allows. Returns theirs."""
        start = time.monotonic()
        times = self._measure(calls, rounds=1)
        leaders = always | set(sorted(times, key=times.__getitem__)[:_FINALISTS])
        one_round = (time.monotonic() - start) * len(leaders) / len(calls)
        rounds = min(int(self._left(_TIMING) / max(one_round, 1e-6)), _FINAL_ROUNDS)
        if rounds < 2:
            return times
        return self._measure({trial: calls[trial] for trial in calls if trial in leaders}, rounds)

    def _measure(self, calls: dict[Trial, _Call], rounds: int) -> dict[Trial, float]:
        times = {trial: t.seconds for trial, t in stopwatch.measure(calls, rounds).items()}
        for trial, seconds in times.items():
            trial.seconds = seconds
        return times


def _first_line(problem: object) -> str:
    return str(problem).partition("\n")[0][:400] or type(problem).__name__


@plain_jit()
def autotune(
    fn: Function,
    *args: PyTree,
    seconds: float = 25,
    retune: bool = False,
    interpret: bool = False,
    progress: bool = True,
) -> Tuning:
    """Times kernels, and XLA, for each product of `fn(*args)`, and stores the fastest.

    From then on `fuse` and `explain` use that choice, in any process and for the same product in
    any function. What is already compiled keeps its kernels.

    Args:
        args: real arrays, in any pytrees.
        seconds: the budget for each distinct product. XLA and one kernel are tried in any case.
        retune: measure again the products that the cache already holds.
        interpret: time interpreted kernels, to try this out with no GPU. The results apply only
            to `fuse(fn, interpret=True)`.
        progress: report each step on standard error.
    """
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds!r}.")
    if targets.present() is None and not interpret:
        raise RuntimeError(
            f"autotune times kernels on an NVIDIA GPU, but JAX runs on {jax.default_backend()}. "
            "Run it on the GPU, or pass interpret=True to try it out."
        )

    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    device, tuner = targets.present() or H100, _Tuner(Subject(fn, args), seconds, interpret, say)
    while candidates := tuner.next_product():
        key = candidates[0].key
        if not retune and (entry := tuning_cache.lookup(key, device, interpret)):
            tuner.tuned[key] = TunedProduct(entry, ())
        else:
            tuner.tuned[key] = tuner.tune(candidates)
            tuning_cache.store(key, device, interpret, tuner.tuned[key].entry)
    return Tuning(tuple(tuner.tuned.values()), tuning_cache.path())
