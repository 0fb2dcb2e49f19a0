"""Runs each matrix product of a JAX function, with the work around it, as one GPU kernel."""

from fusion import _shadowing  # noqa: F401  # Must run before anything imports `analysis`.

# isort: split
from fusion.partitions import as_nested, combine, partition
from fusion.ragged import Ragged
from fusion.splits import (
    dsplit,
    hsplit,
    split,
    split_with_sizes,
    split_with_sizes_copy,
    tensor_split,
    vsplit,
)

__all__ = [
    "Ragged",
    "as_nested",
    "combine",
    "dsplit",
    "hsplit",
    "partition",
    "split",
    "split_with_sizes",
    "split_with_sizes_copy",
    "tensor_split",
    "vsplit",
]
