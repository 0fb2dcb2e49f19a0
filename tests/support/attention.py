"""Pieces of attention for the tests of chains, and a check that chains ran all of a program."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import fusion
from analysis.ir.chain import Chain
from fusion.plan import chains
from tests.support import harness

F32 = jnp.float32
# The simulator is slower than Triton's interpreter, so most of Mosaic's cases are in the long tail.
mostly_triton = pytest.mark.parametrize(
    "backend", ["triton", pytest.param("mosaic", marks=[] if harness.ON_GPU else pytest.mark.slow)]
)


def scores(q, k):
    return jnp.einsum("...td,...sd->...ts", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5


def mix(weights, v):
    return jnp.einsum("...ts,...sd->...td", weights.astype(v.dtype), v)


def gap(q, k):
    """How far each key lies before each query."""
    return jnp.arange(q.shape[-2])[:, None] - jnp.arange(k.shape[-2])


def masked(keep, q, k, v, fill=-jnp.inf):
    return mix(jax.nn.softmax(jnp.where(keep, scores(q, k), fill)), v)


def causal(q, k, v):
    return masked(gap(q, k) >= 0, q, k, v)


def qkv(lead="", t=70, s=150, d=32, dtype="bf16"):
    return " ".join(f"{dtype}[{lead}{n},{d}]" for n in (t, s, s))


def tiling(**knobs):
    """Inside this block, each chain has the planner's config but for `knobs`."""
    return chains.configuring(lambda chain, config: dataclasses.replace(config, **knobs))


def check(fn, *specs, backend, kernels=1, alone=True, **knobs):
    """Asserts that `kernels` chains run `fn`, with no other product if `alone`, and are right."""
    args = harness.arrays(*specs)
    with tiling(**{"block_n": 64} | knobs):
        report = fusion.explain(fn, *args, backend=backend)
        lowered = harness.fused(fn, backend).lower(*args)
    found = [kernel for kernel in report.fusions if isinstance(kernel.gemm, Chain)]
    assert [kernel.backend for kernel in found] == [backend] * kernels, str(report)
    assert not alone or len(report.fusions) == kernels, str(report)
    assert harness.kernels(lowered) and "dot_general" not in lowered.as_text()
    result = jax.device_get(lowered.compile()(*args))
    harness.assert_right(fn, args, result)
    return harness.Run(result, tuple(found))


def gradients(fn):
    def both(*args):
        out, pull = jax.vjp(fn, *args[:-1])
        return out, pull(args[-1])

    return both
