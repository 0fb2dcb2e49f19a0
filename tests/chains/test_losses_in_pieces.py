"""A loss over wide products runs in pieces of rows, and never stores its logits whole."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fusion
from analysis import idioms
from analysis.chains import plane
from analysis.pieces import alignment, driver
from analysis.program.graph import Graph, evaluate
from fusion import oracle
from tests.support import h100
from tests.support.fusing import fusing_on
from tests.support.harness import ON_GPU, kernels, on_cpu

BF16, F32 = jnp.bfloat16, jnp.float32
BATCH, TIME, WIDTH, WORDS = 2, 35, 12, 52
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture
def small_budget():
    with mock.patch.multiple(driver, HUGE=2000, PIECE=16 * WORDS, FEWEST_ROWS=1):
        yield


def logits(x, w, **kwargs):
    return jnp.dot(x, w, preferred_element_type=F32, **kwargs)


def plain(x, w, labels):
    return cross_entropy(logits(x, w), labels).mean()


def by_hand(x, w, labels):
    logs = jax.nn.log_softmax((x @ w).astype(F32)).reshape(-1, WORDS)
    return -logs[jnp.arange(labels.size), labels.ravel()].mean()


def smoothed(x, w, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, WORDS), 0.1)
    return optax.softmax_cross_entropy(logits(x, w), targets).mean()


def tied(x, w, labels):
    hidden = jnp.tanh(w.T[jnp.roll(labels, 1)] + x)
    return cross_entropy(jnp.einsum("btd,vd->btv", hidden, w.T).astype(F32), labels).mean()


def ignoring(x, w, labels):
    labels = jnp.where(labels % 3 == 0, -100, labels)
    weights = (labels >= 0) * jnp.linspace(1, 2, TIME)
    return (cross_entropy(logits(x, w), jnp.maximum(labels, 0)) * weights).sum() / weights.sum()


def capped_with_bias_and_z_loss(x, w, labels):
    z = 5 * jnp.tanh((logits(x, w) + w[0]) / 5)
    return (cross_entropy(z, labels) + 0.1 * jax.nn.logsumexp(z, -1) ** 2).mean()


def focal(x, w, labels):
    each = cross_entropy(logits(x, w), labels)
    return ((1 - jnp.exp(-each)) ** 2 * each).sum()


def shifted(x, w, labels):
    return cross_entropy(logits(x, w)[:, :-1], labels[:, 1:]).mean()


def capped_and_shifted_by_five(x, w, labels):
    z = jnp.tanh(logits(x, w))[:, :-5].reshape(-1, WORDS)
    return (cross_entropy(z, labels[:, 5:].ravel()) * jnp.arange(len(z))).mean()


def without_the_first(x, w, labels):
    return cross_entropy(logits(x, w)[:, 1:], labels[:, 1:]).mean()


def distilled(x, w, labels):
    teacher = lax.stop_gradient(jax.nn.softmax(logits(x[::-1], w)))
    return optax.softmax_cross_entropy(logits(x, w), teacher).mean()


def with_accuracy(x, w, labels):
    z = logits(x, w)
    return cross_entropy(z, labels).mean() + (z.argmax(-1) == labels).mean()


def indexed_by_batch_and_time(x, w, labels):
    logs = jax.nn.log_softmax(logits(x, w))
    return -logs[jnp.arange(BATCH)[:, None], jnp.arange(TIME), labels].mean()


def with_padded_words(x, w, labels):
    return cross_entropy(logits(x, w).at[..., -7:].set(-1e9), labels % (WORDS - 7)).mean()


def with_extremes(x, w, labels):
    z = logits(x, w)
    seen = lax.stop_gradient(z)
    extremes = seen.max() - (seen + 99).min() + seen.astype(jnp.float8_e4m3fn).max().astype(F32)
    return cross_entropy(z, labels).mean() + extremes


def paired_by_position(x, w, labels):
    """As a contrastive loss: a row's own column is left out, and its partner is the next."""
    z = logits(x.reshape(-1, WIDTH), w)
    logs = jax.nn.log_softmax(jnp.where(jnp.eye(*z.shape, dtype=bool), -1e9, z))
    return -(logs * jnp.eye(*z.shape, k=1)).sum() / len(z)


def paired_across_the_batch(x, w, labels):
    pairs = jnp.eye(BATCH * TIME, WORDS).reshape(BATCH, TIME, WORDS)
    return optax.softmax_cross_entropy(logits(x, w), pairs).mean()


def assert_agrees(run, written, args):
    """On a CPU, where XLA rounds to TF32 in neither program."""
    expected = jax.tree.leaves(on_cpu(written, *args))
    for ours, theirs in zip(on_cpu(run, *args), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * np.abs(theirs).max())


