"""Each shortcut is an identity, and a near miss takes none."""

import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from analysis.idioms.shortcuts import driver, narrowing, sharing
from analysis.idioms.shortcuts.labelled import contract
from analysis.program.graph import Graph, evaluate
from fusion.primitives.grouped import grouped_dot
from tests.support import harness
from tests.support.laws import assert_equal, at_any_size, drawn, lawful
from tests.support.shortcuts import (
    BF16,
    F32,
    FEW_TERMS,
    FUSED,
    GROUPED,
    JOINED,
    LOOKUP,
    ONE_PRODUCT,
    OUTER,
    RANKED,
    SELECTED,
    assert_taken,
    bags,
    distances,
    look_up,
    outer,
    picked,
    quadratic_forms,
    squares_by_dot,
    top,
    weighted,
)


@dataclasses.dataclass
class Law:
    """`fn` on arrays like `specs` takes the shortcut of this `effect`. A near miss takes none."""

    effect: str
    fn: Callable
    specs: str
    rtol: float = 0
    zero_weights: bool = False  # What has zero weight need not be read, so its NaN may not show.

    @functools.cached_property
    def compiled(self):
        def both(*args):
            graph = Graph(jax.make_jaxpr(self.fn)(*args))
            with at_any_size():
                taken = driver.take(graph, driver.saving_work(grouped_dot))
                taken += sharing.join_thin_products(graph)
                assert_taken(taken + driver.take(graph, driver.SAVING_MEMORY), self.effect)
            known = dict(zip(graph.inputs, args, strict=True))
            return evaluate(graph.ops, known, graph.outputs), jax.tree.leaves(self.fn(*args))

        return jax.jit(both)


AB, BATCHED = "f32[4,3]! f32[3,4]!", "f32[2,4,3]! f32[2,3,5]!"

