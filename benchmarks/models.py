"""Whole models with random weights, built from the layers in `examples/`.

As with the workloads, size `full` is for timing on an H100 and `small` for checking on a CPU.

    model = MODELS["llama_decode"]
    jax.jit(model.fn)(*model.args("small"))

Each function returns a pair: its result (activations, or the loss), then the state for the next
step. Compare the result. A state is a poor thing to compare elementwise, since Adam turns the
rounding noise of a gradient near zero into a whole step in either direction.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples import flax_transformer, llama, moe

BF16 = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Model:
    """A pure function, and how to make its arguments: `make(**full)` or `make(**small)`."""

    fn: Callable[..., tuple[jax.Array, object]]
    make: Callable[..., tuple]
    full: dict[str, int]
    small: dict[str, int]

    def args(self, size: str = "full") -> tuple:
        if size not in ("full", "small"):
            raise ValueError(f"The size must be 'full' or 'small', not {size!r}.")
        return self.make(**getattr(self, size))


# One token for each sequence, through Llama layers with int4 weights.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _int4_weight(key: jax.Array, k: int, n: int) -> llama.Quantised:
    return llama.quantise(moe.random_weight(key, (k, n), BF16), jnp.int4, group=128)


def _llama_args(
    *, layers: int, batch: int, length: int, heads: int, kv_heads: int, head_size: int, inner: int
) -> tuple:
    width, kv_width = heads * head_size, kv_heads * head_size
    shapes = [(width, n) for n in (width, kv_width, kv_width, width, inner, inner)]
    shapes.append((inner, width))
    keys = iter(jax.random.split(jax.random.key(0), layers * (len(shapes) + 2) + 1))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape).astype(BF16)

    def layer() -> llama.Layer:
        weights = (_int4_weight(next(keys), k, n) for k, n in shapes)
        return llama.Layer(jnp.ones(width, BF16), jnp.ones(width, BF16), *weights)

    def cache() -> llama.Cache:
        shape = (batch, kv_heads, length, head_size)
        return llama.Cache(normal(*shape), normal(*shape))

    return (
        llama.Config(kv_heads, head_size, rope_base=500_000.0, norm_epsilon=1e-5),
        [layer() for _ in range(layers)],
        normal(batch, 1, width),
        [cache() for _ in range(layers)],
        jnp.int32(length - 1),
    )


# A training step of a mixture-of-experts transformer, all in bf16.

_MOE_OPTIMIZER = optax.adamw(3e-4)
_EPSILON = 1e-5


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _MoeConfig:
    heads: int
    top_k: int


class _MoeLayer(NamedTuple):
    attention_norm: jax.Array
    qkv: jax.Array
    out: jax.Array
    experts_norm: jax.Array
    experts: moe.Experts


class _MoeWeights(NamedTuple):
    embedding: jax.Array
    layers: list[_MoeLayer]
    norm: jax.Array
    head: jax.Array


def _moe_loss(weights: _MoeWeights, config: _MoeConfig, tokens: jax.Array) -> jax.Array:
    x = weights.embedding[tokens[:, :-1]]
    batch, length, width = x.shape
    for layer in weights.layers:
        qkv = llama.rms_norm(x, layer.attention_norm, _EPSILON) @ layer.qkv
        q, k, v = (p.reshape(batch, length, config.heads, -1) for p in jnp.split(qkv, 3, axis=-1))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer.out
        h = llama.rms_norm(x, layer.experts_norm, _EPSILON).reshape(-1, width)
        x += moe.mixture(layer.experts, h, config.top_k).reshape(x.shape)
    logits = (llama.rms_norm(x, weights.norm, _EPSILON) @ weights.head).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def moe_train(
    config: _MoeConfig, weights: _MoeWeights, state: optax.OptState, tokens: jax.Array
) -> tuple[jax.Array, object]:
    loss, grads = jax.value_and_grad(_moe_loss)(weights, config, tokens)
    updates, state = _MOE_OPTIMIZER.update(grads, state, weights)
    return loss, (optax.apply_updates(weights, updates), state)


def _moe_args(
    *,
    layers: int,
    batch: int,
    length: int,
    vocabulary: int,
    width: int,
    heads: int,
    inner: int,
    experts: int,
    top_k: int,
) -> tuple:
    keys = iter(jax.random.split(jax.random.key(0), 3 * layers + 3))

    def weight(*shape: int) -> jax.Array:
        return moe.random_weight(next(keys), shape, BF16)

    def layer() -> _MoeLayer:
        return _MoeLayer(
            attention_norm=jnp.ones(width, BF16),
            qkv=weight(width, 3 * width),
            out=weight(width, width),
            experts_norm=jnp.ones(width, BF16),
            experts=moe.random_experts(next(keys), experts, width, inner, BF16),
        )

    weights = _MoeWeights(
        # Of unit size, so that a token's own embedding decides its route and the load is spread.
        embedding=jax.random.normal(next(keys), (vocabulary, width)).astype(BF16),
        layers=[layer() for _ in range(layers)],
        norm=jnp.ones(width, BF16),
        head=weight(width, vocabulary),
    )
    tokens = jax.random.randint(next(keys), (batch, length + 1), 0, vocabulary)
    return _MoeConfig(heads, top_k), weights, _MOE_OPTIMIZER.init(weights), tokens


# A training step of the Flax transformer.


def dense_train(
    graph: nnx.GraphDef, state: nnx.State, tokens: jax.Array
) -> tuple[jax.Array, object]:
    model, optimizer = nnx.merge(graph, state, copy=True)
    loss = flax_transformer.train_step(model, optimizer, tokens)
    return loss, nnx.state((model, optimizer))


def _dense_args(*, batch: int, **sizes: int) -> tuple:
    config = flax_transformer.Config(**sizes, learning_rate=3e-4)
    graph, state = nnx.split(flax_transformer.create(config))
    tokens = jax.random.randint(jax.random.key(0), (batch, config.length + 1), 0, config.vocabulary)
    return graph, state, tokens


# fmt: off
MODELS: dict[str, Model] = {
    # The layers are Llama-3-8B's. The embedding and the head are not part of the step.
    "llama_decode": Model(
        llama.run_layers, _llama_args,
        full=dict(layers=8, batch=8, length=512, heads=32, kv_heads=8, head_size=128, inner=14336),
        small=dict(layers=2, batch=3, length=24, heads=4, kv_heads=2, head_size=64, inner=384),
    ),
    "moe_train": Model(
        moe_train, _moe_args,
        full=dict(layers=2, batch=4, length=1024, vocabulary=32768, width=2048, heads=16,
                  inner=768, experts=64, top_k=8),
        small=dict(layers=1, batch=2, length=24, vocabulary=96, width=64, heads=2,
                   inner=32, experts=4, top_k=2),
    ),
    # The width is GPT-2 medium's, and the vocabulary GPT-2's, padded to a multiple of 128.
    "dense_train": Model(
        dense_train, _dense_args,
        full=dict(layers=4, batch=8, length=1024, vocabulary=50304, width=1024, heads=16),
        small=dict(layers=1, batch=8, length=16, vocabulary=96, width=64, heads=2),
    ),
}
# fmt: on
