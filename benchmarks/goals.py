"""What each reference workload should reach on an H100."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks import results
from benchmarks.pool import Record
from benchmarks.results import BASELINE, CUDNN, OURS
from benchmarks.workloads.catalogue import SUBJECTS

_FLOPS, _BANDWIDTH = 800e12, 3.0e12
_WORKSPACE_MIB = 32  # What cuBLAS takes, if XLA runs a product.
_REGRESSION = 1.05


class Goal(NamedTuple):
    """For one of the first twenty, which go by kernel time.

    Attributes:
        passing, target: speed-ups over `jax.jit`.
        released_us: the time of release 0.1, which may not be exceeded by more than 5%.
        aimed_us: a shorter time to aim for.
    """

    passing: float
    target: float
    temp_mib: int
    released_us: int
    aimed_us: int | None = None


class Mark(NamedTuple):
    """For any other workload, which goes by the wall clock.

    Attributes:
        passing, target: speed-ups over the contender `over`.
        by_kernels: it can get shorter than the host's 45 µs for a call, so it goes by kernel time.
    """

    passing: float
    target: float
    temp_mib: int
    over: str = BASELINE
    by_kernels: bool = False


GOALS = {
    "plain": Goal(0.98, 1.0, 32, 344),
    "plain_odd": Goal(2.5, 3.4, 96, 77, 66),
    "bias_gelu": Goal(1.3, 1.55, 1, 220),
    "row_broadcast": Goal(2.05, 2.35, 1, 126),
    "adaln": Goal(1.6, 2.05, 1, 144, 130),
    "joiner": Goal(1.55, 1.9, 1, 396),
    "gqa_scores": Goal(1.7, 2.05, 1, 99),
    "int8_decode": Goal(4.5, 5.0, 16, 84),
    "int4_decode": Goal(4.5, 7.0, 16, 49),
    "int4_batch": Goal(1.5, 2.0, 64, 178, 168),
    "fp8_block_decode": Goal(3.0, 4.5, 16, 58, 50),
    "swiglu": Goal(1.15, 1.22, 1, 258),
    "qkv_rope": Goal(1.05, 1.13, 1, 546),
    "edge_mlp": Goal(1.25, 1.7, 8, 750, 710),
    "mlp_grad": Goal(1.12, 1.22, 353, 1243, 1190),
    "ragged": Goal(24, 28, 1, 306, 285),
    "moe": Goal(38, 48, 256, 587, 510),
    "moe_grad": Goal(38, 50, 768, 1866, 1550),
    "lm_head": Goal(1.5, 1.73, 96, 2833),
    "nearest": Goal(5.5, 6.4, 40, 447, 400),
}

MARKS = {
    "causal_attention": Mark(0.95, 1.08, 16, over=CUDNN),
    "vision_attention": Mark(1.0, 1.3, 16, over=CUDNN),
    "window_attention": Mark(26.0, 36.0, 16),
    "packed_attention": Mark(28.0, 38.0, 16),
    "pair_attention": Mark(6.0, 8.5, 16),
    "decode_attention": Mark(4.8, 5.5, 16),
    "kernel_matvec": Mark(7.0, 12.0, 16),
    "narrow_mlp": Mark(3.0, 4.0, 1),
    "lora": Mark(1.3, 1.42, 2),
    "causal_attention_grad": Mark(0.88, 1.05, 300, over=CUDNN),
    "packed_attention_grad": Mark(18.0, 25.0, 200),
    "cross_entropy_grad": Mark(1.9, 2.2, 2048),
    "sinkhorn_grad": Mark(4.0, 7.0, 160),
    "retrieve": Mark(7.0, 10.0, 128),
    "message_sum": Mark(2.3, 3.2, 64),
    "post_norm": Mark(1.7, 2.1, 1),
    "cache_write": Mark(1.05, 1.25, 1, by_kernels=True),
    "adam_update": Mark(1.25, 1.55, 1),
    "thin_gelu": Mark(1.0, 1.12, 16, by_kernels=True),
    "film_f32": Mark(1.8, 2.4, 1),
    "interleaved_glu": Mark(1.3, 1.55, 1),
    "int4_zero_point": Mark(4.5, 7.0, 16, by_kernels=True),
    "norm_linear": Mark(1.4, 1.7, 1),
    "fisher_diagonal": Mark(1.0, 2.0, 40),
    "example_grad_norms": Mark(1.7, 2.3, 520),
    "quadratic_forms": Mark(3.0, 6.0, 200),
    "weighted_bags": Mark(2.2, 2.8, 16),
    "gathered_matvec": Mark(6.0, 40.0, 16, by_kernels=True),
    "one_hot_lookup": Mark(20.0, 80.0, 1, by_kernels=True),
    "product_diagonal": Mark(5.0, 15.0, 1, by_kernels=True),
    "kernel_by_differences": Mark(4.0, 8.0, 16),
    "prefill": Mark(1.0, 1.08, 210, over=CUDNN),
    "decode": Mark(1.0, 1.15, 16, over=CUDNN),
    "decoder_train": Mark(1.0, 1.12, 3800, over=CUDNN),
    "lora_train": Mark(1.1, 1.3, 1810, over=CUDNN),
    "vision_train": Mark(1.15, 1.3, 1260, over=CUDNN),
    "f32_train": Mark(1.9, 2.4, 6000),
    "pair_stack": Mark(2.3, 3.2, 600),
}


def floor(record: Record) -> float | None:
    """The seconds that an H100 needs for a row's products, or for its arguments and results."""
    moved = record.get("contenders", {}).get(BASELINE, {}).get("moved_bytes")
    return max(record["flops"] / _FLOPS, moved / _BANDWIDTH) if moved else None


def marked_speedup(record: Record) -> float | None:
    """The speed-up of `fuse` that a row's mark is about."""
    mark = MARKS[record["name"]]
    return results.speedup(record, mark.over, "seconds" if mark.by_kernels else "wall_seconds")


def reached(speedup: float | None, goal: Goal | Mark) -> str | None:
    if speedup is None:
        return None
    return "neither" if speedup < goal.passing else "target" if speedup >= goal.target else "pass"


def of(record: Record) -> Goal | Mark | None:
    if record["section"] not in SUBJECTS:
        return None
    return GOALS.get(record["name"]) or MARKS[record["name"]]


def breaches(record: Record) -> list[str]:
    """The limits that `fuse` broke in a row, other than its pass mark."""
    found = ["SLOWER THAN jax.jit"] * results.is_slower(record)
    goal, ours = of(record), record.get("contenders", {}).get(OURS, {})
    workspace = _WORKSPACE_MIB * ours.get("calls_cublas", False)
    if goal and ours.get("temp_bytes", 0) / 2**20 > goal.temp_mib + workspace:
        found.append(f"TEMP OVER {goal.temp_mib} MiB")
    if isinstance(goal, Goal) and ours.get("seconds", 0) * 1e6 > _REGRESSION * goal.released_us:
        found.append(f"SLOWER THAN {goal.released_us} µs")
    return found
