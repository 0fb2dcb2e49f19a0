"""Times compiled programs: by their kernels, by the wall clock, or queued on the device."""

from __future__ import annotations

import dataclasses
import functools
import math
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion import compat, targets

_FLUSH_BYTES = 128 << 20  # More than any L2.
_BURST_SECONDS, _LONGEST_BURST = 0.03, 500
# A queue of calls lasts about this long, so that the host's reaction time is under 1% of it.
_QUEUE_SECONDS = 2e-3
_IN_FLIGHT = 24  # JAX makes the host wait when more programs than about this are on their way.
_FEWEST_ROUNDS, _MOST_ROUNDS, _STEADY = 4, 12, 1.02


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median seconds of one call, and on a GPU those of each of its kernels."""

    seconds: float
    kernels: tuple[tuple[str, float], ...] = ()


def _kernels(calls: Sequence[Callable[[], Any]]) -> list[tuple[str, float]]:
    """What the GPU ran for `calls`, in order and with its seconds: kernels, copies and fills."""
    for call in dict.fromkeys(calls):
        jax.block_until_ready(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for call in calls:
                jax.block_until_ready(call())
        compat.forget_dropped_records()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    gpus = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
    streams = (line for plane in gpus for line in plane.lines if line.name.startswith("Stream"))
    events = sorted((e for line in streams for e in line.events), key=lambda e: e.start_ns)
    return [(event.name, event.duration_ns / 1e9) for event in events]


@functools.cache
def _flush() -> tuple[Callable[[], Any], list[str]]:
    """A call that empties L2, and the names of its kernels, which no other program has in a row."""
    filler = jnp.ones(_FLUSH_BYTES // 4, jnp.int32)
    largest, marker = jax.jit(jnp.max), jax.jit(jax.lax.clz)

    def call() -> Any:
        return marker(largest(filler))

    if not (names := [name for name, _ in _kernels([call])]):
        raise RuntimeError("JAX's profiler saw no kernel. It needs CUPTI, as jax[cuda13] has.")
    return call, names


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

    On a GPU, a call's time is the sum of its kernels' and copies', and it starts with a cold L2.
    """
    turns = list(calls.values()) * rounds
    timings = _on_gpu(turns) if targets.present() else list(map(_by_clock, turns))
    if len(timings) != len(turns):
        raise RuntimeError(f"The profiler saw {len(timings)} calls, where {len(turns)} were made.")
    return {name: _median(timings[i :: len(calls)]) for i, name in enumerate(calls)}


def _burst(call: Callable[[], object], count: int) -> float:
    """The seconds for each of `count` calls, made back to back."""
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


def wall_clock[K](calls: Mapping[K, Callable[[], object]], rounds: int = 5) -> dict[K, float]:
    """The seconds of each call, as the median of `rounds` bursts that take turns.

    It counts what a user's stopwatch does: launch gaps, the host's time and throttling.
    """
    counts = {}
    for name, call in calls.items():
        first = _burst(call, 1)
        counts[name] = min(round(_BURST_SECONDS / first) + 1, _LONGEST_BURST)
    bursts = [{name: _burst(calls[name], counts[name]) for name in calls} for _ in range(rounds)]
    return {name: statistics.median(burst[name] for burst in bursts) for name in calls}


@functools.cache
def _blocker(device: jax.Device) -> tuple[Callable[[], jax.Array], float]:
    """A call that keeps a GPU busy without using its memory, and the seconds that it takes."""

    def spin(seed: jax.Array) -> jax.Array:
        rows, columns = (jax.lax.broadcasted_iota("uint32", (1 << 16,) * 2, i) for i in (0, 1))
        return jnp.max((rows * seed ^ columns) * seed)

    call = functools.partial(jax.jit(spin), jax.device_put(np.uint32(0x9E3779B1), device))
    return call, min(_burst(call, 1) for _ in range(3))


class _Queue:
    """Times calls that wait in the GPU's queue behind a blocker, and so never wait for the host."""

    def __init__(self, call: Callable[[], object], device: jax.Device) -> None:
        self._call, (self._blocker, self._blocked) = call, _blocker(device)
        start = time.perf_counter()
        result = call()
        self._host = time.perf_counter() - start
        jax.block_until_ready(result)
        self._count = min(math.ceil(_QUEUE_SECONDS / (time.perf_counter() - start)), 16)

    def sample(self) -> float:
        while self._count > 1:
            blockers = math.ceil(2 * self._count * self._host / self._blocked)
            for _ in range(min(blockers, _IN_FLIGHT - self._count)):
                ahead = self._blocker()
            for _ in range(self._count - 1):
                self._call()
            last = self._call()
            if not ahead.is_ready():  # type: ignore[attr-defined]
                ahead.block_until_ready()
                start = time.perf_counter()
                jax.block_until_ready(last)
                return (time.perf_counter() - start) / self._count
            # The host fell behind, so the calls had begun: queue fewer, behind as long a wait.
            jax.block_until_ready(last)
            self._count, self._host = self._count // 2, self._host * 2
        return _burst(self._call, 2)


def queued[K](calls: Mapping[K, Callable[[], object]], device: jax.Device) -> dict[K, float]:
    """The device's seconds for each call, with the gaps between kernels but not the host's time.

    It needs no profiler, so it works while one is running. Calls take turns until each one's best
    samples agree, since whatever else runs on the device can only add time.
    """
    if device.platform == "gpu":
        samplers = {name: _Queue(call, device).sample for name, call in calls.items()}
    else:
        samplers = {name: functools.partial(_burst, call, 1) for name, call in calls.items()}
    samples: dict[K, list[float]] = {name: [] for name in calls}
    for done in range(1, _MOST_ROUNDS + 1):
        for name, sample in samplers.items():
            samples[name] = sorted([*samples[name], sample()])
        if done >= _FEWEST_ROUNDS and all(s[2] <= _STEADY * s[1] for s in samples.values()):
            break
    # The very best may be one in which the host saw the blocker end late.
    return {name: times[1] for name, times in samples.items()}


def _median(timings: Sequence[Timing]) -> Timing:
    middle = statistics.median_low(timing.seconds for timing in timings)
    return next(timing for timing in timings if timing.seconds == middle)
