"""What a compiled program sends between devices."""

from __future__ import annotations

import collections
import math
import re

import jax

# An asynchronous collective's result is that of the instruction that ends it.
_COLLECTIVE = re.compile(
    r" = (\(.*?\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    r"|collective-broadcast|ragged-all-to-all)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def collective_bytes(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """For each kind of collective, the bytes of its results on one device. A loop counts once."""
    return bytes_in(compiled.as_text() or "")


def bytes_in(hlo: str) -> collections.Counter[str]:
    """`collective_bytes`, from the text of a partitioned module."""
    moved = collections.Counter[str]()
    for result, kind in _COLLECTIVE.findall(hlo):
        for bits, shape in _ARRAY.findall(result):
            moved[kind] += math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
    return moved
