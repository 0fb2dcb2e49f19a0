"""What a chain reads and writes at its edges, and how often."""

import jax
import jax.numpy as jnp
import pytest

import fusion
from pallas_kernels import chain_backends
from pallas_kernels.chains import schedule
from tests.support.attention import F32, check, mix, mostly_triton, qkv, scores

CUTS = {
    "unstacked": lambda y: jnp.unstack(y.reshape(len(y), 3, -1), axis=1),
    "split": lambda y: jnp.split(y, 3, 1),
}


@mostly_triton
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_scaled_queries_are_read_where_their_projection_put_them(cut, backend):
    def fn(x, w):
        q, k, v = cut(x @ w)
        return mix(jax.nn.softmax(scores(q * 0.125, k)), v)

    run = check(fn, "bf16[130,264] bf16[264,96]", backend=backend, alone=False)
    assert [array.size for array in run.kernel.gemm.inputs] == [130 * 96]


@pytest.mark.parametrize(("after", "stored"), [(jnp.flip, jnp.bfloat16), (jnp.sort, F32)])
def test_a_result_is_widened_only_for_a_user_that_cannot_do_it(after, stored):
    def fn(q, k, v):
        return after(mix(jax.nn.softmax(scores(q, k)), v).astype(F32) * 3)

    (result,) = check(fn, qkv(), backend="triton").kernel.gemm.results
    assert result.array.dtype == stored


def shared_queries(q, k, v, gate):
    return mix(jnp.tanh(jnp.einsum("td,hsd->hts", q * 0.125, k)), v) * gate


SHARING_ROWS = {
    "quadratic": (
        lambda x, matrices: jnp.einsum("ni,cij,nj->nc", x, matrices, x),
        "f32[300,72] f32[3,72,72]",
    ),
    "queries": (shared_queries, "bf16[200,32] bf16[3,150,32] bf16[3,150,32] bf16[3,200,32]"),
}


@pytest.mark.parametrize(("fn", "specs"), SHARING_ROWS.values(), ids=SHARING_ROWS)
def test_a_tile_keeps_its_rows_for_all_of_a_batch_that_shares_them(fn, specs, monkeypatch):
    looped = schedule.looped_digits
    monkeypatch.setattr(schedule, "looped_digits", lambda *args: looped(*args[:2], blocks=1))
    chain_backends.build.cache_clear()
    kernel = check(fn, specs, backend="mosaic", stages=2).kernel
    assert "for b0 in range(3):" in kernel.emit()


def test_it_does_not_where_too_few_tiles_would_be_left():
    fn, _ = SHARING_ROWS["quadratic"]
    for rows, is_looped in ((1024, False), (100_000, True)):
        specs = (jax.ShapeDtypeStruct(shape, F32) for shape in [(rows, 72), (20, 72, 72)])
        (kernel,) = fusion.explain(fn, *specs, backend="mosaic").fusions
        assert ("for b0 in" in kernel.emit()) == is_looped


@mostly_triton
@pytest.mark.parametrize(
    "exponent",
    [lambda s: -s / 3, lambda s: -2 * (0.25 * s), lambda s: s * 2.0**-100 * 2.0**-20 * 2.0**119],
    ids=["negated", "twice", "extreme"],
)
def test_the_constant_factors_of_an_exponent_are_one(exponent, backend):
    check(lambda q, k, v: mix(jnp.exp(exponent(scores(q, k))), v), qkv(), backend=backend)


@pytest.mark.parametrize(("order", "is_chain"), [("abc", False), ("cba", True)])
def test_rows_that_would_be_read_an_element_at_a_time_make_no_chain(order, is_chain):
    def outer_mean(left, right, w):
        return jnp.einsum("dceb,cef->bdf", jnp.einsum(f"{order},ade->dceb", left, right), w)

    sizes = {"a": 128, "b": 256, "c": 32, "d": 256, "e": 32, "f": 128}
    shapes = ([sizes[axis] for axis in axes] for axes in (order, "ade", "cef"))
    report = fusion.explain(outer_mean, *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes))
    assert any(kernel.name.startswith("chain") for kernel in report.fusions) == is_chain


@pytest.mark.parametrize("shape", [(32, 256, 16, 72), (64, 256, 12, 64), (16, 384, 8, 128)])
def test_short_attention_in_f32_is_not_given_to_triton(shape):
    specs = [jax.ShapeDtypeStruct(shape, F32)] * 3
    report = fusion.explain(jax.nn.dot_product_attention, *specs)
    assert [x.backend for x in report.fusions if x.name.startswith("chain")] == ["mosaic"]
