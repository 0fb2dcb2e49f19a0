"""Sharded code on an explicit mesh of one device gets the plan that it would with no mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import fusion
from tests.analysis.test_shortcuts import LARGE, bf16, s32
from tests.support import harness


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


def in_a_shard_map_too(fn):
    return lambda *args: (fn(*args), jax.shard_map(jnp.sin, out_specs=P())(jnp.ones(4)))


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


@pytest.mark.parametrize("fn, args, specs", REWRITTEN.values(), ids=REWRITTEN)
def test_what_must_stay_on_the_mesh_is_not_rewritten(mesh, fn, args, specs):
    with jax.set_mesh(mesh):
        assert not fusion.explain(in_a_shard_map_too(fn), *placed(args, specs, mesh)).shortcuts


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
