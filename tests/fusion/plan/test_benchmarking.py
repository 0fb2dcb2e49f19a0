"""`fusion.benchmark` on real steps, and what it takes for their results to agree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fusion
from fusion import stopwatch
from fusion.tuning import comparison
from fusion.tuning.subject import Subject

ADAM = optax.adam(1e-3)


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr(stopwatch, "_LONGEST_BURST", 2)


def normal(*shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / shape[0] ** 0.5, dtype)


def adam_step(params, state, x):
    """The last bias comes before a centring, so its gradient is only noise."""

    def loss(params):
        hidden = jax.nn.gelu(x @ params["w"] + params["bias"])
        y = hidden @ params["v"] + params["idle"]
        return jnp.square(y - y.mean(0) - x).astype(jnp.float32).sum()

    updates, state = ADAM.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def adam_args():
    zeros = {"bias": jnp.zeros(48, jnp.bfloat16), "idle": jnp.zeros(32, jnp.bfloat16)}
    params = {"w": normal(32, 48), "v": normal(48, 32), **zeros}
    return params, ADAM.init(params), normal(40, 32) * 6


def test_a_bf16_optimiser_step_agrees_and_keeps_the_callers_arrays():
    args = adam_args()
    before = jax.tree.map(np.array, args)
    step = jax.jit(adam_step, donate_argnums=(0, 1))
    result = fusion.benchmark(step, *args, backend="triton", interpret=True, rounds=1)
    assert result.agrees and result.difference > 0.1 and "rounding alone" in str(result)
    assert result.plain.wall_seconds > 0 and result.wall_speedup > 0
    jax.tree.map(np.testing.assert_array_equal, args, before)
    assert len(Subject(step, args).successors) == len(jax.tree.leaves(args[:2]))


def test_a_planted_fault_in_one_gradient_of_that_step_still_shows():
    subject = Subject(adam_step, adam_args())
    plain = subject.lower(subject.flat).compile()

    def agrees(fault):
        def faulty(*arrays):
            results = plain(*arrays)
            moment = [i for i, x in enumerate(results) if x.shape == (32, 48)][1]
            results[moment] = jnp.asarray(fault(np.array(results[moment])))
            return results

        return subject.compare(faulty, plain).agrees

    def set_to(value, where):
        return lambda g: g.__setitem__(where, value) or g

    assert agrees(lambda g: g)
    assert not agrees(lambda g: (g * 1.1).astype(g.dtype))
    assert not agrees(set_to(0, np.s_[:4, :8])) and not agrees(set_to(np.nan, (0, 0)))


def test_a_mask_of_floats_is_not_shaken():
    x = jnp.array([0.0, 1.0, 0.3, -0.7])
    up, down = (comparison.shaken(x, 2.0**-8, shake) - x for shake in (0, 1))
    assert not up[:2].any() and up[2:].all() and np.allclose(up, -down, atol=1e-7)


@pytest.mark.slow
def test_nnx_objects_keys_and_keywords_go_in_and_stay_as_they_were():
    def step(model, optimiser, x, key, *, scale):
        def loss(model):
            return jnp.square(model(x + jax.random.normal(key, x.shape)) * scale).mean()

        optimiser.update(model, nnx.grad(loss)(model))
        return jax.random.split(key)[0]

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    kernel, key = np.array(model.kernel[...]), jax.random.key(0)
    args = model, optimiser, jnp.ones((4, 8)), key
    assert fusion.benchmark(step, *args, scale=2.0, donate_argnums=(0, 1, 3), rounds=1).agrees
    np.testing.assert_array_equal(model.kernel[...], kernel)
    assert optimiser.step[...] == 0 and not key.is_deleted()
    with pytest.raises(ValueError, match=r"among 4 arguments, not \(4,\)"):
        fusion.benchmark(step, *args, scale=2.0, donate_argnums=4)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays_keep_their_sharding_from_call_to_call(kind):
    def step(w, x):
        return w - 0.1 * jnp.tanh(w @ x)

    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))
    w, x = (
        jax.device_put(normal(16, 16), jax.NamedSharding(mesh, p)) for p in (jax.P("x"), jax.P())
    )
    with jax.set_mesh(mesh):
        result = fusion.benchmark(step, w, x, donate_argnums=0, rounds=2)
    assert result.agrees and not w.is_deleted()
