"""Times the analysis of an unrolled transformer's training step, at several depths. Needs no GPU.

    python -m benchmarks.analysis_time [--layers 32 320] [--profile]

Times are of this process's CPU, so other work on the machine hardly changes them. "plan" is all
that `fuse` adds before lowering: reading the jaxpr, growing fusions and choosing their kernels.
"""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import pstats
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import fusion
from analysis.program import tracing as tracer
from fusion.options import Options
from fusion.plan.planner import make_plan
from fusion.targets import Target
from pallas_kernels.device import H100

BATCH, LENGTH, HEADS, WIDTH = 8, 1024, 16, 2048


def _normalised(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _layer(x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
    qkv = jnp.split(_normalised(x) @ w["qkv"], 3, axis=-1)
    q, k, v = (part.reshape(BATCH, LENGTH, HEADS, -1) for part in qkv)
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
    x += jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["out"]
    gate, up = jnp.split(_normalised(x) @ w["up"], 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ w["down"]


def train_step(layers: list[dict[str, jax.Array]], x: jax.Array) -> Any:
    def loss_of(layers: list[dict[str, jax.Array]]) -> jax.Array:
        y = x
        for weights in layers:
            y = _layer(y, weights)
        return jnp.mean(jnp.square(y.astype(jnp.float32)))

    loss, grads = jax.value_and_grad(loss_of)(layers)
    return loss, jax.tree.map(lambda w, g: w - 1e-3 * g, layers, grads)


def arguments(depth: int) -> tuple[Any, ...]:
    widths = {"qkv": (1, 3), "out": (1, 1), "up": (1, 8), "down": (4, 1)}
    weights = {
        name: jax.ShapeDtypeStruct((k * WIDTH, n * WIDTH), jnp.bfloat16)
        for name, (k, n) in widths.items()
    }
    return [weights] * depth, jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), jnp.bfloat16)


def _timed[T](fn: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    start = time.process_time()
    return fn(*args, **kwargs), time.process_time() - start


def measure(depth: int, backend: str, lower: bool, profile: bool) -> dict[str, float]:
    jaxpr, tracing = _timed(tracer.trace, train_step, arguments(depth))
    decisions: dict[Any, Any] = {}
    profiler = cProfile.Profile()
    with profiler if profile else contextlib.nullcontext():
        plan, planning = _timed(make_plan, jaxpr, Options(backend), Target(H100), decisions)
    if profile:
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(45)
    row = {
        "layers": depth,
        "equations": len(jaxpr.eqns),
        "fused": len(plan.fused),
        "declined": len(plan.declined),
        "analysed": len(decisions),
        "kernels": len({fused.decision for fused in plan.fused}),
        "trace s": tracing,
        "plan s": planning,
    }
    if lower:
        steps = {"jit": train_step, "fuse": fusion.fuse(train_step, backend=backend)}
        for name, step in steps.items():
            traced = jax.jit(step).trace(*arguments(depth))
            _, row[f"lower {name} s"] = _timed(traced.lower, lowering_platforms=("cuda",))
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--backend", choices=["auto", "mosaic", "triton"], default="auto")
    parser.add_argument("--lower", action="store_true", help="also time lowering for a GPU")
    parser.add_argument("--profile", action="store_true", help="show where planning's time goes")
    options = parser.parse_args(argv)
    for place, depth in enumerate(options.layers):
        row = measure(depth, options.backend, options.lower, options.profile)
        if place == 0:
            print(*(f"{name:>12}" for name in row))
        print(*(f"{round(value, 2):>12}" for value in row.values()), flush=True)


if __name__ == "__main__":
    main()
