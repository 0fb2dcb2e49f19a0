"""Sharded code on a mesh of one device gets the plan that it would with no mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import fusion
from tests.analysis.test_shortcuts import LARGE, bf16, s32
from tests.support import h100, harness


@pytest.fixture
def mesh():
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    return jax.make_mesh((1, 1), ("data", "model"), explicit, devices=jax.devices()[:1])


def adapted(x, w, a, b):
    return jax.nn.relu(x @ w + (x @ a) @ b)


def loss_gradient(x, w, labels):
    def loss(w):
        logits = (x @ w).astype(jnp.float32)
        picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    return jax.value_and_grad(loss)(w)


def beside_what_needs_the_mesh(fn):
    key = jax.random.key(0)

    def others():
        x = jax.device_put(jax.jit(lambda: jax.random.normal(key, (4, 4)))(), P("data"))
        summed = jax.shard_map(lambda x: lax.psum(x, "data"), out_specs=P())(x)
        return jax.new_ref(jnp.linalg.solve(summed, jnp.ones(4)))[...]

    return lambda *args: (fn(*args), others())


ROWS, COLUMNS, ADAPTER = P("data"), P(None, "model"), [bf16(2048, 16), bf16(16, 2048)]
REWRITTEN = {
    "adapter": (adapted, [bf16(8192, 2048), bf16(2048, 2048), *ADAPTER], [ROWS, COLUMNS, P(), P()]),
    "loss": (loss_gradient, [bf16(16384, 1024), bf16(1024, 65536), s32(16384)], [ROWS, P(), ROWS]),
    "retrieval": (*LARGE["retrieval"][1:3], [ROWS, P()]),
    "one_hot": (*LARGE["one_hot"][1:3], [COLUMNS, ROWS]),
    "fisher": (*LARGE["fisher"][1:3], [ROWS, ROWS]),
    "adapters": (*LARGE["adapters"][1:3], [ROWS, COLUMNS, P(), P()]),
}


def placed(args, specs, mesh):
    pairs = zip(args, specs, strict=True)
    return [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in pairs]


def plan(fn, args):
    report = fusion.explain(fn, *args)
    return [(k.name, k.config) for k in report.fusions], [x.why for x in report.shortcuts]


@pytest.mark.parametrize("fn, args, specs", REWRITTEN.values(), ids=REWRITTEN)
def test_the_plan_is_that_of_no_mesh(mesh, fn, args, specs):
    expected = plan(fn, args)
    with jax.set_mesh(mesh):
        assert any(expected) and plan(fn, placed(args, specs, mesh)) == expected


def test_what_needs_the_mesh_keeps_nothing_else_on_it(mesh):
    fn, args, specs = REWRITTEN["loss"]
    _, expected = plan(fn, args)
    with jax.set_mesh(mesh):
        assert plan(beside_what_needs_the_mesh(fn), placed(args, specs, mesh))[1] == expected
        both, x = beside_what_needs_the_mesh(jnp.dot), jnp.ones((16, 16))
        fused = jax.jit(fusion.fuse(both, backend="triton", interpret=True))
        assert fusion.explain(both, x, x, backend="triton").fusions
        harness.assert_same(fused(x, x), jax.jit(both)(x, x))


def test_a_fused_loss_keeps_its_gradient_and_not_its_logits(mesh):
    def loss(x, w):
        return jax.nn.logsumexp(jnp.dot(x, w, preferred_element_type=jnp.float32), 1).mean()

    with jax.set_mesh(mesh):
        args = placed([bf16(16384, 1024), bf16(1024, 65536)], [ROWS, COLUMNS], mesh)
        pullback = jax.eval_shape(lambda *xs: jax.vjp(fusion.fuse(loss), *xs)[1], *args)
    assert [x.shape for x in jax.tree.leaves(pullback)] == [x.shape for x in args]


@harness.cross_compiles
def test_a_rule_can_evaluate_indices_though_the_meshs_gpu_is_absent():
    def routed(x, experts, ws):
        order = jnp.argsort(experts.ravel())
        rows = jnp.repeat(jnp.arange(len(x)), 2)[order]
        y = lax.ragged_dot(x[rows], ws, jnp.bincount(experts.ravel(), length=len(ws)))
        return jnp.zeros_like(x).at[rows].add(y)

    mesh = jax.sharding.Mesh(np.array(h100.devices()), "data")
    with jax.set_mesh(mesh):
        args = placed([bf16(4096, 512), s32(4096, 2), bf16(8, 512, 512)], [ROWS, ROWS, P()], mesh)
        assert "dot_general" not in jax.jit(fusion.fuse(routed)).lower(*args).as_text()


def test_loops_keys_constants_reshards_and_effects_come_off_the_mesh(mesh):
    seen = []
    with jax.set_mesh(mesh):
        gains = jax.device_put(jnp.arange(32.0), P("model"))

        @jax.jit
        def layer(x, w):
            return jnp.tanh(jnp.dot(x, w, out_sharding=P("data", "model")) * gains / 32)

        def step(x, w):
            return jax.reshard(jax.checkpoint(layer)(x, w), ROWS), None

        def model(x, ws, rows, key):
            x = x.at[rows].get(out_sharding=ROWS) + jax.random.normal(key, x.shape)
            x = lax.scan(step, x, ws)[0]
            jax.debug.callback(seen.append, rows[0], ordered=True)
            inner = fusion.fuse(layer, backend="mosaic", interpret=True)
            return lax.cond(rows[0] > 0, inner, lambda x, w: 2 * layer(x, w), x, ws[0])

        x, ws = harness.arrays("f32[16,32]~2 f32[2,32,32]~2")
        args = jax.device_put(x, ROWS), jnp.asarray(ws) / 8, jnp.arange(16)[::-1], jax.random.key(0)
        fused = jax.jit(fusion.fuse(model, backend="triton", interpret=True, strict=True))
        got, want = fused(*args), jax.jit(model)(*args)
        assert "dot_general" not in fused.lower(*args).as_text()
    jax.effects_barrier()
    assert got.sharding == want.sharding and seen == [15, 15]
    np.testing.assert_allclose(got, want, atol=0.02)