LOSSES = [
    *(by_hand, ignoring, capped_with_bias_and_z_loss, focal),
    *(paired_by_position, paired_across_the_batch),
    *(indexed_by_batch_and_time, with_padded_words, with_extremes),
    *(
        pytest.param(loss, marks=pytest.mark.slow)
        for loss in (plain, smoothed, tied, shifted, distilled, with_accuracy)
    ),
]


def arguments(dtype, width=WIDTH, rows=(BATCH, TIME), words=WORDS):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(*rows, width)), rng.normal(size=(width, words)) / math.sqrt(width)
    return jnp.asarray(x, dtype), jnp.asarray(w, dtype), jnp.asarray(rng.integers(0, words, rows))


def step(loss):
    return jax.value_and_grad(loss, (0, 1))


def in_pieces(fn, *args):
    """The rewritten function, and what was said of it."""
    graph = Graph(jax.make_jaxpr(fn)(*args))
    idioms.restate(graph, idioms.before_chains)
    taken, _ = driver.run_in_pieces(graph)

    def run(*arrays):
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)

    return run, taken


def largest_stored(jaxpr):
    """The size of the largest array that a product or a loop reads or writes."""
    sizes = [0]
    for op in Graph(jaxpr).ops:
        if op.name in ("dot_general", "scan"):
            sizes += (value.size for value in (*op.inputs, *op.outputs))
        if op.name == "scan":
            sizes.append(largest_stored(op.params["jaxpr"]))
    return max(sizes)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_keeps_its_gradients_and_has_no_logits(small_budget, loss):
    args = arguments(F32)
    run, taken = in_pieces(step(loss), *args)
    assert len(taken) == 1
    assert largest_stored(jax.make_jaxpr(run)(*args)) <= BATCH * TIME * WORDS // 2
    assert_agrees(run, step(loss), args)


@pytest.mark.parametrize("rows", [(1, 64), (1, 65), (1, 70), (2, 40)])
@pytest.mark.parametrize("loss", [plain, shifted, capped_and_shifted_by_five])
def test_long_sequences_are_cut_along_time(small_budget, loss, rows):
    args = arguments(F32, rows=rows)
    run, _ = in_pieces(step(loss), *args)
    assert largest_stored(jax.make_jaxpr(run)(*args)) <= math.prod(rows) * WORDS // 3
    assert_agrees(run, step(loss), args)


def looped_operands(fn, *args):
    run, taken = in_pieces(fn, *args)
    assert taken
    (loop,) = (eqn for eqn in jax.make_jaxpr(run)(*args).eqns if eqn.primitive.name == "scan")
    products = [op for op in Graph(loop.params["jaxpr"]).ops if op.name == "dot_general"]
    return [value for op in products for value in op.inputs]


def operand_types(fn, *args):
    return {str(value.dtype) for value in looped_operands(fn, *args)}


@pytest.fixture
def short_rows_are_padded(small_budget, monkeypatch):
    monkeypatch.setattr(alignment, "FEWEST_WORDS", 1)


@pytest.mark.parametrize("loss", [*LOSSES, capped_and_shifted_by_five])
def test_an_odd_vocabulary_is_padded_in_every_product(short_rows_are_padded, loss):
    args = arguments(F32)
    sizes = {size for value in looped_operands(step(loss), *args) for size in value.shape}
    assert 64 in sizes and WORDS not in sizes
    assert_agrees(in_pieces(step(loss), *args)[0], step(loss), args)


@pytest.mark.parametrize("rows", [(WORDS,), (2, WORDS), (WORDS, 2)])
def test_rows_may_be_as_many_as_the_words(short_rows_are_padded, rows):
    args = arguments(F32, rows=rows)
    run, taken = in_pieces(step(plain), *args)
    assert taken
    assert_agrees(run, step(plain), args)


def test_nothing_is_padded_where_there_can_be_no_loop(short_rows_are_padded):
    args = arguments(F32)
    run, taken = in_pieces(step(both_ways), *args)
    assert not taken and ",64]" not in str(jax.make_jaxpr(run)(*args))


@pytest.mark.parametrize("fewest_words", [1, 1024], ids=["padded", "not padded"])
def test_weights_that_are_cast_to_bf16_meet_a_rounded_cotangent(small_budget, fewest_words):
    def from_f32(x, w, labels):
        return plain(x, w.astype(BF16), labels)

    x, _, labels = arguments(BF16)
    with mock.patch.object(alignment, "FEWEST_WORDS", fewest_words):
        assert operand_types(step(from_f32), x, arguments(F32)[1], labels) == {"bfloat16"}


