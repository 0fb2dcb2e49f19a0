"""What each reference workload should reach on an H100."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.pool import Record
from benchmarks.results import BASELINE

_FLOPS, _BANDWIDTH = 800e12, 3.0e12


class Goal(NamedTuple):
    """The speed-ups over `jax.jit` that pass, and that are aimed for."""

    passing: float
    target: float


GOALS = {
    "plain": Goal(0.98, 1.0),
    "plain_odd": Goal(2.5, 3.4),
    "bias_gelu": Goal(1.3, 1.55),
    "row_broadcast": Goal(2.05, 2.35),
    "adaln": Goal(1.6, 2.05),
    "joiner": Goal(1.55, 1.9),
    "gqa_scores": Goal(1.7, 2.05),
    "int8_decode": Goal(4.5, 5.0),
    "int4_decode": Goal(4.5, 7.0),
    "int4_batch": Goal(1.5, 2.0),
    "fp8_block_decode": Goal(3.0, 4.5),
    "swiglu": Goal(1.15, 1.22),
    "qkv_rope": Goal(1.05, 1.13),
    "edge_mlp": Goal(1.25, 1.7),
    "mlp_grad": Goal(1.12, 1.22),
    "ragged": Goal(24, 28),
    "moe": Goal(38, 48),
    "moe_grad": Goal(38, 50),
    "lm_head": Goal(1.5, 1.73),
    "nearest": Goal(5.5, 6.4),
}


def floor(record: Record) -> float | None:
    """The seconds that an H100 needs for a row's products, or for its arguments and results."""
    moved = record.get("contenders", {}).get(BASELINE, {}).get("moved_bytes")
    return max(record["flops"] / _FLOPS, moved / _BANDWIDTH) if moved else None
