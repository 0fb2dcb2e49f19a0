"""The one walker: finds every jaxpr that a program runs, and says whether a kernel can run in it.

`analyze`, `explain` and the lowering of a region all go by `bodies`. A product in any other jaxpr
that an operation holds is named by `out_of_reach`, so none goes unseen.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping

from jax.extend import core

from analysis import compat
from analysis.program.graph import PARTITIONED, PRODUCTS, REGION, Graph, Op
from analysis.reasons import Refusal

type Params = Mapping[str, object]

# Primitives whose bodies are lowered as ordinary code, on whole arrays. `Graph` inlines some calls
# before they get here.
_OPEN = frozenset(
    {
        PARTITIONED,
        REGION,
        "composite",
        "cond",
        "custom_linear_solve",
        "custom_vmap_call",
        "jit",
        "linear_call",
        "remat2",
        "remat_opt",
        "run_state",
        "scan",
        "shard_map",
        "while",
        "xla_metadata_call",
    }
)
_CLOSED = {
    "compute_on": "it is inside compute_on, which chooses where it runs",
    "custom_partitioning": "it is inside custom_partitioning, which lowers its own body",
    "pallas_call": "it is already inside a Pallas kernel",
}
# How the targets of XLA's custom calls begin, for those that multiply matrices.
_LIBRARIES = {
    "__cublas": "cuBLAS",
    "__cudnn$blockScaledDot": "cuDNN",
    "__cudnn$fmha": "cuDNN",
    "__onednn$matmul": "oneDNN",
    "__op$block_scaled_dot": "XLA's block-scaled product",
    "__gpu$xla.gpu.triton": "a Triton kernel",
    "__triton": "a Triton kernel",
    "mosaic_gpu": "a Mosaic kernel",
    "triton_kernel_call": "a Triton kernel",
}


def _jaxprs_run(name: str, params: Params) -> list[core.Jaxpr]:
    held = list(core.jaxprs_in_params(params))
    # A linear solve keeps three more, which only its derivatives would run.
    return [getattr(params["jaxprs"], "solve")] if name == "custom_linear_solve" else held  # noqa: B009


def _refusal(name: str, params: Params) -> Refusal | None:
    """Why no kernel can be put in the jaxprs of an operation, if none can."""
    if name == PARTITIONED and isinstance(refusal := params["refusal"], Refusal):
        return refusal
    if name in _OPEN:
        return None
    return Refusal(_CLOSED.get(name, f"it is inside {name}, where a kernel cannot be put"))


def bodies(primitive: core.Primitive, params: Params) -> list[core.Jaxpr]:
    """The jaxprs of an operation in which products are fused too."""
    is_open = primitive.name in _OPEN and not _refusal(primitive.name, params)
    return _jaxprs_run(primitive.name, params) if is_open else []


def with_bodies(params: Params, replacements: Mapping[core.Jaxpr, core.Jaxpr]) -> Params:
    """The same parameters, with other jaxprs in the place of some."""

    def replaced(param: object) -> object:
        if isinstance(param, core.Jaxpr):
            return replacements.get(param, param)
        if isinstance(param, tuple) and any(isinstance(part, core.Jaxpr) for part in param):
            return getattr(type(param), "_make", tuple)(map(replaced, param))
        return param

    return {name: replaced(param) for name, param in params.items()}


def _opaque_product(name: str, params: Params) -> Refusal | None:
    """What can be said of an instruction that multiplies, and that the HLO reader cannot open."""
    if name != "opaque_hlo":
        return None
    target = str(params["name"])
    for prefix, library in _LIBRARIES.items():
        if target.startswith(prefix):
            return Refusal(
                f"it is already a call of {library} (`{target}`)",
                "read the module that XLA dumps before its optimisations",
            )
    if params["multiplies"]:
        return Refusal(f"it is, or is inside, a `{target}` that the HLO reader does not implement")
    return None


_HAS_PRODUCTS: weakref.WeakKeyDictionary[core.Jaxpr, bool] = weakref.WeakKeyDictionary()


def multiplies(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a matrix product, or runs one."""
    return (
        eqn.primitive.name in PRODUCTS
        or _opaque_product(eqn.primitive.name, eqn.params) is not None
        or any(map(has_products, _jaxprs_run(eqn.primitive.name, eqn.params)))
    )


def has_products(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr multiplies matrices, at any depth."""
    if jaxpr not in _HAS_PRODUCTS:
        _HAS_PRODUCTS[jaxpr] = any(map(multiplies, jaxpr.eqns))
    return _HAS_PRODUCTS[jaxpr]


def _products_within(op: Op) -> Iterator[Op]:
    for jaxpr in filter(has_products, _jaxprs_run(op.name, op.params)):
        for inner in Graph(jaxpr).ops:
            if inner.name in PRODUCTS:
                yield inner
            yield from _products_within(inner)


def out_of_reach(graph: Graph) -> Iterator[tuple[Op, Refusal]]:
    """The products that `graph` runs, other than its own and those in `bodies`, each with why."""
    for op in graph.ops:
        if refusal := _opaque_product(op.name, op.params):
            yield op, refusal
        elif any(core.jaxprs_in_params(op.params)) and (refusal := _refusal(op.name, op.params)):
            yield from ((product, refusal) for product in _products_within(op))


def walk(top: core.Jaxpr, visit: Callable[[core.Jaxpr, tuple[Op, ...]], Graph]) -> None:
    """Visits `top`, and then each body that multiplies, outer ones first.

    `visit` is given a jaxpr and the operations that it is inside, outermost first. It returns the
    jaxpr's graph as it will run, whose operations hold the next bodies.
    """
    pending: list[tuple[core.Jaxpr, tuple[Op, ...]]] = [(top, ())]
    for jaxpr, around in pending:
        checks = [op.params["check_vma"] for op in around if op.name == "shard_map"]
        with compat.as_in_shard_map(checks[-1]) if checks else contextlib.nullcontext():
            graph = visit(jaxpr, around)
        for op in graph.ops:
            inner = filter(has_products, bodies(op.primitive, op.params))
            pending += ((body, (*around, op)) for body in inner)
