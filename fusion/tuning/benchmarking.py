"""`benchmark`: a user's function under `jax.jit`, with and without `fuse`."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from fusion import stopwatch, targets
from fusion.api import fuse
from fusion.options import plain_jit
from fusion.report import markup
from fusion.report.spelling import spell_bytes, spell_seconds
from fusion.tuning import comparison


@dataclasses.dataclass(frozen=True)
class Run:
    """One version's median time, its temporary memory, and on a GPU each of its kernels' times."""

    seconds: float
    temp_bytes: int
    kernels: tuple[tuple[str, float], ...]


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
    def verdict(self) -> str:
        agreement = "The results agree" if self.agrees else "THE RESULTS DISAGREE"
        difference = f"relative difference {self.difference:.2g}"
        return f"{self.speedup:.3g}x the speed of jax.jit. {agreement} ({difference})."

    def _table(self) -> list[list[str]]:
        runs = {"jax.jit": self.plain, "fused": self.fused}
        rows = (
            [
                name,
                spell_seconds(run.seconds),
                spell_bytes(run.temp_bytes),
                str(len(run.kernels) or "-"),
            ]
            for name, run in runs.items()
        )
        return [["", "time", "temp memory", "kernels"], *rows]

    def __repr__(self) -> str:
        rows = ("{:<8}{:>10}{:>14}{:>10}".format(*row) for row in self._table())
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
        return f"On {gpu.name}: the sum of the kernels' and copies' times, from a cold L2."
    return f"On {jax.default_backend()} there are no kernels, so XLA ran both versions."


@plain_jit()
def benchmark(
    fn: Callable[..., Any],
    *args: Any,
    backend: str = "auto",
    interpret: bool = False,
    rounds: int = 9,
) -> Benchmark:
    """Times `fn(*args)` with and without `fuse`, and warns if the results disagree.

    Args:
        args: real arrays, in any pytrees.
        backend, interpret: as for `fuse`.
        rounds: the versions take turns this many times, and each reports its median.
    """
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds must be a positive integer, not {rounds!r}.")
    flat, arrays = comparison.on_arrays(fn, args)
    versions = {"plain": flat, "fused": fuse(flat, backend=backend, interpret=interpret)}
    compiled = {name: jax.jit(f).lower(*arrays).compile() for name, f in versions.items()}
    calls = {name: functools.partial(program, *arrays) for name, program in compiled.items()}
    difference, agrees = comparison.compare(calls["fused"](), calls["plain"]())
    if not agrees:
        message = f"The fused result differs from that of jax.jit by {difference:.2g} of its norm."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    runs = {
        name: Run(
            t.seconds, getattr(compiled[name].memory_analysis(), "temp_size_in_bytes", 0), t.kernels
        )
        for name, t in stopwatch.measure(calls, rounds).items()
    }
    return Benchmark(runs["plain"], runs["fused"], difference, agrees, _setting(interpret))
