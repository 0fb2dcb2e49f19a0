"""Compiles, checks and times a workload under `torch.compile`.

These tasks have processes of their own, since two profilers cannot share CUPTI in one.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import contest, memory
from benchmarks.cases import Case, Task
from benchmarks.pool import Record
from benchmarks.workloads import WORKLOADS
from fusion import oracle, targets


def _to_jax(tensor: Any, dtype: Any) -> jax.Array:
    import torch

    raw = tensor.detach().contiguous().view(torch.uint8).cpu().numpy()
    return jnp.asarray(raw.view(dtype))


def prepare(task: Task) -> Callable[[], Record]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Every core has a worker already.
    import torch  # Optional, and slow to import.

    from benchmarks.pytorch import stopwatch, workloads

    device = "cuda" if targets.present() else "cpu"
    workload = WORKLOADS[task.name]
    args = workload.args(task.size)
    call = workloads.bind(task.name, jax.device_get(args), device, task.torch_mode)
    lowered = jax.jit(workload.fn).lower(*args)
    del args
    start = time.perf_counter()
    call()
    compile_seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    # The reference is not timed, and tuning it would take both time and memory.
    reference = contest.compile_under(lowered, {"xla_gpu_autotune_level": 0}) or lowered.compile()
    contest.compile_comparison(reference.out_info)
    memory.give_back()

    def measure() -> Record:
        expected = jax.tree.leaves(reference(*workload.args(task.size)))
        pairs = zip(jax.tree.leaves(call()), expected, strict=True)
        result = [_to_jax(got, want.dtype) for got, want in pairs]
        entry = {
            "compile_seconds": compile_seconds,
            "difference": oracle.relative_difference(result, expected),
            **stopwatch.measure(call, device, task.rounds),
        }
        torch.cuda.empty_cache()
        del expected, result
        memory.give_back()
        versions = f'PyTorch {torch.__version__}, `mode="{task.torch_mode}"`'
        return {
            "environment": f"{contest.environment(task)}, {versions}",
            "tolerance": Case.tolerance,
            "contenders": {"torch": entry},
        }

    return measure
