"""Programs on meshes, as one device's program: on eight CPU devices, and compiled for H100s."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import fusion
from benchmarks import meshes
from fusion.meshes import propagation, regions, rehearsal
from fusion.meshes.traffic import bytes_in, collective_bytes
from pallas_kernels import backends
from tests.support import h100
from tests.support.fusing import integers, kernels
from tests.support.harness import assert_same, cross_compiles

fuse = functools.partial(fusion.fuse, backend="triton", interpret=True, strict=True)
X, W, V = jax.device_get((integers(16, 32), integers(32, 64), integers(64, 32)))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BOTH = ("data", "model")


def mesh_of(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 4)), BOTH, axis_types=(kind, kind))


def on(*spec):
    return NamedSharding(mesh_of(), P(*spec))


def place(arrays, specs, kind=AxisType.Auto):
    return [
        jax.device_put(x, NamedSharding(mesh_of(kind), s))
        for x, s in zip(arrays, specs, strict=True)
    ]


def compare(fused, plain, *args, **options):
    """Asserts the results, the shardings and the traffic of plain `jit`. Counts the launches."""
    lowered = jax.jit(fused, **options).lower(*args)
    ours, theirs = lowered.compile(), jax.jit(plain, **options).lower(*args).compile()
    actual, expected = ours(*args), theirs(*args)
    assert_same(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    assert collective_bytes(ours).total() <= 1.05 * collective_bytes(theirs).total()
    return len(kernels(lowered))


def sizes(fn, *args):
    report = fusion.explain(fn, *args, backend="triton")
    return [(f.gemm.m, f.gemm.n, f.gemm.k) for f in report.fusions]


def mlp(x, w, v):
    return jax.nn.relu((x + 1) @ w) @ v * 2


def gradient(fn):
    return jax.grad(lambda x, *weights: (fn(x, *weights) * x).sum(), (1, 2))


# The shardings of X, W and V, and the sizes of one device's two products.
STYLES = {
    "data": ((P(BOTH), P(), P()), [(2, 64, 32), (2, 32, 64)]),
    "fsdp": ((P(BOTH), P(BOTH), P(BOTH)), [(2, 64, 32), (2, 32, 64)]),
    "tensor": ((P(), P(None, BOTH), P(BOTH)), [(16, 8, 32), (16, 32, 8)]),
    "mixed": ((P("data"), P(*BOTH), P(("model", "data"))), [(8, 16, 32), (8, 32, 16)]),
}


@pytest.mark.parametrize("style", [slow("data"), slow("fsdp"), slow("tensor"), "mixed"])
def test_an_mlp_and_its_gradient_are_fused_at_a_shards_size(style):
    specs, expected = STYLES[style]
    args = place((X, W, V), specs)
    assert sizes(mlp, *args) == expected
    assert compare(fuse(gradient(mlp)), gradient(mlp), *args) == 4


@pytest.mark.slow
def test_regions_that_grad_splits_and_that_a_loop_holds_are_fused():
    def layers(layer, x, w, v):
        return lax.scan(lambda x, _: (jnp.sign(layer(x, w, v)), None), x, length=2)[0]

    args = place((X, W, V), STYLES["mixed"][0])
    assert compare(gradient(fuse(mlp)), gradient(mlp), *args) >= 4
    assert compare(*(functools.partial(layers, f) for f in (fuse(mlp), mlp)), *args) == 2


def test_shardings_may_come_from_jit_or_from_constraints():
    def constrained(x, w, v):
        return mlp(lax.with_sharding_constraint(x, on(BOTH)), w, v)

    given = on("data"), on(None, "model"), on("model")
    assert compare(fuse(mlp), mlp, X, W, V, in_shardings=given, out_shardings=on(None, BOTH)) == 2
    assert sizes(jax.jit(mlp, in_shardings=given), X, W, V) == STYLES["mixed"][1]
    assert sizes(constrained, X, W, V) == STYLES["data"][1]


@pytest.mark.slow
def test_flax_logical_axes_shard_a_model():
    import flax.linen as nn

    def model(x, w, v):
        hidden = nn.with_logical_constraint(x @ w, ("batch", "mlp"))
        return jnp.abs(hidden) @ v

    with jax.set_mesh(mesh_of()), nn.logical_axis_rules([("batch", "data"), ("mlp", "model")]):
        assert compare(fuse(model), model, X, W, V) == 2
        assert sizes(model, X, W, V) == STYLES["mixed"][1]


def test_each_call_of_one_function_has_its_own_shardings():
    layer = jax.jit(lambda x, w: lax.fori_loop(0, 1, lambda _, y: y + x @ w, jnp.zeros((16, 64))))

    def twice(a, b, w):
        return layer(a, w), layer(b, w)

    args = place((X, X, W), (P("data"), P("model"), P()))
    assert sorted(sizes(twice, *args)) == [(4, 64, 32), (8, 64, 32)]
    assert compare(fuse(twice), twice, *args) == 2


TABLE = np.arange(16 * 64, dtype=np.float32).reshape(16, 64) % 5
ROWS = np.array([3, 1, 4, 1, 5, 9, 2, 6])
KEY = np.array([0, 7], np.uint32)


def around(name, fn, absorbs=None, make=pytest.param):
    """`fn` takes a product whose rows are cut over "data" and whose columns over "model"."""
    return make(fn, absorbs, id=name)


@pytest.mark.parametrize(
    ("fn", "absorbs"),
    [
        around("positions", lambda y: jnp.tril(y, 9), "iota"),
        around("constant", lambda y: y * TABLE + np.arange(64.0), "mul"),
        around("reductions", lambda y: (y.sum(0), y.max(1), y.min(), y.argmax(1)), "reduce_sum"),
        around("part_of_an_axis", lambda y: y.reshape(16, 2, 32).swapaxes(0, 1) * 2, "transpose"),
        around("uneven", lambda y: jnp.abs(y[:15, :61]) + 1),
        around("random", lambda y: y * jax.random.bernoulli(KEY, shape=y.shape), make=slow),
        around("across_devices", lambda y: jnp.roll(y, 3, 1).cumsum(0)[::-1], make=slow),
        around("flat", lambda y: y.reshape(-1).reshape(64, 16), make=slow),
        around("joined", lambda y: (jnp.concatenate([y, y], 1), jnp.stack([y, -y])), make=slow),
        around("padded", lambda y: jnp.pad(y[:, None], ((0, 0), (1, 2), (0, 0))), make=slow),
        around("labels", lambda y: jnp.take_along_axis(y, np.tile(ROWS, 2)[:, None], 1), make=slow),
        around("scattered", lambda y: jnp.zeros((16, 64)).at[np.tile(ROWS, 2)].add(y), make=slow),
        around("sorted", lambda y: (jnp.sort(y, 1), lax.top_k(y, 2)[0]), make=slow),
        around("updated", lambda y: lax.dynamic_update_slice(y, y[:2], (5, 0)), make=slow),
        around("special", lambda y: jnp.round(lax.erf(y) + jnp.square(y)), "square", make=slow),
        around("unused", lambda y: (y, jnp.ones((16, 64)), 3.0), make=slow),
    ],
)  # fmt: skip
def test_work_around_a_sharded_product(fn, absorbs):
    def program(x, w):
        return fn(x @ w)

    args = place((X, W), (P("data"), P(None, "model")))
    with jax.set_mesh(mesh_of()):
        assert compare(fuse(program), program, *args) == 1
        if absorbs:
            assert absorbs in fusion.explain(program, *args, backend="triton").fusions[0].absorbed


def _scanned(x, stack):
    body = jax.checkpoint(lambda x, w: (jnp.clip(x @ w, -1, 1), x.sum()))
    return jax.grad(lambda stack: sum(y.sum() for y in lax.scan(body, x, stack)))(stack)


def _looped(x, stack):
    return lax.while_loop(
        lambda c: c[0] < 2 + c[1].min() * 0, lambda c: (c[0] + 1, c[1] @ stack[0]), (0, x)
    )


def _branched(x, stack):
    return lax.cond(x.sum() < 99, lambda: x @ stack[0], lambda: jnp.zeros_like(x))


def _mapped(x, stack):
    double = jax.shard_map(
        lambda x: x @ jnp.eye(32) * 2, mesh=mesh_of(), in_specs=P(BOTH), out_specs=P(BOTH)
    )
    jax.debug.callback(lambda _: None, x.sum())
    return double(x @ stack[0])


@pytest.mark.parametrize(
    ("fn", "spec"),
    [
        (_scanned, P(None, BOTH)),
        slow(_scanned, P("data")),
        slow(_looped, P(None, BOTH)),
        slow(_branched, P(None, BOTH)),
        slow(_mapped, P(None, BOTH)),
    ],
)
def test_bodies_run_on_shards(fn, spec):
    assert compare(fuse(fn), fn, *place((X, integers(2, 32, 32)), (P(BOTH), spec)))


def test_a_constant_that_is_sharded_stays_so():
    (w,) = place([W], [P(None, "model")])

    def fn(x):
        return x @ w + TABLE

    assert compare(fuse(fn), fn, *place([X], [P("data")])) == 1


@pytest.mark.parametrize("specs", [(P("data"), P()), slow((P(), P("data")))])
@pytest.mark.parametrize(
    "call",
    [jax.checkpoint, fuse, slow(jax.jit), slow(functools.partial(jax.jit, out_shardings=P()))],
)
def test_a_tangent_may_be_sharded_unlike_its_primal(call, specs):
    def tangents(call, x, w, t):
        return jax.jvp(lambda x: call(lambda x, w: jax.vmap(jnp.dot)(x, w) * 2)(x, w), (x,), (t,))

    primal, tangent = specs
    arrays = X.reshape(2, 8, 32), V.reshape(2, 32, 32), X[::-1].reshape(2, 8, 32)
    args = place(arrays, (primal, primal, tangent), AxisType.Explicit)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        fused = fuse(functools.partial(tangents, call))
        plain = functools.partial(tangents, jax.jit if call is fuse else call)
        assert compare(fused, plain, *args) == 2


def test_two_meshes_of_the_same_devices_may_meet():
    line = NamedSharding(Mesh(np.array(jax.devices("cpu")), "all"), P("all"))
    args = jax.device_put(X, line), *place([W], [P()])
    assert compare(fuse(jnp.dot), jnp.dot, *args) == 1


def test_idle_devices_share_a_contraction_as_they_do_under_xla():
    args = place((X, W), (P("data"), P("data")))
    assert sizes(jnp.dot, *args) == [(8, 64, 8)]


@pytest.mark.parametrize("way", ["fuse", slow("enable")])
def test_attention_and_its_gradient_are_chains_on_each_devices_heads(way):
    def attention(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        weights = jax.nn.softmax(jnp.where(jnp.tri(96, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    step = jax.grad(lambda *args: jnp.square(attention(*args)).sum(), (0, 1, 2))
    whole = list(np.random.default_rng(0).normal(size=(3, 2, 96, 4, 16)).astype(np.float32) / 2)
    args = place(whole, [P("data", None, "model")] * 3)
    alone, spread = (fusion.explain(step, *a, backend="triton").fusions for a in (whole, args))
    assert len(spread) == len(alone) < 6
    assert max(result.array.size for f in spread for result in f.gemm.results) < 96 * 96
    expected = jax.jit(step)(*args)
    with fusion.enable(backend="triton", interpret=True) if way == "enable" else fusion.disable():
        lowered = jax.jit(step if way == "enable" else fuse(step)).lower(*args)
    assert len(kernels(lowered)) == len(spread)
    for x, y in zip(lowered.compile()(*args), expected, strict=True):
        assert np.linalg.norm(x - y) < 2**-8 * np.linalg.norm(y)  # The kernels multiply in TF32.


# Grouped products and gathers.

GROUPS = np.array([5, 0, 7, 3], np.int32)


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        slow(AxisType.Explicit, (P("data"), P(None, None, "model"))),
        (AxisType.Explicit, (P("data"), P("model"))),
        slow(AxisType.Explicit, (P("data", "model"), P(None, "model"))),
        slow(AxisType.Auto, (P("data"), P(None, None, "model"))),
        slow(AxisType.Auto, (P("data"), P("model"))),
    ],
)
@pytest.mark.slow
def test_a_grouped_product_and_its_gradient_need_no_shard_map(kind, specs):
    def fn(x, w):
        y, pull = jax.vjp(lambda x, w: fusion.partition(x, GROUPS).dot(w).data, x, w)
        return y, pull(y)

    whole = X, jax.device_get(integers(4, 32, 64))
    args, expected = place(whole, specs, kind), jax.jit(fn)(*whole)
    with jax.set_mesh(mesh_of(kind)):
        assert compare(fuse(fn), fn, *args) == 3
        assert_same(jax.jit(fn)(*args), expected)


@pytest.mark.parametrize("specs", [(P("data"), P(None, None, "model")), slow((P(), P("model")))])
def test_ragged_dot_is_fused_on_an_automatic_mesh(specs):
    args = *place((X, integers(4, 32, 64)), specs), GROUPS
    assert compare(fuse(lax.ragged_dot), lax.ragged_dot, *args) == 1


@pytest.mark.parametrize(("table", "is_absorbed"), [(P(), True), slow(P("model"), False)])
def test_a_gather_of_sharded_rows_needs_no_shard_map(table, is_absorbed):
    def fn(x, rows, w):
        return x.at[rows].get(out_sharding=P("data")) @ w

    args = place((X, ROWS, W), (table, P("data"), P(None, "model")), AxisType.Explicit)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert compare(fuse(fn), fn, *args) == 1
        (planned,) = fusion.explain(fn, *args, backend="triton").fusions
    assert ("gather" in planned.absorbed) == is_absorbed


STRAYS = np.array([0, 63, 64, -1, 15, 16, 99, -70] * 2, np.int32)


@pytest.mark.parametrize("mode", ["fill", slow("clip")])
def test_labels_in_a_sharded_vocabulary_are_found_inside_the_kernel(mode):
    def picked(x, w, labels):
        return jnp.take_along_axis(x @ w, labels[:, None], 1, mode=mode, fill_value=7)

    def pulled(x, w, labels):
        return jax.grad(lambda w: (picked(x, w, labels) * x[:, :1]).sum())(w)

    args = place((X, W, STRAYS), (P("data"), P(None, "model"), P("data")))
    assert compare(fuse(picked), picked, *args) == compare(fuse(pulled), pulled, *args) == 1
    (planned,) = fusion.explain(picked, *args, backend="triton").fusions
    assert max(result.array.size for result in planned.gemm.results) < 8 * 16


# Writes in place.

KEYS = np.array([0, 47, 48, -1, 11, 12, 2**31 - 1, -70] * 2, np.int32)


def _overwritten(monkeypatch):
    """A list that gets, for each kernel that is built, how many inputs it writes over."""
    counts, build = [], backends.build

    def counting(gemm, *rest):
        counts.append(len(gemm.updates))
        return build(gemm, *rest)

    monkeypatch.setattr(backends, "build", counting)
    return counts


@pytest.mark.parametrize("way", ["fuse", slow("enable"), slow("inner jit")])
def test_a_donated_shard_is_written_in_place(way, monkeypatch):
    def fn(x, w, kept, donated):
        return x @ w + donated + kept

    whole, counts = (X, W, TABLE, 2 * TABLE), _overwritten(monkeypatch)
    args = place(whole, (P("data"), P(None, "model"), P(*BOTH), P(*BOTH)))
    inner = jax.jit(fuse(fn), out_shardings=on(*BOTH))
    step = {"fuse": fuse(fn), "enable": fn, "inner jit": lambda *args: inner(*args)}[way]
    with fusion.enable(backend="triton", interpret=True) if way == "enable" else fusion.disable():
        assert_same(jax.jit(step, donate_argnums=3)(*args), fn(*whole))
    assert set(counts) == {1}
    (kernel,) = fusion.explain(jax.jit(fn, donate_argnums=3), *args, backend="triton").fusions
    assert [kernel.arguments[update.base] for update in kernel.gemm.updates] == [3]


@pytest.mark.parametrize(
    ("table", "mode"), [(P(), "drop"), slow(P("model"), "clip"), slow(P(None, "model"), "drop")]
)
def test_each_device_sums_its_own_rows_by_key(table, mode):
    def fn(x, w, sums, keys):
        return sums.at[keys].add(x @ w, mode=mode)

    args = place((X, W, integers(48, 64), KEYS), (P("data"), P(), table, P("data")))
    assert compare(fuse(fn), fn, *args) == 1
    assert "scatter-add" in fusion.explain(fn, *args, backend="triton").fusions[0].absorbed


def test_each_sequence_writes_its_own_heads_into_a_cache():
    def fn(x, w, caches, starts):
        def write(cache, row, start):
            return lax.dynamic_update_slice(cache, row[None], (start, start))

        return jax.vmap(write)(caches, x @ w, starts)

    specs = P("data"), P(None, "model"), P("data", None, "model"), P("data")
    args = place((X, W, integers(16, 13, 64), KEYS), specs)
    assert compare(fuse(fn), fn, *args) == 1
    assert fusion.explain(fn, *args, backend="triton").fusions[0].gemm.updates


def _independent_layers(x, *weights):
    return [jnp.abs(x @ w) for w in weights]


def test_a_gather_waits_until_the_last_but_one_has_been_used():
    weights = [integers(32, 64, seed=seed) for seed in range(4)]
    args = place((X, *weights), [P(BOTH)] * 5)
    fused = fuse(_independent_layers)
    assert compare(fused, _independent_layers, *args) == 4
    text = jax.jit(fused).lower(*args).as_text()
    # The barriers around a kernel have one operand each.
    assert len(re.findall(r"optimization_barrier %\S+, ", text)) == 2


@cross_compiles
@pytest.mark.slow
def test_few_gathered_weights_are_held_at_once():
    sharding = NamedSharding(Mesh(np.array(h100.devices(8)), "data"), P("data"))
    x, w = (
        jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16, sharding=sharding) for rows in (8192, 4096)
    )
    fused = fusion.fuse(_independent_layers, backend="mosaic", strict=True)
    memory = jax.jit(fused).lower(x, *[w] * 6).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 2 * w.size


# What is left to XLA.


def test_a_product_that_xla_reshards_more_cheaply_is_left_to_it():
    def fn(x, w):
        return lax.with_sharding_constraint(x @ w, on(None, "data"))

    args = place((integers(16, 64), integers(64, 256)), (P(*BOTH), P(None, "data")))
    assert not compare(fuse(fn, strict=False), fn, *args)
    with pytest.raises(fusion.NotFusedError, match=r"test_meshes.py.*moves fewer bytes"):
        fuse(fn)(*args)


@pytest.mark.parametrize(("failures", "left"), [(1, 1), slow(2, 2)])
def test_a_plan_that_moves_more_gives_up_products(failures, left, monkeypatch):
    factors, outcome = iter([1, *[2] * failures]), rehearsal.outcome

    def inflated(*args):
        true = outcome(*args)
        return dataclasses.replace(true, moved=true.moved * next(factors, 1))

    monkeypatch.setattr(rehearsal, "outcome", inflated)
    args = place((X, W, V), (P(BOTH), P(BOTH), P()))
    report = fusion.explain(mlp, *args, backend="triton")
    assert ["would move" in reason.why for reason in report.declined] == [True] * left
    factors = iter([1, *[2] * failures])
    assert compare(fuse(mlp, strict=False), mlp, *args) == 2 - left


def test_traffic_that_moves_into_a_loop_is_refused():
    plain = rehearsal.Outcome(moved=1000, repeated=100, results=[])
    assert not regions._objection(plain, plain)
    assert "loops" in regions._objection(dataclasses.replace(plain, repeated=200), plain).why


def test_a_fault_warns_and_gives_the_plain_program(monkeypatch):
    monkeypatch.setattr(propagation, "_PIPELINE", "builtin.module(no-such-pass)")
    args = place((X, W, V), STYLES["mixed"][0])
    with pytest.warns(fusion.KernelBuildWarning, match="no-such-pass"):
        assert not compare(fuse(mlp, strict=False), mlp, *args)


def test_bytes_are_counted_once_for_each_collective():
    text = """
      %a = (bf16[2,8]{1,0}, bf16[16,8]{1,0}) all-gather-start(%x), dimensions={0}
      %b = bf16[16,8]{1,0} all-gather-done(%a)
      %c = (f32[], /*index=1*/pred[3]{0}, f8e4m3fn[5]{0}) all-reduce(%y, %z, %w)
    """
    assert bytes_in(text) == {"all-gather": 256, "all-reduce": 12}


# Whole steps.


@pytest.mark.slow
def test_a_step_gives_plain_jits_results_on_eight_devices():
    name, kind = "vision_train", "fsdp_tensor"
    whole = jax.device_get(meshes.arguments(name, meshes.SMALL_SIZES[name]))
    args = jax.device_put(whole, meshes.shardings(name, whole, kind, jax.devices("cpu")))
    assert meshes.difference(name, args, "triton", interpret=True) < meshes.TOLERANCE


@cross_compiles
@pytest.mark.slow
def test_a_step_compiles_for_eight_h100s_with_no_more_traffic_or_memory():
    name = "decode"
    row = meshes.compare(name, "fsdp_tensor", h100.devices(8), meshes.SMALL_SIZES[name], "mosaic")
    assert row.products[1] >= 0.9 * row.products[0] and row.same_shardings
    assert row.moved[1] <= 1.05 * row.moved[0] and row.temp[1] <= row.temp[0]
