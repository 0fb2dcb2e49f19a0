"""Times the first call of workloads under `jax.jit`, and under `fuse` with a cold and a warm cache.

Each is taken in a new process, with no compilation cache. A warm call waits for the cold one, and
all else runs side by side, unless `--jobs 1`.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import jax

import fusion
from benchmarks.workloads.catalogue import ALL, DONATED

# The most that `fuse` may take: this many times `jax.jit`'s seconds, plus so many.
_LIMITS = {"cold": (1.5, 5), "warm": (1.2, 3)}


def _one(name: str, size: str, fused: bool) -> float:
    workload = ALL[name]
    args = jax.block_until_ready(workload.args(size))
    start = time.perf_counter()
    fn = fusion.fuse(workload.fn) if fused else workload.fn
    jax.block_until_ready(jax.jit(fn, donate_argnums=DONATED.get(name, ()))(*args))
    return time.perf_counter() - start


def _in_new_process(name: str, size: str, version: str, cache: str) -> float:
    command = [
        sys.executable,
        "-m",
        "benchmarks.first_call",
        name,
        "--size",
        size,
        "--only",
        version,
    ]
    settings = {"FUSION_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment = os.environ | settings | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return float(subprocess.check_output(command, env=environment, text=True))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("names", nargs="+", choices=ALL, metavar="workload")
    parser.add_argument("--size", choices=["full", "small"], default="full")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    parser.add_argument("--only", choices=["jit", "fuse"], help="print one time, from this process")
    options = parser.parse_args(argv)
    if options.only:
        print(_one(options.names[0], options.size, options.only == "fuse"))
        return 0

    def take(name: str, versions: Sequence[str]) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            return [_in_new_process(name, options.size, version, cache) for version in versions]

    is_late = False
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as threads:
        tasks = {
            name: (threads.submit(take, name, ["jit"]), threads.submit(take, name, ["fuse"] * 2))
            for name in options.names
        }
        for name, (plain, fused) in tasks.items():
            (jit,), parts = plain.result(), []
            for (state, (factor, extra)), ours in zip(_LIMITS.items(), fused.result(), strict=True):
                limit = factor * jit + extra
                is_late |= ours > limit
                parts.append(f"{state} {ours:.1f} s ({'OVER ' * (ours > limit)}limit {limit:.1f})")
            print(f"{name:<16}jax.jit {jit:.1f} s  {'  '.join(parts)}", flush=True)
    return int(is_late)


if __name__ == "__main__":
    sys.exit(main())
