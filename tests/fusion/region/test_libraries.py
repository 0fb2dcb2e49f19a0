"""Flax, Equinox and Optax, with their layers unchanged."""

import functools
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import analysis
import fusion
from analysis.grow import limits
from tests.support.fusing import integers
from tests.support.harness import ON_GPU, assert_same

X = integers(8, 16)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def full_precision():
    """An interpreted kernel multiplies in full anyway, and Mosaic takes no product that asks to."""
    with jax.default_matmul_precision("highest" if ON_GPU else None):
        yield


def assert_close(actual, expected):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(plain(x), plain(y), rtol=1e-4, atol=1e-5)


# Flax NNX.


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(16, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.second = nnx.Linear(16, 16, rngs=rngs)
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


def bare(fn):
    return fn


def train_step(model, x, *, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.parametrize(
    ("outer", "inner"), [(nnx.jit, bare), (bare, bare), (bare, nnx.jit)],
    ids=["inside nnx.jit", "alone", "outside nnx.jit"],
)  # fmt: skip
def test_three_steps_keep_updates_and_tied_weights(fuse, outer, inner):
    def train(wrap):
        traces, model = [], Tied()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        step = wrap(lambda *args, **kwargs: traces.append(1) or train_step(*args, **kwargs))
        losses = [step(model, X, optimizer=optimizer) for _ in range(3)]
        assert model.first.kernel is model.second.kernel and len(traces) == 1
        assert optimizer.step[...] == model.dropout.rngs.count[...] == 3
        return losses, nnx.state((model, optimizer))

    assert_close(train(lambda f: outer(fuse(inner(f)))), train(nnx.jit))


def test_nnx_grad_outside_fuse_sums_a_tied_gradient_and_keeps_statistics(fuse):
    def run(wrap):
        model = Tied()
        grads = nnx.jit(nnx.grad(wrap(lambda model: jnp.square(model(X)).mean())))(model)
        return grads, nnx.state(model)

    assert_close(run(fuse), run(lambda f: f))


def test_a_decoding_cache_fills_over_three_steps(fuse):
    def decode(wrap):
        attention = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((2, 4, 16))
        step = nnx.jit(wrap(lambda attention, x: attention(x)))
        outputs = [step(attention, integers(2, 1, 16, seed=seed)) for seed in range(3)]
        assert attention.cache_index[...] == 3
        return outputs, nnx.state(attention)

    assert_close(decode(fuse), decode(lambda f: f))


def test_new_attributes_and_returned_objects_keep_their_identity(fuse):
    def probe(model, x):
        model.hidden = nnx.Intermediate(model.first(x))
        return model.first, Tied()

    model = Tied()
    first, fresh = fuse(probe)(model, X)
    assert first is model.first and fresh.first.kernel is fresh.second.kernel
    assert_close(model.hidden[...], model.first(X))


def test_a_module_or_its_method_is_fused_with_its_current_state(fuse):
    model, twin = Tied(), Tied()
    for fused in (fuse(model), fuse(model.__call__)):
        for _ in range(2):
            assert_close(fused(X), twin(X))
            for each in (model, twin):
                each.first.kernel[...] *= 2
    assert_close(nnx.state(model), nnx.state(twin))


def test_a_module_that_is_only_read_may_come_from_outside_the_trace(fuse):
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    kernel, fused = model.kernel[...], fuse(lambda model, x: model(x).sum())
    assert_close(jax.jit(jax.grad(lambda x: fused(model, x)))(X), jnp.ones((8, 16)) @ kernel.T)
    assert_same(model.kernel[...], kernel)


def test_explain_sees_the_update_and_does_not_make_it():
    model = Tied()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    report = fusion.explain(
        lambda model, optimizer: train_step(model, X, optimizer=optimizer),
        model,
        optimizer,
        backend="triton",
    )
    assert len(report.fusions) == 5  # Two forward, one for the hidden layer, two for the weight.
    assert optimizer.step[...] == model.dropout.rngs.count[...] == 0


@pytest.mark.parametrize(
    "inspect", [analysis.analyze, functools.partial(fusion.explain, backend="triton")]
)
def test_keywords_and_flax_objects_reach_the_function(inspect):
    def fn(model, *, x, twice):
        y = model(x)
        return model(y) if twice else y

    model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    assert len(inspect(fn, model, x=X, twice=False).fusions) == 1
    assert len(inspect(fn, model=model, x=X, twice=True).fusions) == 2
    assert len(inspect(model, X).fusions) == 1
    assert model.layers[1].rngs.count[...] == jnp.uint32(0)


def test_flax_is_not_imported():
    code = "import sys, fusion; fusion.fuse(lambda: 0)(); sys.exit('flax' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=fusion.__path__[0] + "/..").returncode == 0
    )


# Equinox.


def test_filter_jit_takes_and_returns_a_model(fuse):
    def step(model, x):
        grads = eqx.filter_grad(lambda model: jax.vmap(model)(x).sum())(model)
        return eqx.apply_updates(model, grads)

    model = eqx.nn.MLP(16, 4, 16, 1, key=KEY)
    fused, plain = (eqx.filter_jit(fn)(model, X) for fn in (fuse(step), step))
    assert fused.activation is model.activation
    assert_close(eqx.filter(fused, eqx.is_array), eqx.filter(plain, eqx.is_array))


def test_the_state_of_equinox_is_threaded(fuse):
    def step(norm, state, x):
        batched = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
        return batched(x @ X.T @ X, state)

    def run(wrap):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(16, "batch", mode="batch")
        return jax.tree.leaves(eqx.filter_jit(wrap(step))(norm, state, X))

    assert_close(run(fuse), run(lambda f: f))


# Stock layers, traced only.

TOKENS = jnp.zeros((2, 16, 32))


def of_nnx(make, call=lambda model, x: model(x)):
    def build():
        graph, params, rest = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))), nnx.Param, ...)
        return lambda p, rest, x: call(nnx.merge(graph, p, rest, copy=True), x), params, rest

    return build


