"""One quick pass over a program. Every `jit` pays for it, so it costs far less than lowering."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable
from typing import cast

from jax.core import ShapedArray
from jax.extend import core

from analysis.program.graph import PRODUCTS, REGION
from analysis.program.walk import has_products
from fusion.options import Options
from pallas_kernels.device import H100

# A product that an H100 could finish sooner than this is lost in the cost of launching anything.
_LEAST_SECONDS = 1e-6
_LEAST_FLOPS, _LEAST_BYTES = H100.flops * _LEAST_SECONDS, H100.bandwidth * _LEAST_SECONDS


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a program holds, at any depth.

    Attributes:
        products: one of each size. JAX too lowers equal equations only once.
        asked: the options of the regions that multiply.
    """

    products: Collection[core.JaxprEqn]
    asked: Collection[Options]

    @staticmethod
    def of(jaxpr: core.Jaxpr) -> Survey:
        products: dict[Hashable, core.JaxprEqn] = {}
        asked = []
        pending, seen = [jaxpr], {jaxpr}
        for body in pending:
            for eqn in body.eqns:
                name, params = eqn.primitive.name, eqn.params
                if name in PRODUCTS:
                    operands = eqn.invars[0].aval, eqn.invars[1].aval
                    products[operands, eqn.outvars[0].aval, params.get("dimension_numbers")] = eqn
                elif params:
                    if name == REGION and has_products(params["call_jaxpr"]):
                        asked.append(params["options"])
                    for inner in core.jaxprs_in_params(params):
                        if inner not in seen:
                            seen.add(inner)
                            pending.append(inner)
        return Survey(products.values(), asked)

    @property
    def has_large_product(self) -> bool:
        return any(map(_is_large, self.products))


def _is_large(product: core.JaxprEqn) -> bool:
    sizes, moved = [], 0
    for var in (*product.invars[:2], *product.outvars):
        aval = cast(ShapedArray, var.aval)
        sizes.append(math.prod(aval.shape))
        moved += sizes[-1] * aval.dtype.itemsize
    if not isinstance(moved, int):  # A symbolic shape.
        return False
    shape, (_, rhs, result) = cast(ShapedArray, product.invars[0].aval).shape, sizes
    if product.primitive.name != "dot_general":  # XLA multiplies every row by every group.
        flops = 2 * shape[0] * max(rhs, result)
    else:
        (summed, _), _ = product.params["dimension_numbers"]
        flops = 2 * result * math.prod([shape[axis] for axis in summed])
    return flops >= _LEAST_FLOPS or moved >= _LEAST_BYTES