# The first of each kind runs by default.
KINDS = [
    {
        "top_in_total_order": Law(
            RANKED, top(lambda x, y, w: -weighted(x, y, w)), "f32[3,2]~ f32[2,101]~ f32[3,101]!"
        ),
        "top_of_halves": Law(RANKED, top(weighted, 5), "bf16[3,2]~ bf16[2,40]~ bf16[40]!"),
        "top_of_a_row": Law(RANKED, top(weighted, 1), "f16[1,2]~ f16[2,67]~ f16[67]!"),
        "top_of_a_vector": Law(RANKED, top(weighted), "f32[2]~ f32[2,67]~ f32[67]!"),
        "top_of_integers": Law(RANKED, top(jnp.matmul), "s32[3,2] s32[2,33]"),
        "top_of_infinities": Law(RANKED, top(lambda x, y: jnp.abs(x @ y)), "f32[3,2]! f32[2,33]!"),
        "top_of_columns": Law(
            RANKED, top(lambda x, y: x @ y + 0.5, axis=1), "f32[2,35,2]~ f32[2,2,3]~"
        ),
        "top_of_batches_under_a_mask": Law(
            RANKED,
            top(lambda x, y, mask: jnp.where(mask[:, None], x @ y + 0.5, -jnp.inf)),
            "f32[2,3,2]~ f32[2,2,35]~ pred[2,35]",
        ),
        "nearest_others": Law(
            RANKED,
            top(lambda x: jnp.where(jnp.eye(21, dtype=bool), -jnp.inf, -1 - distances(x, x))),
            "f32[21,2]~",
        ),
        "approximately_nearest": Law(
            RANKED, lambda x, y: lax.approx_min_k(distances(x, y), 3)[0], "f32[3,2]~ f32[35,2]~"
        ),
        "approximately_best": Law(
            RANKED, lambda x, y: lax.approx_max_k(x @ y, 3, 0)[0], "f32[35,2]~ f32[2,3]~"
        ),
        "top_after_a_jump": Law(
            RANKED, top(lambda x, y: jnp.where((s := x @ y) > 0, -s, -9)), "f32[3,2]~ f32[2,33]~"
        ),
        "top_after_moves": Law(
            RANKED, top(lambda x, y: (x @ y + 0.5).T.reshape(2, 3, -1)), "f32[33,2]~ f32[2,6]~"
        ),
        "top_of_merged_rows": Law(
            "", top(lambda x, y: (x @ y + 0.5).reshape(2, -1)), "f32[4,2]~ f32[2,33]~"
        ),
        "top_of_scores_that_are_kept": Law(
            "", lambda x, y: (s := x @ y, lax.top_k(s, 3)), "f32[3,2]~ f32[2,33]~"
        ),
    },
    {
        "diagonal": Law(SELECTED, lambda a, b: jnp.diag(a @ b), AB),
        "other_diagonal": Law(SELECTED, lambda a, b: jnp.diagonal(a @ b, -1, 2, 1), BATCHED),
        "trace": Law(SELECTED, lambda a, b: jnp.trace(a @ b, 1), "f32[4,3]~ f32[3,4]~"),
        "einsum_diagonal": Law(SELECTED, lambda a, b: jnp.einsum("ii->i", a @ b), AB),
        "times_identity": Law(
            SELECTED, lambda a, b: (a @ b * jnp.eye(4)).sum(0), AB, zero_weights=True
        ),
        "diagonal_of_a_kernel": Law(
            SELECTED, lambda a, b, c: jnp.diag(jnp.abs(c[:, None] - 2 * (a @ b).T)), f"{AB} f32[4]!"
        ),
        "triangle": Law("", lambda a, b: jnp.tril(a @ b).sum(0), "f32[4,3]~ f32[3,4]~"),
    },
    {
        "last_token": Law(SELECTED, lambda a, b, c: (a @ b + c)[:, -1], f"{BATCHED} f32[5]!"),
        "strided": Law(SELECTED, lambda a, b: lax.slice(a @ b, (1, 0), (4, 3), (2, 2)), AB),
        "window": Law(
            SELECTED, lambda a, b, i: lax.dynamic_slice(a @ b, i, (2, 3)), f"{AB} s32[2]"
        ),
        "of_unflattened_rows": Law(
            SELECTED,
            lambda a, b, c: (a @ b + c).reshape(2, 3, 2, 2)[:, 1:],
            "f32[6,3]! f32[3,4]! f32[4]!",
        ),
        "window_of_a_head": Law(
            SELECTED,
            lambda a, b, i: lax.dynamic_index_in_dim((a @ b).reshape(4, 3, 2), i, 1),
            "f32[4,3]! f32[3,6]! s32[]",
        ),
        "across_rows": Law("", lambda a, b: (a @ b).reshape(3, 8)[:, :2], "f32[4,3]! f32[3,6]!"),
        "of_two_products": Law(SELECTED, lambda a, b: (a @ b * (a @ -b))[1:3], AB),
        "of_a_chain": Law(SELECTED, lambda a, b: (a @ b @ a)[0], "f32[4,3]~ f32[3,4]~"),
        "also_returned": Law("", lambda a, b: (y := a @ b, y[0]), AB),
        "halves": Law("", lambda a, b: jnp.multiply(*jnp.split(a @ b, 2, 1)), AB),
    },
    {
        "filled_rows": Law(SELECTED, lambda a, b, i: jnp.take(a @ b, i, 0), f"{AB} s32[2,3]"),
        "columns": Law(SELECTED, lambda a, b, i: (a @ b)[:, :, i], f"{BATCHED} u8[3]"),
        "pairs": Law(SELECTED, lambda a, b, i, j: (a @ b)[i, j], f"{AB} s32[5] s32[5]"),
        "along_an_axis": Law(
            SELECTED, lambda a, b, i: jnp.take_along_axis(a @ b, i, 2), f"{BATCHED} s32[2,4,2]"
        ),
        "integers": Law(SELECTED, lambda a, b, i: (a @ b)[i], "s32[4,3] s32[3,2] s32[1]"),
        "windows": Law(
            "",
            lambda a, b, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(a @ b, j, 2))(i),
            f"{AB} s32[3]",
        ),
    },
    {
        "one_hot": Law(LOOKUP, look_up, "f32[4,3] s32[2,5]", zero_weights=True),
        "on_the_right": Law(
            LOOKUP,
            lambda t, i: t @ (jnp.arange(4)[:, None] == i),
            "bf16[3,4]! s8[5]",
            zero_weights=True,
        ),
        "for_each_batch": Law(
            LOOKUP,
            lambda t, i: jnp.einsum("bdv,tbv->btd", t, jax.nn.one_hot(i, 4)),
            "f32[2,3,4]~ s32[5,2]",
        ),
        "rows_of_eye": Law(LOOKUP, lambda t, i: jnp.eye(4)[i] @ t, "f32[4,3]~ s32[5]"),
        "float_labels": Law(LOOKUP, lambda t, i: (i == jnp.arange(4.0)) @ t, "f32[4,3]~ f32[5,1]"),
        "summed_by_label": Law("", lambda t, i: jax.nn.one_hot(i, 4).T @ t, "f32[4,3]~ s32[4]"),
        "positions_that_wrap": Law(
            "", lambda t, i: (i == lax.iota(jnp.uint8, 300)) @ t, "f32[300,2]~ u8[3,1]"
        ),
    },
    {
        "picked": Law(GROUPED, picked, "f32[7,3]! f32[3,3,4]! s32[7]"),
        "top_two_filled": Law(
            GROUPED,
            lambda x, w, i: jnp.einsum("td,tend->ten", x, jnp.take(w, i, 0).astype(F32)),
            "f32[4,3]! bf16[3,2,3]! s32[4,2]",
        ),
        "summed_over_picks": Law(
            GROUPED,
            lambda x, w, i: jnp.einsum("tefd,tef->td", w[i], x),
            "f32[4,2,3]! f32[3,3,5]! s32[4,2]",
        ),
        "several_rows": Law(GROUPED, lambda x, w, i: x @ w[i], "f32[6,2,3]! f32[2,3,4]! s32[6]"),
        "by_one_hot": Law(
            GROUPED,
            lambda x, w, i: jnp.einsum(
                "bk,bkn->bn", x, jnp.einsum("bg,gkn->bkn", jax.nn.one_hot(i, 3), w)
            ),
            "f32[7,2]~ f32[3,2,4]~ s32[7]",
        ),
        "few_rows": Law(FUSED, picked, "f32[3,3]! f32[4,3,4]! s32[3]"),
    },
    {
        "fisher": Law(
            ONE_PRODUCT, lambda x, y: jnp.square(outer(x, y)).sum(0), "f32[3,4] f32[3,5]", 1e-5
        ),
        "norms": Law(
            ONE_PRODUCT, lambda x, y: (outer(x, y) ** 2).sum((1, 2)), "f32[3,4] f32[3,5]", 1e-5
        ),
        "magnitudes": Law(
            ONE_PRODUCT,
            lambda x, y: jnp.abs(x[:, None] * y[:, :, None]).mean(0),
            "bf16[3,4] bf16[3,5]",
            0.02,
        ),
        "clipped": Law(
            ONE_PRODUCT,
            lambda x, y, c: (outer(x, y).T * c).sum(2),
            "f32[3,4]! f32[3,5]! f32[3]!",
        ),
        "no_monomial": Law(
            OUTER, lambda x, y: jnp.abs(outer(x, y) + 1).sum(0), "f32[3,4]! f32[3,5]!"
        ),
    },
    {
        "bags": Law(FUSED, bags, "f32[5,3]! s32[4,2] f32[4,2]!"),
        "quadratic_forms": Law(FUSED, quadratic_forms, "f32[9,5]! f32[2,5,5]!"),
        "long_bags_transposed": Law(
            FUSED,
            lambda t, i, w: (t[i].mT @ w[..., None])[..., 0],
            "f32[5,3]~ s32[2,70] f32[2,70]~",
        ),
        "scores_of_samples": Law(
            FUSED,
            lambda q, t, i: jnp.einsum("bd,bjd->bj", q, t[i]),
            "bf16[4,3]! bf16[5,3]! s32[4,2]",
        ),
        "plain_matrices": Law(
            "", lambda w, x: jnp.einsum("bkn,bk->bn", w, x), "f32[2,3,4] f32[2,3]~"
        ),
    },
    {
        "distances": Law(
            FEW_TERMS,
            lambda x, y, v: ((x[:, None] - y) ** 2).sum(-1) @ v,
            "f32[4,3]! f32[5,3]! f32[5,2]!",
        ),
        "taxicab_by_vmap": Law(
            FEW_TERMS,
            lambda x, y, v: jax.vmap(lambda a: jnp.abs(a - y).sum(1))(x) @ v,
            "bf16[4,2]! bf16[5,2]! bf16[5]!",
        ),
        "distances_by_dot": Law(
            FEW_TERMS,
            lambda x, y, v: squares_by_dot(x, y) @ v,
            "f32[4,3]! f32[5,3]! f32[5]!",
        ),
        "terms_first": Law(
            FEW_TERMS,
            lambda x, y, v: v @ jnp.minimum(x[:, :, None], y[:, None]).sum(0),
            "f32[3,4]! f32[3,5]! f32[2,4]!",
        ),
        "many_terms": Law(
            "", lambda x, y, v: (x[:, None] - y).sum(-1) @ v, "f32[4,17]~ f32[5,17]~ f32[5,2]~"
        ),
        "a_fill_other_than_zero": Law(
            "",
            lambda x, y: jnp.where(jnp.eye(4, dtype=bool), x @ y, np.float32(-1)).sum(1),
            "f32[4,3]~ f32[3,4]~",
        ),
        "no_product_follows": Law(
            "", lambda x, y: jnp.abs(x[:, None] - y).sum(-1), "f32[4,3]~ f32[5,3]~"
        ),
    },
    {
        "thin_products_on_either_side": Law(
            JOINED,
            lambda x, a, b, v: (jnp.tanh(x @ a), jnp.einsum("hrk,btk->hbrt", b, x), x @ v),
            "f32[2,5,6]! f32[6,2]! f32[2,3,6]! f32[6]!",
        ),
        "gradients_of_adapters": Law(
            JOINED,
            lambda x, a, b: jax.grad(lambda p: ((x @ p[0]) * (x @ (2 * p[1]))).sum())((a, b)),
            "bf16[7,6]~ bf16[6,1]~ bf16[6,1]~",
        ),
        "batched_thin_products": Law(
            JOINED,
            lambda x, a, b: (x @ a, jnp.einsum("bmk,krb->rmb", x, b)),
            "s32[2,5,6] s32[2,6,2] s32[6,1,2]",
        ),
        "one_weight_for_many_inputs": Law(
            JOINED, lambda w, x: [x[i] @ w for i in range(3)], "f16[6,7]~ f16[3,2,6]~"
        ),
        "a_product_needs_the_last": Law("", lambda w, x: (x @ w) @ w, "f32[6,6]~ f32[2,6]~"),
        "other_axes_are_summed": Law("", lambda x, a: (x @ a, a.T @ x), "f32[6,6]~ f32[6,2]~"),
        "other_precisions": Law(
            "",
            lambda x, a, b: (x @ a, jnp.dot(x, b, precision="highest")),
            "f32[5,6]~ f32[6,2]~ f32[6,2]~",
        ),
    },
]
LAWS = [
    pytest.param(law, id=name, marks=[pytest.mark.slow] * (place > 0))
    for kind in KINDS
    for place, (name, law) in enumerate(kind.items())
]


