"""Pads an odd vocabulary in a section's products, once and for all pieces.

A product reads its operands at full speed only if their rows are a multiple of 16 bytes. With
50,257 words, each product of each piece would first copy the weight or the logits' cotangent.
Here the weight is padded before the loop, and the cotangent by the kernel that computes it.
"""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax import lax

from analysis.pieces.section import Section
from analysis.program.graph import Graph, Op, Value

_ALIGNED_WORDS = 8  # Sixteen bytes of the narrowest type that a cotangent has.
_PADDED_WORDS = 64  # A line of the cache, in that type.
FEWEST_WORDS = 16 * _PADDED_WORDS


def _padded(words: int, x: jax.Array) -> jax.Array:
    """Every axis of that size grows, so the axes that a product pairs stay equal."""
    ends = [(0, -size % _PADDED_WORDS if size == words else 0, 0) for size in x.shape]
    return lax.pad(x, np.zeros((), x.dtype), ends)


def _trimmed_product(product: Op, *operands: jax.Array) -> jax.Array:
    result = product.primitive.bind(*operands, **product.params)
    return result[tuple(map(slice, product.output.shape))]


def is_odd(section: Section) -> bool:
    """Whether the rows of the section's logits are unaligned, and long beside their padding."""
    words = section.width
    is_last = section.seed.output.shape[-1] == words
    return is_last and words % _ALIGNED_WORDS != 0 and words >= FEWEST_WORDS


def align(graph: Graph, section: Section) -> Op:
    """Pads the words in each product of `section`, and returns the one in its seed's place."""
    words, seed = section.width, section.seed
    ops, graph.ops, padded = graph.ops, [], dict[Value, Value]()
    for op in ops:
        graph.ops.append(op)
        if op.name != "dot_general" or op not in section.ops:
            continue
        for value in op.inputs:
            if words in value.shape and value not in padded:
                (padded[value],) = graph.trace(op, functools.partial(_padded, words), value)
        operands = (padded.get(value, value) for value in op.inputs)
        product = functools.partial(_trimmed_product, op)
        graph.replace(op.output, *graph.trace(op, product, *operands))
        if op is section.seed:
            seed = next(new for new in reversed(graph.ops) if new.name == "dot_general")
    graph.prune()
    return seed
