"""Arrays between two products take the order of axes that suits their kernels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis.program.graph import Graph, evaluate
from fusion.plan import layouts
from tests.support.fusing import check, integers

ORDERS = ["".join(order) for order in itertools.permutations("hts")]


def mixer(order, middle):
    """Two products, with the array between them in the given order of axes."""

    def fn(x, y, v, bias):
        between = jnp.einsum(f"htd,hsd->{order}", x, y) + jnp.einsum(f"hts->{order}", bias)
        return jnp.einsum(f"{order},hsd->htd", middle(between, order.index("s")), v)

    return fn


def shapes(h, t, s, d):
    return (h, t, d), (h, s, d), (h, s, d), (1, t, s)


@pytest.mark.parametrize("order", ORDERS)
def test_moving_the_transposition_changes_no_value_or_gradient(order):
    def middle(x, axis):
        return jax.nn.softmax(x, axis) * x.argmax(axis - 1, keepdims=True) - x.mean((0, 2))[:, None]

    fn = jax.value_and_grad(lambda *xs: jnp.sin(mixer(order, middle)(*xs)).sum(), (0, 1, 2, 3))
    args = [integers(*shape, seed=i) for i, shape in enumerate(shapes(3, 4, 5, 2))]
    graph = Graph(jax.make_jaxpr(fn)(*args))
    before = list(graph.ops)
    layouts.sink_transpositions(graph)
    assert graph.ops != before or order[0] == "h"

    def run(*arrays):
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)

    for got, want in zip(jax.jit(run)(*args), jax.tree.leaves(jax.jit(fn)(*args)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def centred(x, axis):
    return jnp.abs(x - x.sum(axis, keepdims=True))


@pytest.mark.parametrize("order", ["tsh", "sth"])
def test_kernels_share_an_array_in_the_first_products_own_order(order):
    specs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes(8, 4096, 2048, 512)]
    report = fusion.explain(mixer(order, centred), *specs, measure=False, device="h100")
    stored = [result.array.shape for result in report.fusions[0].gemm.results]
    assert max(stored, key=np.prod)[0] == 8 and not report.declined


def test_those_kernels_are_right():
    fn = mixer("tsh", centred)
    args = [integers(*shape, seed=i) for i, shape in enumerate(shapes(3, 20, 24, 16))]
    check(fusion.fuse(fn, backend="triton", interpret=True, strict=True), fn, *args)


def test_a_row_still_holds_its_own_maximum():
    def is_peak(x, axis):
        return (x == x.max(axis, keepdims=True)).astype(x.dtype)

    x, y, bias = (
        jnp.asarray(np.random.default_rng(i).normal(size=shape), jnp.bfloat16)
        for i, shape in enumerate([(3, 20, 32), (3, 24, 32), (1, 20, 24)])
    )
    fused = fusion.fuse(mixer("tsh", is_peak), backend="triton", interpret=True, strict=True)
    assert (fused(x, y, jnp.ones((3, 24, 8), jnp.bfloat16), bias) >= 1).all()
