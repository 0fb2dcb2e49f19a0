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

    def __init__(self, *calls: Callable[[], Any]) -> None:
        self._calls = calls

    def __call__(self) -> None:
        for call in self._calls:
            jax.block_until_ready(call())


def _kernels(*calls: Callable[[], Any]) -> list[tuple[str, float]]:
    from jax.experimental.mosaic.gpu import profiler

    _, kernels = profiler.Cupti(finalize=False).measure(_Sequence(*calls), aggregate=False)()
    return [(name, milliseconds / 1e3) for name, milliseconds in kernels or ()]


@functools.cache
def _flush() -> tuple[Callable[[], Any], int]:
    """A call that pushes everything out of L2, and how many kernels it has."""
    call = functools.partial(jax.jit(jnp.max), jnp.ones(_FLUSH_BYTES // 4))
    return call, len(_kernels(call))


def _once(call: Callable[[], Any]) -> Timing:
    if targets.present() is None:
        jax.block_until_ready(call())
        start = time.perf_counter()
        jax.block_until_ready(call())
        return Timing(time.perf_counter() - start)
    flush, count = _flush()
    kernels = tuple(_kernels(flush, call)[count:])
    return Timing(sum(seconds for _, seconds in kernels), kernels)


def measure[K](calls: Mapping[K, Callable[[], Any]], rounds: int = 5) -> dict[K, Timing]:
    """The median of `rounds` for each call. Calls take turns, as a GPU's clock drifts with its load.

    On a GPU, a call's time is the sum of its kernels' times, and it starts with a cold L2.
    """
    samples: dict[K, list[Timing]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_once(call))
    return {name: _median(timings) for name, timings in samples.items()}


def _median(timings: Sequence[Timing]) -> Timing:
    middle = statistics.median_low(timing.seconds for timing in timings)
    return next(timing for timing in timings if timing.seconds == middle)
