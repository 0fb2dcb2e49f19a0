"""Partitions and the grouped product, against a loop over groups."""

from functools import partial
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from numpy.testing import assert_array_equal

from analysis.program.extents import offsets_from_extents
from fusion import Ragged, as_nested, combine, partition
from fusion.primitives.grouped import grouped_dot

M, K, N = 23, 3, 2
EXTENTS = np.array([0, 11, 0, 6, 3])
OFFSETS = np.array([2, 2, 13, 13, 19, 22], np.int32)
G = len(EXTENTS)
SHAPES = {
    "rows": ((M, K), (G, K, N)),
    "rows_transposed": ((M, K), (G, N, K)),
    "contraction": ((M, K), (M, N)),
}


def whole(*shape, seed=0, dtype=np.float32):
    """Small whole numbers, so that every sum is exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def spans_of(extents):
    return list(pairwise(accumulate(np.ravel(extents), initial=0)))


def loop(lhs, rhs, spans, mode="rows"):
    if mode == "contraction":
        return jnp.stack([lhs[a:b].T @ rhs[a:b] for a, b in spans])
    weights = rhs if mode == "rows" else rhs.mT
    return sum(
        jnp.pad(lhs[a:b] @ weights[i], ((a, len(lhs) - b), (0, 0)))
        for i, (a, b) in enumerate(spans)
        if a < b
    )


def numpy_loop(lhs, rhs, spans, mode="rows"):
    if mode == "contraction":
        return np.stack([lhs[a:b].T @ rhs[a:b] for a, b in spans])
    weights = rhs if mode == "rows" else rhs.mT
    out = np.zeros((len(lhs), weights.shape[-1]), lhs.dtype)
    for weight, (a, b) in zip(weights, spans, strict=True):
        out[a:b] = lhs[a:b] @ weight
    return out


def assert_trees_equal(actual, expected):
    jax.tree.map(partial(assert_array_equal, strict=True), actual, expected)


# Offsets.


@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_offsets_repair_any_extents_without_overflow(dtype):
    info = jnp.iinfo(dtype)
    extents = [[3, info.min, 2, info.max, info.max], [info.max] * 5]
    with jax.enable_x64(info.bits == 64):
        for rows in (10, 2**31 - 1):
            expected = [
                [min(total, rows) for total in accumulate((max(e, 0) for e in row), initial=0)]
                for row in extents
            ]
            actual = offsets_from_extents(np.array(extents, dtype), rows)
            assert_array_equal(actual, np.array(expected, np.int32), strict=True)


def test_offsets_of_many_extents():
    extents = whole(1500, dtype=np.int32)
    expected = np.minimum(np.cumsum([0, *np.maximum(extents, 0)]), 700)
    assert_array_equal(offsets_from_extents(extents, 700), expected)


def test_bad_traced_extents_are_repaired_and_reported_under_checkify():
    def repaired(extents):
        return partition(whole(8), extents).extents

    checked = jax.jit(checkify.checkify(repaired))
    assert checked(jnp.array([3, 0, 5]))[0].get() is None
    for bad, result in (([3, -2, 4], [3, 0, 4]), ([5, 7, 1], [5, 3, 0])):
        error, extents = checked(jnp.array(bad))
        assert f"8 rows that they partition, but are {np.array(bad)}" in error.get()
        assert extents.tolist() == result
    assert not jax.make_jaxpr(repaired)(EXTENTS).effects


# The primitive.


@pytest.mark.parametrize("mode", SHAPES)
def test_derivatives_to_second_order(mode):
    def derivatives(product, lhs, rhs):
        def loss(*args):
            return jnp.sum(product(*args) ** 2)

        def gradient_norm(*args):
            return sum(jnp.sum(g**2) for g in jax.grad(loss, (0, 1))(*args))

        return jax.jvp(product, (lhs, rhs), (lhs + 1, rhs - 1)), [
            jax.grad(fn, (0, 1))(lhs, rhs) for fn in (loss, gradient_norm)
        ]

    args = [whole(*shape) for shape in SHAPES[mode]]
    ours = partial(grouped_dot, offsets=OFFSETS, mode=mode)
    theirs = partial(loop, spans=list(pairwise(OFFSETS)), mode=mode)
    assert_trees_equal(*(jax.jit(partial(derivatives, fn))(*args) for fn in (ours, theirs)))


@pytest.mark.parametrize("mode", SHAPES)
@pytest.mark.parametrize("dims", [(1, None, None), (None, 2, None), (0, 1, None), (None, 0, 1)])
def test_batching(mode, dims):
    entries = [
        [*(whole(*shape, seed=i) for shape in SHAPES[mode]), np.minimum(OFFSETS + i, M)]
        for i in range(3)
    ]
    entries = [
        [
            x if dim is not None else shared
            for x, shared, dim in zip(e, entries[0], dims, strict=True)
        ]
        for e in entries
    ]
    args = [
        xs[0] if dim is None else np.stack(xs, dim)
        for xs, dim in zip(zip(*entries, strict=True), dims, strict=True)
    ]
    expected = [numpy_loop(a, b, list(pairwise(offsets)), mode) for a, b, offsets in entries]
    assert_array_equal(jax.jit(jax.vmap(partial(grouped_dot, mode=mode), dims))(*args), expected)


def test_nan_stays_in_its_group():
    x, w, ct = whole(M, K), whole(G, K, N), whole(M, N)
    x[:2] = x[22:] = ct[:2] = ct[22:] = w[0] = w[2] = np.nan  # Owned by no group, or never read.
    w[3] = x[13] = np.nan
    y, pull = jax.vjp(partial(grouped_dot, offsets=OFFSETS), x, w)
    dx, dw = pull(ct)
    spans = list(pairwise(OFFSETS))
    assert_array_equal(y, numpy_loop(x, w, spans))
    assert_array_equal(dx, numpy_loop(ct, w, spans, "rows_transposed"))
    assert_array_equal(dw, numpy_loop(x, ct, spans, "contraction"))
    assert np.isnan(y).any(axis=1).nonzero()[0].tolist() == list(range(13, 19))


def test_sums_are_wide_and_gradients_have_their_primal_types():
    ones = jnp.ones((3000, 1), jnp.bfloat16)
    assert partition(ones, [2560] + [0] * 400).sum()[0, 0] == 2560

    x, w = np.full((4, 3), 100, np.int8), np.full((1, 3, 2), 100, np.int8)
    y = partition(x, [4]).dot(w, preferred_element_type=jnp.int32)
    assert_array_equal(y.data, np.full((4, 2), 30000, np.int32), strict=True)

    def loss(x, w):
        return partition(x, [3]).dot(w, preferred_element_type=jnp.float32).data.sum()

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))
    assert (dx.dtype, dw.dtype, dx[0, 0], dw[0, 0, 0]) == (jnp.bfloat16, jnp.bfloat16, 200, 300)


def test_precision_is_resolved_when_bound():
    with jax.default_matmul_precision("highest"):
        (eqn,) = jax.make_jaxpr(grouped_dot)(whole(M, K), whole(G, K, N), OFFSETS).eqns
    assert eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2


# Ragged.


def test_partition_copies_nothing_and_new_extents_do_not_recompile():
    x, w = jnp.asarray(whole(M, K)), whole(G, K, N)
    assert combine(partition(x, EXTENTS)) is x
    traces = []

    @jax.jit
    def product(extents):
        traces.append(extents)
        return partition(x, extents) @ w

    for extents in (EXTENTS, EXTENTS[::-1]):
        r = product(extents.astype(np.uint8))
        assert r.shape == (G, None, N)
        assert_array_equal(combine(r), numpy_loop(x, w, spans_of(extents)))
    assert len(traces) == 1


def test_components_and_the_padded_view():
    arrays = [whole(2, 3), whole(2, 0), whole(2, 1)]
    r = as_nested(arrays, axis=-1)
    assert_trees_equal(r.components(), arrays)
    assert_trees_equal(jax.jit(lambda: as_nested(arrays, 1).components())(), arrays)
    for (values, mask), length in (
        (r.padded(fill=9), 3),
        (jax.jit(lambda r: r.padded(fill=9))(r), 4),
    ):
        assert_array_equal(mask, np.arange(length) < np.array([[3], [0], [1]]))
        rows = [np.pad(a, ((0, 0), (0, length - a.shape[1])), constant_values=9) for a in arrays]
        assert_array_equal(values, np.stack(rows, 1), strict=True)


def layer(r, w, bias, scale):
    gate, up = (r @ w + bias).map(lambda y: jnp.split(y, 2, -1))
    h = 1 - gate.map(jax.nn.relu) * up * scale / 2
    return h.data, h.sum(), r.T @ h


def layer_by_loop(x, w, bias, scale, spans):
    rows, sums, products = 0, [], []
    w, bias = w.reshape(-1, K, N), bias.reshape(-1, N)
    for i, (a, b) in enumerate(spans):
        gate, up = jnp.split(x[a:b] @ w[i] + bias[i], 2, -1)
        h = 1 - jax.nn.relu(gate) * up * scale / 2
        rows += jnp.pad(h, ((a, len(x) - b), (0, 0)))
        sums.append(h.sum(0))
        products.append(x[a:b].T @ h)
    return rows, jnp.stack(sums), jnp.stack(products)


LAYOUTS = {
    "one level": (partition, EXTENTS, spans_of(EXTENTS)),
    "two levels": (partition, [[4, 0], [9, 7]], spans_of([4, 0, 9, 7])),
    "divided again": (
        lambda x, extents: partition(partition(x, [10, 12]), extents),
        [[4, 3], [0, 9]],
        [(0, 4), (4, 7), (10, 10), (10, 19)],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layer_and_its_gradient_ignore_rows_of_no_component(name):
    divide, extents, spans = LAYOUTS[name]
    extents = np.array(extents)
    x = np.full((M, K), np.nan, np.float32)
    for a, b in spans:
        x[a:b] = whole(b - a, K)
    args = x, whole(*extents.shape, K, N), whole(*extents.shape, N), np.float32([3])

    def with_gradient(fn, *args):
        def loss(*args):
            results = [y.ravel() for y in fn(*args)]
            return sum(jnp.sum(y**2) for y in results), results

        return jax.grad(loss, (0, 1, 2, 3), has_aux=True)(*args)

    actual = jax.jit(lambda e: with_gradient(lambda x, *p: layer(divide(x, e), *p), *args))(extents)
    expected = jax.jit(partial(with_gradient, partial(layer_by_loop, spans=spans)))(*args)
    assert_trees_equal(actual, expected)


def test_vmap_of_a_second_derivative_over_extents():
    x, w, bias = whole(9, K), whole(2, K, N), whole(2, N)
    extents = np.array([[2, 6], [9, 0]])

    def curvature(fn):
        return jax.hessian(lambda bias: jnp.sum(fn(bias) ** 2))(bias)

    def ours(e):
        return curvature(lambda bias: ((partition(x, e) @ w + bias) ** 2).sum())

    def theirs(e):
        def sums(bias):
            pieces = ((x[a:b] @ w[i] + bias[i]) ** 2 for i, (a, b) in enumerate(spans_of(e)))
            return jnp.stack([piece.sum(0) for piece in pieces])

        return curvature(sums)

    expected = jax.jit(lambda: jnp.stack([theirs(e) for e in extents]))()
    assert_array_equal(jax.jit(jax.vmap(ours))(extents), expected)


def test_a_ragged_axis_between_others():
    x, w, value = whole(2, M, K), whole(G, K, N), whole(2, G, K)
    spans = spans_of(EXTENTS)

    @jax.jit
    def results(extents):
        r = partition(x, extents, axis=1)
        return combine(r @ w), r.sum(), combine(r.broadcast(value)), combine(r * value[:, :, None])

    spread = np.pad(np.repeat(value, EXTENTS, 1), ((0, 0), (0, M - EXTENTS.sum()), (0, 0)))
    product = np.stack([numpy_loop(rows, w, spans) for rows in x])
    sums = np.stack([x[:, a:b].sum(1) for a, b in spans], 1)
    assert_trees_equal(results(EXTENTS), (product, sums, spread, x * spread))


def test_sums_and_their_transposes_use_no_scatter():
    def loss(bias):
        return (partition(whole(M, N), EXTENTS) * bias).sum().sum()

    assert "scatter" not in str(jax.make_jaxpr(jax.grad(loss))(whole(G, N)))


def test_many_components():
    extents = np.abs(whole(300, dtype=np.int32))
    spread = jax.jit(lambda e: partition(np.zeros(extents.sum()), e).broadcast(np.arange(300)))
    assert_array_equal(spread(extents).data, np.repeat(np.arange(300), extents))


@pytest.mark.parametrize(("rows", "groups"), [(0, 2), (4, 0)])
def test_no_rows_or_no_components(rows, groups):
    @jax.jit
    def results(extents):
        r = partition(whole(rows, K), extents)
        return layer(r, whole(groups, K, N), whole(groups, N), 1.0), r.padded(2)[0]

    shapes = ((rows, 1), (groups, 1), (groups, K, 1)), (groups, 2, K)
    zeros = partial(np.zeros, dtype=np.float32)
    expected = tuple(map(zeros, shapes[0])), zeros(shapes[1])
    assert_trees_equal(results(np.zeros(groups, np.int32)), expected)


def test_group_offset():
    x, w = whole(M, K), whole(2, K, N)
    product = jax.jit(lambda first: combine(partition(x, EXTENTS).dot(w, group_offset=first)))
    spans = dict(enumerate(spans_of(EXTENTS)))
    for first in (0, 3, 4, -1, 2**31 - 1, -(2**31)):
        held = [spans.get(first + i, (0, 0)) for i in range(2)]
        assert_array_equal(product(first), numpy_loop(x, w, held))


def test_experts_within_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("device",))
    x, w, extents = whole(M, K), whole(4, K, N), np.array([5, 0, 9, 7])

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("device"), jax.P()), out_specs=jax.P())
    def product(x, w, extents):
        first = lax.axis_index("device") * len(w)
        return lax.psum(combine(partition(x, extents).dot(w, group_offset=first)), "device")

    y, pull = jax.vjp(lambda x, w: jax.jit(product)(x, w, extents), x, w)
    ct, spans = np.asarray(y), spans_of(extents)
    assert_array_equal(y, numpy_loop(x, w, spans))
    expected = numpy_loop(ct, w, spans, "rows_transposed"), numpy_loop(x, ct, spans, "contraction")
    assert_trees_equal(pull(y), expected)


def test_dividing_again_is_undone_by_combine_and_checked():
    outer = partition(np.arange(8), [3, 5])
    inner = partition(outer, [[1, 1], [2, 3]])
    assert [[c.tolist() for c in row] for row in inner.components()] == [
        [[0], [1]],
        [[3, 4], [5, 6, 7]],
    ]
    assert combine(inner).extents.tolist() == [3, 5]
    assert inner.narrow(1, 2).sum().tolist() == [1, 7]
    error, r = jax.jit(checkify.checkify(partial(partition, outer)))(jnp.array([[2, 2], [1, 1]]))
    assert "[3 5] rows" in error.get()
    assert r.extents.tolist() == [[2, 1], [1, 1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: partition(r.data, [1.0, 2.0]), TypeError, r"integer .* \[1.0, 2.0\]"),
        (lambda r: partition(r.data, [True]), TypeError, r"integer .* \[True\]"),
        (lambda r: jax.jit(partition)(r.data, jnp.ones(2)), TypeError, r"float32\[2\]"),
        (lambda r: partition(r.data, 3), ValueError, "scalar 3"),
        (lambda r: jax.jit(partition)(r.data, 3), ValueError, "scalar"),
        (lambda r: partition(r.data, [3], axis=2), ValueError, r"axis 2, .* \(6, 3\)"),
        (lambda r: partition(r.data, [3, -1]), ValueError, r"negative.* \[3, -1\]"),
        (lambda r: partition(r.data, jnp.array([3, 4])), ValueError, r"\[3, 4\] sum to 7.* 6 rows"),
        (lambda r: partition(r.data, np.array([2**32])), ValueError, "4294967296"),
        (lambda r: partition(r, [1, 2]), ValueError, r"already ragged.* \[1, 2\]"),
        (lambda r: partition(r, [[1], [2]], axis=1), ValueError, "axis 0 is already ragged"),
        (lambda r: partition(r, [[3], [1]]), ValueError, r"\[3, 1\], past the \[2, 4\] rows"),
        (lambda r: r @ whole(3, 3, 2), ValueError, r"2 components.* \(3, 3, 2\) count 3"),
        (lambda r: r @ whole(2, 4, 2), ValueError, r"\[6,3\].* \(2, 4, 2\)"),
        (lambda r: r @ r, ValueError, r"r.T @ s"),
        (lambda r: r.T @ whole(5, 2), ValueError, r"6 rows .* \(5, 2\)"),
        (lambda r: r.dot(whole(2, 3, 2), group_offset=1), ValueError, "offset 1 run past the 2"),
        (lambda r: r.dot(whole(1, 3, 2), group_offset=-1), ValueError, "offset .* -1"),
        (lambda r: r + whole(6, 3), ValueError, r"\(2, 3\).* shape \(6, 3\)"),
        (lambda r: r + partition(r.data, [4, 2]), ValueError, r"\[2, 4\] .* \[4, 2\]"),
        (lambda r: r.broadcast(whole(3, 3)), ValueError, r"\(2,\) .* \(3, 3\)"),
        (lambda r: r.map(lambda x: x[1:]), ValueError, r"6 rows .* \(5, 3\)"),
        (lambda r: jax.jit(Ragged.components)(r), TypeError, "padded"),
        (lambda r: jax.vmap(lambda _: r)(np.zeros(4)).sum(), ValueError, r"stack of \(4,\)"),
        (lambda r: combine(r.data), TypeError, "needs a Ragged"),
        (lambda r: as_nested([]), ValueError, "at least one"),
        (lambda r: as_nested([r.data, r.data.T]), ValueError, r"\(6, 3\), \(3, 6\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(partition(whole(6, 3), [2, 4]))


# Rows of no component, and values that all rows share.

SINGULAR_AT_ZERO = {
    "reciprocal": lambda x, gain: gain / x,
    "logarithm": lambda x, gain: jnp.log(x) * gain,
    "layer norm": lambda x, gain: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gain,
    "root of a product": lambda x, gain: jnp.sqrt(x * gain),
}
SHARING = {
    "operand": lambda r, op, gain: r.map(op, gain),
    "closure": lambda r, op, gain: r.map(lambda x: op(x, gain)),
}
POSITIVE = np.arange(1.0, 15, dtype=np.float32).reshape(7, 2) ** 2
GAIN = np.array([2, 3], np.float32)


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize("op", SINGULAR_AT_ZERO.values(), ids=SINGULAR_AT_ZERO)
def test_rows_of_no_component_add_nothing_to_a_shared_gradient(op, share):
    @jax.jit
    def ragged(x, gain, extents):
        gaps = partition(partition(x, [4, 3]), extents)
        return share(gaps, op, gain).sum().sum()

    gradient = jax.jit(jax.grad(ragged, (0, 1)))
    for extents, rows in (([[0, 0], [1, 1]], [4, 5]), ([[2, 1], [0, 1]], [0, 1, 2, 4])):
        rows = np.array(rows)
        x = jnp.full_like(POSITIVE, np.nan).at[rows].set(POSITIVE[rows])
        want = jax.grad(lambda x, gain, rows=rows: op(x[rows], gain).sum(), (0, 1))(x, GAIN)
        got = gradient(x, GAIN, np.array(extents))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, want)
    assert not any(np.any(x) for x in gradient(POSITIVE, GAIN, np.zeros((2, 2), np.int32)))


def test_operators_and_second_derivatives_ignore_those_rows():
    def ragged(scale, x):
        r = partition(x, [2, 3])
        return (scale / r + r**-scale).sum().sum()

    def plain(scale, x):
        return (scale / x[:5] + x[:5] ** -scale).sum()

    def mixed(fn):
        return jax.grad(lambda scale: jax.grad(fn, 1)(scale, POSITIVE).sum())

    for derive in (lambda fn: partial(jax.hessian(fn), x=POSITIVE), mixed):
        got, want = (jax.jit(derive(fn))(0.5) for fn in (ragged, plain))
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_device_without_rows_adds_nothing_to_a_shared_gradient():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d"), jax.P("d")), out_specs=jax.P())
    def total(gain, x, extents):
        return lax.psum((gain / partition(x, extents)).sum().sum(), "d")

    got = jax.jit(jax.grad(total))(GAIN, POSITIVE[:6], np.array([0, 2]))
    np.testing.assert_allclose(got, (1 / POSITIVE[3:5]).sum(0), rtol=1e-6)


def test_map_takes_a_function_that_cannot_be_traced():
    doubled = partition(POSITIVE, [1, 2]).map(lambda x: np.asarray(x) * 2)
    assert_array_equal(combine(doubled), np.where(np.arange(7)[:, None] < 3, POSITIVE * 2, 0))


def test_equality_is_elementwise_and_false_in_rows_of_no_component():
    r = partition(np.array([0, 1, 2, 0, 0]), [1, 3])
    assert combine(r == 0).tolist() == [True, False, False, True, False]
    assert combine(np.array([0, 2]) != r).tolist() == [False, True, False, True, False]
    assert combine((r == r * r) & ~(r == 0)).tolist() == [False, True, False, False, False]
    assert r != "text" and r in {r}
    with pytest.raises(ValueError, match="ambiguous"):
        bool(r == r)