def of_linen(module):
    def build():
        return lambda p, _, x: module.apply(p, x), jax.eval_shape(module.init, KEY, TOKENS), None

    return build


def of_equinox(make, call=lambda model, x: jax.vmap(model)(x)):
    def build():
        model = eqx.filter_eval_shape(make)
        params, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        return lambda p, _, x: jax.vmap(lambda x: call(eqx.combine(p, rest), x))(x), params, None

    return build


def around(*middle):
    def make(rngs):
        layers = [layer(rngs) for layer in middle]
        return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), *layers, nnx.Linear(32, 32, rngs=rngs))

    return of_nnx(make)


ACTIVATIONS = "relu relu6 gelu silu sigmoid tanh elu celu selu softplus leaky_relu hard_swish"
ACTIVATIONS += " hard_tanh log_sigmoid soft_sign softmax log_softmax"
LAYERS = {
    **{name: around(lambda _, name=name: getattr(nnx, name)) for name in ACTIVATIONS.split()},
    "exact gelu": around(lambda _: lambda x: nnx.gelu(x, approximate=False)),
    "layer norm": around(lambda r: nnx.LayerNorm(32, rngs=r)),
    "rms norm": around(lambda r: nnx.RMSNorm(32, rngs=r)),
    "group norm": around(lambda r: nnx.GroupNorm(32, 4, rngs=r)),
    "batch norm": around(lambda r: nnx.BatchNorm(32, rngs=r)),
    "dropout": around(lambda r: nnx.Dropout(0.1, rngs=r)),
    "bf16": of_nnx(lambda r: nnx.Linear(32, 32, dtype=jnp.bfloat16, rngs=r)),
    "lora": of_nnx(lambda r: nnx.LoRALinear(32, 32, lora_rank=4, rngs=r)),
    "einsum": of_nnx(lambda r: nnx.Einsum("btd,dhe->bthe", (32, 4, 8), (4, 8), rngs=r)),
    "attention": of_nnx(lambda r: nnx.MultiHeadAttention(2, 32, decode=False, rngs=r)),
    "embedding": of_nnx(
        lambda r: nnx.Embed(40, 32, rngs=r), lambda m, x: m.attend(m(x[..., 0].astype(int)))
    ),
    "lstm": of_nnx(lambda r: nnx.RNN(nnx.OptimizedLSTMCell(32, 32, rngs=r))),
    "linen dense": of_linen(linen.Sequential([linen.Dense(32), linen.gelu, linen.Dense(8)])),
    "linen attention": of_linen(linen.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16)),
    "equinox mlp": of_equinox(lambda: eqx.nn.MLP(32, 8, 32, 2, key=KEY)),
    "equinox gru": of_equinox(
        lambda: eqx.nn.GRUCell(32, 32, key=KEY), lambda m, x: jax.vmap(m)(x, x)
    ),
    "equinox attention": of_equinox(
        lambda: eqx.nn.MultiheadAttention(2, 32, key=KEY), lambda m, x: m(x, x, x)
    ),
}
OPTIMIZERS = [optax.adamw(1e-3), optax.sgd(0.1, 0.9), optax.lion(1e-3), optax.adafactor(1e-3)]

# A fusion may stop for cost, or at what must run before or after it.
EXPECTED_STOP = re.compile(
    "cheaper|faster outside|another (kernel|product)|whole product first|runs (first|much later)"
    "|pieces of the product that have been joined"  # The bias gradient of a GRU's three gates.
)
# No kernel can hold the gradient of a lookup.
EXPECTED_PRIMITIVES = {"scatter-add"}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_stop_a_fusion_only_where_expected(name):
    apply, params, rest = LAYERS[name]()
    optimizer = OPTIMIZERS[list(LAYERS).index(name) % len(OPTIMIZERS)]

    def step(params, rest, state, x, labels):
        def loss_of(params):
            logits = apply(params, rest, x).astype(jnp.float32).reshape(2, 16, -1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(grads, state, params)
        return loss, optax.apply_updates(params, updates), state

    state = jax.eval_shape(optimizer.init, params)
    found = analysis.analyze(step, params, rest, state, TOKENS, jnp.zeros((2, 16), int))
    assert len(found.fusions) >= 2 and not found.declined
    stops = [stop for fused in found.fusions for stop in fused.stops]
    stops = [stop for stop in stops if stop.primitive not in EXPECTED_PRIMITIVES]
    if name == "equinox gru":  # Both passes of its gates, and its biases' updates, fill a kernel.
        stops = [stop for stop in stops if stop.why != limits.TOO_LARGE.why]
    assert not [str(stop) for stop in stops if not EXPECTED_STOP.search(stop.why)]
