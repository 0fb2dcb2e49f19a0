"""Times a PyTorch program the way `fusion.stopwatch` times a JAX one."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from benchmarks.pool import Record

_FLUSH_BYTES = 128 << 20


def _on_gpu(call: Callable[[], object]) -> Record:
    flush = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    call()
    flush.max()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [
        (event.name[:120], event.time_range.elapsed_us() / 1e6)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    return {"seconds": sum(seconds for _, seconds in kernels), "kernels": kernels}


def _on_cpu(call: Callable[[], object]) -> Record:
    start = time.perf_counter()
    call()
    return {"seconds": time.perf_counter() - start, "kernels": []}


def measure(call: Callable[[], object], device: str, rounds: int) -> Record:
    """The median of `rounds`. A round in which the profiler lost kernels does not count."""
    samples = [(_on_gpu if device == "cuda" else _on_cpu)(call) for _ in range(rounds)]
    most = max(len(sample["kernels"]) for sample in samples)
    if device == "cuda" and not most:
        raise RuntimeError("torch.profiler saw no kernel.")
    whole = sorted((s for s in samples if len(s["kernels"]) == most), key=lambda s: s["seconds"])
    return whole[(len(whole) - 1) // 2]