def test_a_cotangent_is_rounded_only_where_the_contract_allows(small_budget):
    def precise(x, w, labels):
        return cross_entropy(logits(x, w, precision="highest"), labels).mean()

    def wide_result(x, w, labels):
        return logits(jax.nn.softmax(logits(x, w)), w.T)

    assert operand_types(step(plain), *arguments(BF16)) == {"bfloat16"}
    assert operand_types(step(plain), *arguments(F32)) == {"float32"}
    assert "float32" in operand_types(step(precise), *arguments(BF16))
    assert "float32" in operand_types(wide_result, *arguments(BF16))


def root_of_mean(x, w, labels):
    return jnp.sqrt(plain(x, w, labels))


def both_ways(x, w, labels):
    z = logits(x, w)
    return jax.nn.logsumexp(z, (0, 1)).mean() + jax.nn.logsumexp(z, -1).mean()


def with_logits(x, w, labels):
    def loss(w):
        z = logits(x, w)
        return cross_entropy(z, labels).mean(), z

    return jax.grad(loss, has_aux=True)(w)


@pytest.mark.parametrize("fn", [plain, with_logits, step(root_of_mean), step(both_ways)])
def test_what_needs_all_the_rows_or_stores_none_is_left_alone(small_budget, fn):
    assert not in_pieces(fn, *arguments(F32))[1]


@pytest.mark.slow
@mock.patch.multiple(driver, HUGE=10**6, FEWEST_ROWS=1)
def test_each_shard_of_a_mesh_runs_its_own_loop():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "rows")
    if mesh.size < 2:
        pytest.skip("needs two devices")
    args = arguments(F32, width=264, rows=(2200,), words=1064)
    specs = jax.P("rows"), jax.P(), jax.P("rows")
    placed = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    fused = jax.jit(fusion.fuse(step(plain), interpret=not ON_GPU)).lower(*placed)
    assert "1100x1064" not in fused.as_text() and "2200x1064" not in fused.as_text()
    results = fused.compile()(*placed), jax.jit(step(plain))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


def test_a_loss_inside_a_shard_map_runs_in_pieces():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "rows")

    def local(x, w, labels):
        return lax.pmean(by_hand(x, w, labels), "rows")

    rows = jax.P("rows")
    mapped = jax.shard_map(
        step(local),
        mesh=mesh,
        in_specs=(rows, jax.P(), rows),
        out_specs=(jax.P(), (rows, jax.P())),
    )
    args = arguments(F32, width=4, rows=(4, TIME))
    with (
        mock.patch.multiple(driver, HUGE=2000, PIECE=16 * WORDS, FEWEST_ROWS=1),
        mock.patch.object(plane, "MAX_WIDTH", 1),  # Or a chain would hold these narrow products.
    ):
        assert "pieces of rows" in fusion.explain(mapped, *args).shortcuts[0].why
        results = jax.jit(fusion.fuse(mapped, interpret=not ON_GPU))(*args), jax.jit(mapped)(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


def test_the_report_says_why_logits_are_stored_whole():
    shapes = ((1, 16384, 1024), BF16), ((1024, 151936), BF16), ((1, 16384), jnp.int32)
    report = fusion.explain(step(without_the_first), *(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert "does not run in pieces, since slice mixes the rows" in report.details()


def test_small_logits_are_stored_whole():
    assert not in_pieces(step(plain), *arguments(F32))[1]


@pytest.mark.slow
@pytest.mark.parametrize("words", [1064, 1067])
def test_kernels_in_the_loop_meet_the_contract(words):
    args = arguments(BF16, width=264, rows=(1100,), words=words)
    with mock.patch.multiple(driver, HUGE=10**6, FEWEST_ROWS=1), fusing_on("auto") as fuse:
        (reason,) = fusion.explain(step(plain), *args).shortcuts
        assert "5 pieces of rows" in reason.why
        lowered = jax.jit(fuse(step(plain))).lower(*args)
        assert kernels(lowered) and "dot_general" not in lowered.as_text()
        oracle.check(step(plain), args, lowered.compile()(*args))


@pytest.mark.parametrize(
    "fused",
    [
        lambda fuse: fuse(step(plain)),
        pytest.param(lambda fuse: step(fuse(plain)), marks=pytest.mark.slow),
        pytest.param(lambda fuse: fuse(step(capped_with_bias_and_z_loss)), marks=pytest.mark.slow),
    ],
    ids=["inside", "outside", "capped"],
)
@pytest.mark.slow
def test_ten_gigabytes_of_logits_need_under_two(fused):
    shapes = ((8, 2048, 1024), BF16), ((1024, 151936), BF16), ((8, 2048), jnp.int32)
    fn = fused(functools.partial(fusion.fuse, measure=False))
    compiled = h100.compile_for_h100(fn, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**31
    in_loops, _, _ = compiled.as_text().partition("ENTRY")
    assert "input_transpose_fusion" not in in_loops
