"""The cotangent of a joint projection is multiplied piece by piece."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import fusion
from analysis import idioms
from analysis.grow.withdrawal import withdraw
from analysis.idioms import joins
from analysis.program.graph import Graph, evaluate
from tests.support import h100, harness
from tests.support.fusing import fusing_on
from tests.support.laws import assert_equal, drawn, lawful

BF16 = jnp.bfloat16
JOINING = {"concatenate", "stack", "pad"}
PIECES = "f32[24,4]! f32[24,4]! f32[24,4]! f32[24,2]!"


@pytest.fixture
def any_size():
    with mock.patch.multiple(joins, LEAST_BYTES=0, LEAST_WIDTH=0):
        yield


def padded(x, before, after, fill=0.0):
    return lax.pad(x, fill, [(0, 0, 0), (before, after, 0)])


def by_heads(joined, heads, x):
    return jnp.einsum("thk,td->hkd", joined.reshape(24, heads, -1), x)


LAWS = {
    "concatenated": lambda a, b, c, x: x.T @ jnp.concatenate([a, b, c], 1),
    "on the left": lambda a, b, c, x: jnp.concatenate([a, b, c], 1).T @ x,
    "stacked": lambda a, b, c, x: jnp.einsum("cth,td->dch", jnp.stack([a, b, c]), x),
    "flattened": lambda a, b, c, x: x.T @ jnp.stack([a, b, c], 1).reshape(24, 12),
    "cut into heads": lambda a, b, c, x: by_heads(jnp.hstack([a, b, c]), 6, x),
    "cast": lambda a, b, c, x: x.T.astype(BF16) @ jnp.hstack([a, b, c]).astype(BF16),
    "batched": lambda a, b, c, x: jnp.hstack([a, b, c]).reshape(2, 12, 12).mT @ x.reshape(2, 12, 2),
    "padded": lambda a, b, c, x: x.T @ (padded(c, 8, 0) + padded(a, 0, 8) + padded(b, 4, 4)),
}
NEAR_MISSES = {
    "of one product": lambda a, b, c, x: x.T @ jnp.hstack([(y := a @ b[:4]) * b, y * c, y]),
    "unequal": lambda a, b, c, x: x.T @ jnp.concatenate([a, b[:, :3], c], 1),
    "along the batch": lambda a, b, c, x: (
        jnp.stack([a, b, c]).mT @ jnp.broadcast_to(x[:, :1], (3, 24, 1))
    ),
    "contracted": lambda a, b, c, x: jnp.concatenate([a, b, c]).T @ jnp.tile(x, (3, 1)),
    "interleaved": lambda a, b, c, x: x.T @ jnp.stack([a, b, c], 2).reshape(24, 12),
    "heads across pieces": lambda a, b, c, x: by_heads(jnp.hstack([a, b, c]), 4, x),
    "a gap": lambda a, b, c, x: x.T @ (padded(c, 8, 0) + padded(a, 0, 8)),
    "an overlap": lambda a, b, c, x: x.T @ (padded(c, 8, 0) + padded(a, 0, 8) + padded(b, 3, 5)),
    "another fill": lambda a, b, c, x: x.T @ (padded(b, 4, 0, 1.0) + padded(a, 0, 4)),
    "a broadcast": lambda a, b, c, x: x.T @ (padded(b[:1], 4, 0) + padded(a, 0, 4)),
    "another term": lambda a, b, c, x: x.T @ (padded(b, 4, 0) + padded(a, 0, 4) + x[:, :1]),
}


def joins_rows(graph):
    return any(op.name in JOINING and op.output.size >= 24 * 8 for op in graph.ops)


@pytest.mark.parametrize("name", [*LAWS, *NEAR_MISSES])
def test_the_products_of_the_pieces_are_the_pieces_of_the_product(name, any_size):
    fn = (LAWS | NEAR_MISSES)[name]

    @jax.jit
    def both(*args):
        graph = Graph(jax.make_jaxpr(fn)(*args))
        idioms.restate(graph)
        assert joins_rows(graph) == (name in NEAR_MISSES)
        known = dict(zip(graph.inputs, args, strict=True))
        return *evaluate(graph.ops, known, graph.outputs), fn(*args)

    @lawful
    @given(st.data())
    def check(data):
        assert_equal(*jax.device_get(both(*data.draw(drawn(PIECES)))), signed_zeros=False)

    check()


def test_it_is_taken_back_if_no_kernel_takes_the_products(any_size):
    def fn(a, b, c, x):
        return x.T @ jnp.hstack([a, b, c])

    graph = Graph(jax.make_jaxpr(fn)(*harness.arrays(PIECES.replace("!", ""))))
    idioms.restate(graph)
    assert sum(op.name == "dot_general" for op in graph.ops) == 3
    withdraw(graph)
    assert sum(op.name == "dot_general" for op in graph.ops) == 1


def indexed(y):
    parts = y.reshape(len(y), 3, -1)
    return parts[:, 0], parts[:, 1], parts[:, 2]


CUTS = {
    "split": lambda y: jnp.split(y, 3, 1),
    "unstacked": lambda y: jnp.unstack(y.reshape(len(y), 3, -1), axis=1),
    "indexed": indexed,
}


def pulled_back(cut):
    def fn(x, w, bias, *cotangents):
        return jax.vjp(lambda x, w, bias: tuple(cut(x @ w + bias)), x, w, bias)[1](cotangents)

    return fn


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_kernels_take_the_gradients_of_a_joint_projection(cut, any_size):
    fn = pulled_back(cut)
    args = harness.arrays("bf16[200,40] bf16[40,192] bf16[192]", *["bf16[200,64]"] * 3)
    with fusing_on("auto") as fuse, mock.patch("fusion.plan.overall.objection", lambda *_: None):
        lowered = jax.jit(fuse(fn)).lower(*args)
    assert len(harness.kernels(lowered)) == 2 and "dot_general" not in lowered.as_text()
    harness.assert_right(fn, args, lowered.compile()(*args))


@harness.cross_compiles
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_the_concatenation_is_never_stored(cut):
    rows, width = 8192, 1024
    shapes = [(rows, width), (width, 3 * width), (3 * width,), *[(rows, width)] * 3]
    specs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    compiled = h100.compile_for_h100(fusion.fuse(pulled_back(cut), backend="mosaic"), *specs)
    assert h100.backends(compiled) == ["mosaic"] * 2
    assert compiled.memory_analysis().temp_size_in_bytes < rows * width * 2
