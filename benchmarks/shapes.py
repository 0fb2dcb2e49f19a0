"""The workloads at other sizes: tiny, thin, large and unaligned."""

from __future__ import annotations

import random
from collections.abc import Callable

from benchmarks.workloads import WORKLOADS, Draw

# Sizes that Mosaic's fast paths take whole, and that a CPU interprets quickly.
ALIGNED: dict[str, tuple[int, ...]] = {
    "plain": (256, 192, 256),
    "plain_odd": (136, 200, 264),
    "bias_gelu": (256, 128, 256),
    "row_broadcast": (256, 256, 128),
    "adaln": (2, 128, 192),
    "joiner": (2, 2, 128, 128, 128),
    "gqa_scores": (2, 16, 2, 256, 128),
    "int8_decode": (16, 256, 256),
    "int4_decode": (16, 384, 256),
    "int4_batch": (128, 256, 256),
    "fp8_block_decode": (32, 256, 256),
    "swiglu": (128, 128, 512),
    "qkv_rope": (1, 128, 256, 128),
    "edge_mlp": (40, 256, 128),
    "mlp_grad": (128, 128, 128),
    "ragged": (384, 4, 128, 128),
    "moe": (96, 2, 4, 128, 128),
    "moe_grad": (96, 2, 4, 128, 128),
    "lm_head": (128, 128, 512),
    "nearest": (256, 128, 384),
}


def arguments(name: str, sizes: tuple[int, ...]) -> tuple[object, ...]:
    return tuple(WORKLOADS[name].make(Draw(0), *sizes))


def case(text: str) -> tuple[Callable[..., object], tuple[object, ...]]:
    """The function and arguments of `NAME`, at full size, or of `NAME:SIZE,SIZE,...`."""
    name, _, sizes = text.partition(":")
    if name not in WORKLOADS:
        raise ValueError(f"There is no workload {name!r}. There are: {', '.join(WORKLOADS)}.")
    extents = tuple(map(int, sizes.split(","))) if sizes else WORKLOADS[name].full
    return WORKLOADS[name].fn, arguments(name, extents)


def _sizes(name: str, rng: random.Random) -> tuple[int, ...]:
    def size(lo: int, hi: int, multiple: int = 0) -> int:
        """Evenly spread in the logarithm. One in eight is not aligned."""
        value = round(2 ** rng.uniform(lo, hi))
        unit = multiple or rng.choice((1, 8, 64, 64, 128, 128, 128, 128))
        return value if value < unit and not multiple and value < 32 else -(-value // unit) * unit

    m, k, n = size(0, 15), size(6, 13), size(6, 14)
    match name:
        case "adaln":
            return size(0, 5, 1), size(5, 12), size(7, 12)
        case "joiner":
            return size(0, 3, 1), size(4, 9), size(3, 7), size(7, 10), size(6, 11)
        case "gqa_scores":
            groups = rng.choice((1, 2, 8))
            return (
                size(0, 6, 1),
                groups * rng.choice((2, 4, 8)),
                groups,
                size(7, 13),
                rng.choice((64, 128)),
            )
        case "int8_decode" | "int4_decode" | "fp8_block_decode":
            return size(0, 11), size(9, 14, 128), size(9, 15, 128)
        case "swiglu":
            return m, k, 2 * n
        case "qkv_rope":
            return size(0, 3, 1), size(5, 12), size(8, 12, 128), rng.choice((64, 128))
        case "edge_mlp":
            return size(8, 16), size(10, 18), size(6, 9)
        case "ragged":
            return size(6, 14), size(2, 7, 1), size(7, 11), size(7, 11)
        case "lm_head" | "nearest":
            return size(4, 15), size(6, 11), size(8, 16)
    return m, k, n


def sample(count: int, seed: int) -> list[str]:
    """Names of `count` cases, from each family of one product in turn."""
    rng = random.Random(seed)
    names = [
        n for n in WORKLOADS if n not in ("plain_odd", "int4_batch", "mlp_grad", "moe", "moe_grad")
    ]
    found: list[str] = []
    while len(found) < count:
        name = names[len(found) % len(names)]
        sizes = _sizes(name, rng)
        if WORKLOADS[name].flops_of(*sizes) < 3e11 and (
            name not in ("lm_head", "nearest") or sizes[0] * sizes[2] < 2**28
        ):
            found.append(f"{name}:{','.join(map(str, sizes))}")
    return found
