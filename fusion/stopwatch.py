"""Times compiled programs: by their kernels on a GPU, and by the clock elsewhere."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusion import targets

_FLUSH_BYTES = 128 << 20  # More than any L2.


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median seconds of one call, and on a GPU those of each of its kernels."""

    seconds: float
    kernels: tuple[tuple[str, float], ...] = ()


class _Sequence:
    """Calls in a row. Mosaic's profiler would `jit` anything that lacks `trace` and `lower`."""

    trace = lower = staticmethod(lambda *args, **kwargs: None)

    def __init__(self, calls: Sequence[Callable[[], Any]]) -> None:
        self._calls, self._warm = calls, False

    def __call__(self) -> None:
        # The profiler's first call is its warm-up, for which once each is enough.
        for call in self._calls if self._warm else dict.fromkeys(self._calls):
            jax.block_until_ready(call())
        self._warm = True


def _kernels(calls: Sequence[Callable[[], Any]]) -> list[tuple[str, float]]:
    from jax.experimental.mosaic.gpu import profiler

    _, kernels = profiler.Cupti(finalize=False).measure(_Sequence(calls), aggregate=False)()
    return [(name, milliseconds / 1e3) for name, milliseconds in kernels or ()]


@functools.cache
def _flush() -> tuple[Callable[[], Any], list[str]]:
    """A call that empties L2, and the names of its kernels, which no other program has in a row."""
    filler = jnp.ones(_FLUSH_BYTES // 4, jnp.int32)
    largest, marker = jax.jit(jnp.max), jax.jit(jax.lax.clz)

    def call() -> Any:
        return marker(largest(filler))

    return call, [name for name, _ in _kernels([call])]


def _on_gpu(calls: Sequence[Callable[[], Any]]) -> list[Timing]:
    flush, names = _flush()
    groups: list[list[tuple[str, float]]] = [[]]
    for kernel in _kernels([step for call in calls for step in (flush, call)]):
        groups[-1].append(kernel)
        if [name for name, _ in groups[-1][-len(names) :]] == names:
            del groups[-1][-len(names) :]
            groups.append([])
    return [Timing(sum(seconds for _, seconds in group), tuple(group)) for group in groups[1:]]


def _by_clock(call: Callable[[], Any]) -> Timing:
    jax.block_until_ready(call())
    start = time.perf_counter()
    jax.block_until_ready(call())
    return Timing(time.perf_counter() - start)


def measure[K](calls: Mapping[K, Callable[[], Any]], rounds: int = 5) -> dict[K, Timing]:
    """The median of `rounds` for each call. Calls take turns, as a GPU's clock drifts with load.

    On a GPU, a call's time is the sum of its kernels' times, and it starts with a cold L2.
    """
    turns = list(calls.values()) * rounds
    timings = _on_gpu(turns) if targets.present() else list(map(_by_clock, turns))
    if len(timings) != len(turns):
        raise RuntimeError(f"The profiler saw {len(timings)} calls, where {len(turns)} were made.")
    return {name: _median(timings[i :: len(calls)]) for i, name in enumerate(calls)}


def _median(timings: Sequence[Timing]) -> Timing:
    middle = statistics.median_low(timing.seconds for timing in timings)
    return next(timing for timing in timings if timing.seconds == middle)
