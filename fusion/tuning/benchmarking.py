"""`benchmark`: a user's function under `jax.jit`, with and without `fuse`."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence

import jax

from analysis.program.tracing import Function, PyTree
from fusion import stopwatch, targets
from fusion.api import fuse
from fusion.options import plain_jit
from fusion.report import markup
from fusion.report.spelling import spell_bytes, spell_seconds
from fusion.tuning import comparison
from fusion.tuning.subject import Subject


@dataclasses.dataclass(frozen=True)
class Run:
    """One version's times and its temporary memory.

    Attributes:
        seconds: on a GPU the sum of `kernels`, which are its kernels and copies with their times.
        wall_seconds: by the clock, among calls made back to back.
    """

    seconds: float
    temp_bytes: int
    kernels: tuple[tuple[str, float], ...]
    wall_seconds: float = math.nan


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """Attributes:
    difference: the largest `norm(fused - plain) / norm(plain)` among the results.
    agrees: whether rounding explains that.
    setting: where and how the times were taken.
    """

    plain: Run
    fused: Run
    difference: float
    agrees: bool
    setting: str

    @property
    def speedup(self) -> float:
        return self.plain.seconds / self.fused.seconds if self.fused.seconds else float("nan")

    @property
    def wall_speedup(self) -> float:
        return self.plain.wall_seconds / self.fused.wall_seconds

    @property
    def verdict(self) -> str:
        agreement = "The results agree" if self.agrees else "THE RESULTS DISAGREE"
        difference = f"relative difference {self.difference:.2g}"
        if self.agrees and self.difference > comparison.TOLERANCE:
            difference += ", in a result that rounding alone moves as far"
        speed = f"{self.speedup:.3g}x the speed of jax.jit, {self.wall_speedup:.3g}x by the clock"
        return f"{speed}. {agreement} ({difference})."

    def _table(self) -> list[list[str]]:
        runs = {"jax.jit": self.plain, "fused": self.fused}
        rows = (
            [
                name,
                spell_seconds(run.seconds),
                spell_seconds(run.wall_seconds),
                spell_bytes(run.temp_bytes),
                str(len(run.kernels) or "-"),
            ]
            for name, run in runs.items()
        )
        return [["", "time", "wall clock", "temp memory", "kernels"], *rows]

    def __repr__(self) -> str:
        rows = ("{:<8}{:>10}{:>13}{:>14}{:>10}".format(*row) for row in self._table())
        return "\n".join([*rows, self.verdict, self.setting])

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        longest = max(self.plain.seconds, self.fused.seconds) or 1
        bars = (markup.bar(run.seconds / longest) for run in (self.plain, self.fused))
        table = markup.table(
            [*header, ""], ([*row, bar] for row, bar in zip(rows, bars, strict=True))
        )
        return markup.styled(
            markup.tag("h3", self.verdict), table, markup.tag("p.dim", self.setting)
        )


def _setting(interpret: bool) -> str:
    if interpret:
        return "Any kernel was interpreted on the CPU, so the times say nothing about a GPU."
    if gpu := targets.present():
        return f"On {gpu.name}: time is the sum of the kernels' and copies', from a cold L2."
    return f"On {jax.default_backend()} there are no kernels, so XLA ran both versions."


@plain_jit()
def benchmark(
    fn: Function,
    *args: PyTree,
    backend: str = "auto",
    interpret: bool = False,
    rounds: int = 9,
    measure: bool | None = None,
    donate_argnums: int | Sequence[int] = (),
    **kwargs: PyTree,
) -> Benchmark:
    """Times `fn(*args, **kwargs)` with and without `fuse`, and warns if the results disagree.

    The caller's arrays and NNX objects stay as they are.

    Args:
        args, kwargs: real arrays and NNX objects, in any pytrees.
        backend, interpret, measure: as for `fuse`.
        donate_argnums: as for `jax.jit`. If `fn` is jitted, what it donates is donated too.
        rounds: the versions take turns this many times, and each reports its median.
    """
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds must be a positive integer, not {rounds!r}.")
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    subject = Subject(fn, args, kwargs, donated)
    fused = fuse(subject.flat, backend=backend, interpret=interpret, measure=measure)
    versions = {"plain": subject.flat, "fused": fused}
    compiled = {name: subject.lower(version).compile() for name, version in versions.items()}
    difference, agrees = subject.compare(compiled["fused"], compiled["plain"])
    if not agrees:
        message = f"The fused result differs from that of jax.jit by {difference:.2g} of its norm."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    calls = {name: subject.stepper(program) for name, program in compiled.items()}
    timings, walls = stopwatch.measure(calls, rounds), stopwatch.wall_clock(calls, rounds)
    runs = {}
    for name, timing in timings.items():
        temp = getattr(compiled[name].memory_analysis(), "temp_size_in_bytes", 0)
        runs[name] = Run(timing.seconds, temp, timing.kernels, walls[name])
    return Benchmark(runs["plain"], runs["fused"], difference, agrees, _setting(interpret))
