"""Runs each matrix product of a JAX function, with the work around it, as one GPU kernel."""

from fusion import _shadowing  # noqa: F401  # Must run before anything imports `analysis`.

# isort: split
from fusion import _released  # noqa: F401
from fusion.api import fuse
from fusion.hook.switch import disable, enable
from fusion.options import KernelBuildWarning, NotFusedError
from fusion.plan.tuning_cache import TuningCacheWarning
from fusion.ragged.array import Ragged
from fusion.ragged.partitions import as_nested, combine, partition
from fusion.report.explaining import Report, explain
from fusion.splits.functions import (
    dsplit,
    hsplit,
    split,
    split_with_sizes,
    split_with_sizes_copy,
    tensor_split,
    vsplit,
)
from fusion.tuning.benchmarking import benchmark
from fusion.tuning.tuner import autotune

__all__ = [
    "KernelBuildWarning",
    "NotFusedError",
    "Ragged",
    "Report",
    "TuningCacheWarning",
    "as_nested",
    "autotune",
    "benchmark",
    "combine",
    "disable",
    "dsplit",
    "enable",
    "explain",
    "fuse",
    "hsplit",
    "partition",
    "split",
    "split_with_sizes",
    "split_with_sizes_copy",
    "tensor_split",
    "vsplit",
]