@pytest.mark.parametrize("law", LAWS)
@lawful
@given(data=st.data())
def test_a_shortcut_changes_no_value(law, data):
    # On a GPU the sign of a NaN, which ranks it, depends on how XLA fuses.
    shortened, written = harness.on_cpu(law.compiled, *data.draw(drawn(law.specs)))
    for got, want in zip(shortened, written, strict=True):
        shown = ~np.isnan(want) if law.zero_weights else ...
        # XLA's own products differ in the sign that they give to a sum of zeros.
        assert_equal(got[shown], want[shown], law.rtol, signed_zeros=law.effect == LOOKUP)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)])
def test_a_score_that_jumps_when_computed_again_displaces_no_other(dtype):
    errors = iter([2.0**-10, 0.0])

    def rounded_otherwise(*args):
        product = contract(*args)
        return dataclasses.replace(product, array=product.array + next(errors))

    # The zero is the nearest at first, and then masked. Its neighbour is masked both times.
    x, y = jnp.ones((1, 2), dtype), jnp.array([[5, 6, 0, -1, 1, 9, 2, 8]] * 2, dtype)
    fn = top(lambda x, y: jnp.where((s := x @ y) > 0, -s, -jnp.inf), 2)
    graph = Graph(jax.make_jaxpr(fn)(x, y))
    with at_any_size(), mock.patch.object(narrowing, "contract", rounded_otherwise):
        assert_taken(driver.take(graph, driver.saving_work(grouped_dot)), RANKED)
    known = dict(zip(graph.inputs, (x, y), strict=True))
    values, places = jax.jit(lambda: evaluate(graph.ops, known, graph.outputs))()
    assert (values.tolist(), places.tolist()) == ([[-(2.0**-10), -2]], [[2, 4]])
