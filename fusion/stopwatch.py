"""Times compiled programs: by their kernels, by the wall clock, or queued on the device."""

from __future__ import annotations

import dataclasses
import functools
import math
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fusion import compat, targets

_FLUSH_BYTES = 128 << 20  # More than any L2.
_BURST_SECONDS, _LONGEST_BURST = 0.03, 500
# A queue of calls is long beside the GPU's tick of a microsecond, and short beside the two
# milliseconds after which another process may get the GPU.
_QUEUE_SECONDS, _LONGEST_QUEUE = 2.5e-4, 16
_LONGEST_WAIT = 0.02  # Seconds.
_HOST_BURST = 64  # Calls.
_FEWEST_ROUNDS, _MOST_ROUNDS, _STEADY = 5, 25, 1.01
# Long calls average out their own noise, and each repeat delays the user's first call.
_ENOUGH_SECONDS, _FEWEST_LONG_ROUNDS = 0.25, 3


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median seconds of one call, and on a GPU those of each of its kernels."""

    seconds: float
    kernels: tuple[tuple[str, float], ...] = ()


def _kernels(calls: Sequence[Callable[[], object]]) -> list[tuple[str, float]]:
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
def _flush() -> tuple[Callable[[], object], list[str]]:
    """A call that empties L2, and the names of its kernels, which no other program has in a row."""
    filler = jnp.ones(_FLUSH_BYTES // 4, jnp.int32)
    largest, marker = jax.jit(jnp.max), jax.jit(jax.lax.clz)

    def call() -> object:
        return marker(largest(filler))

    if not (names := [name for name, _ in _kernels([call])]):
        raise RuntimeError("JAX's profiler saw no kernel. It needs CUPTI, as jax[cuda13] has.")
    return call, names


def _on_gpu(calls: Sequence[Callable[[], object]]) -> list[Timing]:
    flush, names = _flush()
    groups: list[list[tuple[str, float]]] = [[]]
    for kernel in _kernels([step for call in calls for step in (flush, call)]):
        groups[-1].append(kernel)
        if [name for name, _ in groups[-1][-len(names) :]] == names:
            del groups[-1][-len(names) :]
            groups.append([])
    return [Timing(sum(seconds for _, seconds in group), tuple(group)) for group in groups[1:]]


def _by_clock(call: Callable[[], object]) -> Timing:
    jax.block_until_ready(call())
    start = time.perf_counter()
    jax.block_until_ready(call())
    return Timing(time.perf_counter() - start)


def measure[K](calls: Mapping[K, Callable[[], object]], rounds: int = 5) -> dict[K, Timing]:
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


def _calls_in_a_burst(call: Callable[[], object]) -> int:
    """A few calls would not tell, as the wait for the last can take longer than all of them."""
    count = 1
    while True:
        wanted = min(round(_BURST_SECONDS / _burst(call, count)) + 1, _LONGEST_BURST)
        if wanted <= 2 * count:
            return wanted
        count = wanted


def wall_clock[K](calls: Mapping[K, Callable[[], object]], rounds: int = 5) -> dict[K, float]:
    """The seconds of each call, as the median of `rounds` bursts that take turns.

    It counts what a user's stopwatch does: launch gaps, the host's time and throttling.
    """
    counts = {name: _calls_in_a_burst(call) for name, call in calls.items()}
    bursts = [{name: _burst(calls[name], counts[name]) for name in calls} for _ in range(rounds)]
    return {name: statistics.median(burst[name] for burst in bursts) for name in calls}


@functools.cache
def _gpu_clock(device: jax.Device) -> Callable[[float], jax.Array]:
    """A call that holds up the GPU's queue for some seconds, and then reads the GPU's own clock."""

    @functools.cache
    def nanoseconds(bits: int) -> jax.Array:
        return jax.device_put(np.uint32((1 << bits) - 1), device)

    program = jax.jit(compat.wait_and_read_clock).lower(nanoseconds(0)).compile()
    return lambda seconds: program(nanoseconds(int(seconds * 1e9).bit_length()))


def prepare(device: jax.Device) -> None:
    """Compiles and loads what `queued` itself runs, so that it has only timing left to do."""
    if device.platform == "gpu":
        jax.block_until_ready(_gpu_clock(device)(0))


class _Queue:
    """Times calls that are queued while the GPU waits, and so never wait for the host.

    The GPU takes both readings, since a busy host can learn of a kernel's end a millisecond late.
    """

    def __init__(self, call: Callable[[], object], device: jax.Device) -> None:
        self._call, self._clock = call, _gpu_clock(device)
        self._count, self._host, self._best = 1, 2e-4, math.inf

    def sample(self) -> float:
        first = self._clock(min(1.5 * self._host * (self._count + 1), _LONGEST_WAIT))
        start = time.perf_counter()
        for _ in range(self._count):
            self._call()
        last = self._clock(0)
        self._host = (time.perf_counter() - start) / (self._count + 1)
        seconds = (int(last) - int(first)) % 2**32 / 1e9 / self._count
        self._best = min(self._best, seconds)
        self._count = min(math.ceil(_QUEUE_SECONDS / max(self._best, 1e-6)), _LONGEST_QUEUE)
        return seconds


def queued[K](
    calls: Mapping[K, Callable[[], object]], device: jax.Device, with_host: Collection[K] = ()
) -> dict[K, float]:
    """The device's seconds for each call, with the gaps between its kernels.

    It needs no profiler, so it works while one is running. Calls take turns until each one's best
    samples agree, since whatever else runs on the machine can only add time. Long ones stop early.

    Args:
        with_host: the calls that go by the wall clock, which also counts the host's launches.
    """

    def sampler(name: K) -> Callable[[], float]:
        if device.platform != "gpu":
            return functools.partial(_burst, calls[name], 1)
        if name in with_host:
            return functools.partial(_burst, calls[name], _HOST_BURST)
        return _Queue(calls[name], device).sample

    samplers = {name: sampler(name) for name in calls}
    samples: dict[K, list[float]] = {name: [] for name in calls}
    for done in range(1, _MOST_ROUNDS + 1):
        for name, sample in samplers.items():
            samples[name] = sorted([*samples[name], sample()])
        if done >= _FEWEST_ROUNDS and all(s[2] <= _STEADY * s[0] for s in samples.values()):
            break
        spent = done * sum(s[0] for s in samples.values())
        if done >= _FEWEST_LONG_ROUNDS and spent > _ENOUGH_SECONDS:
            break
    return {name: times[0] for name, times in samples.items()}


def _median(timings: Sequence[Timing]) -> Timing:
    middle = statistics.median_low(timing.seconds for timing in timings)
    return next(timing for timing in timings if timing.seconds == middle)
