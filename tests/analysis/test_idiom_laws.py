"""Each idiom is an identity: a restated program gives what the written one does, on any input.

A near miss looks like a rule's pattern and is not; it too must keep its value.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import fusion
from analysis import idioms
from analysis.grow.withdrawal import withdraw
from analysis.program.graph import Graph, evaluate
from fusion.plan import chooser
from tests.support import h100, harness
from tests.support.harness import arrays
from tests.support.laws import assert_equal, drawn, lawful

F32 = jnp.float32


@dataclasses.dataclass
class Law:
    """`fn` on arrays like `specs`. The rule takes away `removes`; a near miss `keeps` it."""

    fn: Callable
    specs: str
    removes: str = ""
    keeps: str = ""
    rtol: float = 0
    zero_weights: bool = False  # What has zero weight need not be read, so its NaN may not show.

    @functools.cached_property
    def compiled(self):
        def both(*args):
            def on_whole_arrays():
                return [
                    op.name for op in graph.ops if any(v.size >= args[0].size for v in op.inputs)
                ]

            graph = Graph(jax.make_jaxpr(self.fn)(*args))
            before = on_whole_arrays()
            idioms.restate(graph)
            after = on_whole_arrays()
            assert all(after.count(n) < before.count(n) for n in self.removes.split()), after
            assert all(after.count(n) == before.count(n) > 0 for n in self.keeps.split()), after
            known = dict(zip(graph.inputs, args, strict=True))
            return evaluate(graph.ops, known, graph.outputs), jax.tree.leaves(self.fn(*args))

        return jax.jit(both)


def scores(x):
    """`x` itself, to the last bit, but made from a product."""
    nothing = jnp.zeros((x.shape[0], 2), F32) @ jnp.zeros((2, x.shape[1]), F32)
    return jnp.where(nothing == 0, x, jnp.zeros_like(x))


def sum_exp(shift):
    def fn(x, other):
        s = scores(x)
        return jnp.exp(s - shift(s, other)).sum(1)

    return fn


def top(s, **options):
    return s.max(1, keepdims=True, **options)


def weighted_log_softmax(weights):
    return lambda x, labels: (weights(labels).astype(F32) * jax.nn.log_softmax(scores(x))).sum(1)


def label(mode, after=lambda s: s):
    return lambda x, i: jnp.take_along_axis(after(scores(x)), i[:, None], 1, mode=mode)


def by_pairs(x, pairs):
    numbers = lax.GatherDimensionNumbers((), (0, 1), (0, 1))
    return lax.gather(scores(x), pairs, numbers, (1, 1), mode="clip")


def pulled_back(fn, shape):
    return lambda g, *args: jax.vjp(lambda x: fn(x, *args), jnp.zeros(shape, g.dtype))[1](g)


def ranks(keys, dtype):
    order = lax.sort_key_val(keys, lax.iota(dtype, keys.size))[1]
    return lax.sort_key_val(order, lax.iota(dtype, keys.size))[1]


def scatter_into_columns(updates, keys):
    numbers = lax.ScatterDimensionNumbers((1,), (1,), (0,))
    return lax.scatter_add(jnp.zeros((4, 4)), jnp.argsort(keys)[:, None], updates, numbers)


def scaled(x, scale):
    return jnp.einsum("ij,j->ij", scores(x), scale)


def exp_law(shift, dtype="f32", rtol=1e-5):
    return Law(sum_exp(shift), f"{dtype}[4,4] {dtype}[4,4]", "reduce_sum", rtol=rtol)


LAWS = {
    "exp_less_maximum": exp_law(lambda s, _: top(s)),
    "exp_less_floored_maximum": exp_law(lambda s, _: top(s, initial=-1e30)),
    "exp_less_running_maximum": exp_law(lambda s, old: jnp.maximum(top(s), old[:, :1])),
    "exp_less_maximum_of_columns": exp_law(lambda s, _: s.max(0)[:, None]),
    "exp_less_another_maximum_f16": exp_law(lambda _, other: top(other), "f16", 0.02),
    "logsumexp": Law(lambda x: jax.nn.logsumexp(scores(x), 1), "f32[4,4]", "reduce_sum", rtol=1e-5),
    "one_hot_targets": Law(
        weighted_log_softmax(lambda i: jax.nn.one_hot(i, 4)),
        "f32[3,4] s32[3]",
        "sub",
        rtol=1e-5,
        zero_weights=True,
    ),
    "several_targets": Law(
        weighted_log_softmax(lambda i: jnp.arange(4) <= i[:, None]), "f32[3,4] s32[3]", rtol=1e-5
    ),
    "targets_along_columns": Law(
        weighted_log_softmax(lambda i: jax.nn.one_hot(i, 4).T), "f32[4,4] s32[4]", rtol=1e-5
    ),
    "integer_scale_in_einsum": Law(scaled, "bf16[3,4] s32[4]", "dot_general"),
    "label_filled": Law(label("fill"), "f32[3,4] s32[3]", "gather"),
    "label_clipped": Law(label("clip"), "bf16[3,4] u8[3]", "gather"),
    "label_less_maximum": Law(label("fill", lambda s: s - top(s)), "f32[3,4] s32[3]", "gather"),
    "label_by_rows": Law(lambda x, i: scores(x)[jnp.arange(3), i], "f32[3,4] s32[3]", "gather"),
    "label_by_reversed_rows": Law(
        lambda x, i: scores(x)[jnp.arange(3)[::-1], i], "f32[3,4] s32[3]", keeps="gather"
    ),
    "label_in_a_batch_of_one": Law(
        lambda x, i: jnp.take_along_axis(scores(x)[None], i[..., None], 2),
        "f32[3,4] s32[1,3]",
        "gather",
    ),
    "label_by_batch_and_time": Law(
        lambda x, i: scores(x).reshape(2, 2, 3)[jnp.arange(2)[:, None], jnp.arange(2), i],
        "f32[4,3] s32[2,2]",
        "gather",
    ),
    "label_by_time_and_batch": Law(
        lambda x, i: scores(x).reshape(2, 2, 3)[jnp.arange(2), jnp.arange(2)[:, None], i],
        "f32[4,3] s32[2,2]",
        keeps="gather",
    ),
    "subtraction_by_key": Law(
        lambda x, t, i: t.at[i].subtract(scores(x)), "f32[1,4] f32[3,4] s32[1]", "scatter-sub"
    ),
    "pairs_that_count_to_the_rows": Law(
        lambda x, i: by_pairs(x, jnp.concatenate([jnp.arange(4).reshape(2, 2), i])),
        "f32[4,4] s32[2,2]",
        keeps="gather",
    ),
    "label_gradient": Law(
        pulled_back(lambda x, i: jnp.take_along_axis(x, i[:, None], 1), (3, 4)),
        "f32[3,1] s32[3]",
        "scatter-add",
    ),
    "label_into_negative_zeros": Law(
        lambda g, i: jnp.full((3, 4), -0.0).at[jnp.arange(3), i].add(g),
        "f32[3] s32[3]",
        keeps="scatter-add",
    ),
    "permutation_gradient": Law(
        pulled_back(lambda x, keys: x[jnp.argsort(keys)], (4, 2)), "f32[4,2] f32[4]", "scatter-add"
    ),
    "routing_gradient": Law(
        pulled_back(lambda x, keys: x[jnp.argsort(keys) // 2], (2, 3)),
        "f32[4,3] s32[4]",
        "scatter-add",
    ),
    "permuted_columns": Law(scatter_into_columns, "f32[4,4] f32[4]", keeps="scatter-add"),
    "ranks": Law(lambda keys: ranks(keys, jnp.int32), "f32[5]", "sort"),
    "float_ranks": Law(lambda keys: ranks(keys, F32), "f32[5]", keeps="sort"),
    "ranks_that_wrap": Law(lambda k: ranks(jnp.tile(k, 60), jnp.int8), "f32[5]", keeps="sort"),
    "counts": Law(lambda i: jnp.bincount(i, length=4), "s32[6]", "scatter-add"),
    "clipped_counts": Law(
        lambda t, i, n: t.at[i].add(n, mode="clip"), "s32[3] s8[5] s32[5]", "scatter-add"
    ),
    "scale_in_einsum": Law(scaled, "f32[3,4] f32[4]", "dot_general"),
    "empty_piece": Law(lambda x: jnp.split(scores(x), [4], 1), "f32[3,4]", "slice"),
}


@pytest.mark.parametrize(
    "name",
    [
        "label_less_maximum",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("logsumexp", "one_hot_targets")),
    ],
)
def test_an_idiom_that_no_kernel_takes_is_withdrawn(name):
    args = arrays(LAWS[name].specs.replace("s32[3]", "s32[3]<4"))
    graph = Graph(jax.make_jaxpr(LAWS[name].fn)(*args))
    written = {op.name for op in graph.ops}
    idioms.restate(graph)
    withdraw(graph)
    assert {op.name for op in graph.ops} == written
    (got,) = evaluate(graph.ops, dict(zip(graph.inputs, args, strict=True)), graph.outputs)
    np.testing.assert_allclose(got, LAWS[name].fn(*args), rtol=1e-6)


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
@lawful
@given(data=st.data())
def test_restating_changes_no_value(law, data):
    restated, written = law.compiled(*data.draw(drawn(law.specs)))
    for got, want in zip(restated, written, strict=True):
        shown = ~np.isnan(want) if law.zero_weights else ...
        assert_equal(np.asarray(got)[shown], np.asarray(want)[shown], law.rtol)


@harness.cross_compiles
@pytest.mark.slow
def test_a_softmax_beside_a_kernel_is_still_one_pass():
    def fn(x, w, q, k):
        return jax.nn.gelu(x @ w), jax.nn.softmax(q @ k)

    def only_the_first(candidates):
        wants_kernel = candidates[0].growth.fusion.b == 1
        return next(c for c in candidates if (c.config is not None) == wants_kernel)

    shapes = (512, 256), (256, 512), (64, 1024, 64), (64, 64, 1024)
    specs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    with chooser.choose_with(only_the_first):
        compiled = h100.compile_for_h100(fusion.fuse(fn), *specs)
    assert len(h100.kernel_calls(compiled)) == 1 and "triton_softmax" in compiled.as_text()
