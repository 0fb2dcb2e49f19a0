"""Cuts of an array at static places."""

from fusion.splits.functions import (
    dsplit,
    hsplit,
    split,
    split_with_sizes,
    split_with_sizes_copy,
    tensor_split,
    vsplit,
)

__all__ = [
    "dsplit",
    "hsplit",
    "split",
    "split_with_sizes",
    "split_with_sizes_copy",
    "tensor_split",
    "vsplit",
]
