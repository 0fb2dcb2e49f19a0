"""Runs each matrix product of a JAX function, with the work around it, as one GPU kernel."""

from fusion import _shadowing  # noqa: F401  # Must run before anything imports `analysis`.

# isort: split
from fusion.api import fuse
from fusion.benchmarking import benchmark
from fusion.options import KernelBuildWarning, NotFusedError
from fusion.partitions import as_nested, combine, partition
from fusion.ragged import Ragged
from fusion.report import Report, explain
from fusion.splits import (
    dsplit,
    hsplit,
    split,
    split_with_sizes,
    split_with_sizes_copy,
    tensor_split,
    vsplit,
)
from fusion.tuning import autotune
from fusion.tuning_cache import TuningCacheWarning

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
    "dsplit",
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
