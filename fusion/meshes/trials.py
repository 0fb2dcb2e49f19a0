"""Counts the bytes that one product moves, by having XLA partition it alone.

The partitioner is the same for every platform, so this compiles for a CPU and runs nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from fusion.meshes import compat, crossing
from fusion.meshes.specs import Grid, Spec
from fusion.meshes.traffic import collective_bytes
from fusion.options import plain_jit


@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general`, with the types and the shardings of its two operands and its result."""

    numbers: lax.DotDimensionNumbers
    types: tuple[jax.ShapeDtypeStruct, ...]
    specs: tuple[Spec, ...]
    grid: Grid


@functools.cache
def moved_bytes(product: Product, inside: tuple[Spec, ...] | None) -> int:
    """What it takes if the three arrays are resharded to `inside`, or else as XLA would do it."""
    grid = product.grid.naming(digits for s in (*product.specs, *(inside or ())) for digits in s)
    mesh = jax.sharding.Mesh(np.reshape(compat.cpu_devices(grid.size), grid.sizes), grid.names)

    def shardings(specs: Sequence[Spec]) -> list[jax.NamedSharding]:
        return [jax.NamedSharding(mesh, grid.spell(spec)) for spec in specs]

    def pin(x: jax.Array, which: int) -> jax.Array:
        return lax.with_sharding_constraint(x, shardings(inside)[which]) if inside else x

    def multiply(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        dtype = product.types[2].dtype
        return pin(lax.dot_general(pin(lhs, 0), pin(rhs, 1), product.numbers, None, dtype), 2)

    *operands, result = shardings(product.specs)
    with compat.only_mesh(crossing.NO_MESH), plain_jit():
        jitted = jax.jit(multiply, in_shardings=tuple(operands), out_shardings=result)
        lowered = jitted.lower(*product.types[:2])
        return collective_bytes(lowered.compile({"xla_backend_optimization_level": 0})).total()
