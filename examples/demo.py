"""Fuses a broadcast into a matrix product, prints the plan, runs the kernel and checks it."""

import argparse
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import fusion
from fusion import oracle, stopwatch, targets

_TOLERANCE = 0.01  # Both sides round to bf16, whose steps are up to 2**-7 of a value.


def scaled_rows(x: jax.Array, row: jax.Array, w: jax.Array) -> jax.Array:
    """`row` goes [1,k] -> [1,m,k]. The kernel reads it with a stride of 0 along m."""
    return (x * jax.lax.broadcast_in_dim(row, x.shape, (0, 2))) @ w


def arguments(m: int, k: int, n: int) -> list[jax.Array]:
    shapes = [(1, m, k), (1, k), (k, n)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    pairs = zip(keys, shapes, strict=True)
    return [jax.random.normal(key, shape).astype(jnp.bfloat16) for key, shape in pairs]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["mosaic", "triton"], default="mosaic")
    backend = parser.parse_args(argv).backend

    gpu = targets.present()
    if gpu:
        print(f"Running on {gpu.name}.\n")
    else:
        print("No GPU found: the kernel is interpreted on the CPU, at a small size, untimed.\n")
    args = arguments(131072, 1024, 256) if gpu else arguments(256, 256, 128)
    print(fusion.explain(scaled_rows, *args, backend=backend), end="\n\n")

    plain = jax.jit(scaled_rows)
    fused = jax.jit(fusion.fuse(scaled_rows, backend=backend, interpret=not gpu, strict=True))
    difference = oracle.relative_difference(fused(*args), plain(*args))
    is_right = difference <= _TOLERANCE
    verdict = "matches" if is_right else "DOES NOT MATCH"
    print(f"The kernel's result {verdict} jax.jit's: the relative difference is {difference:.1e}.")

    if gpu:
        timings = stopwatch.measure({"xla": lambda: plain(*args), "ours": lambda: fused(*args)})
        xla, ours = timings["xla"].seconds * 1e6, timings["ours"].seconds * 1e6
        print(f"jax.jit takes {xla:.0f} µs and fuse {ours:.0f} µs: {xla / ours:.2f}x as fast.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
