"""Trains a Flax NNX transformer with Optax: f32 parameters, bf16 compute and dropout.

The layers are stock. The one change is `fuse` between `nnx.jit` and the training step, which
still updates the model, the optimiser and the dropout counters in place.

    python -m examples.flax_transformer
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from examples import options

COMPUTE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 96
    length: int = 16
    width: int = 64
    heads: int = 2
    layers: int = 1
    dropout: float = 0.1
    learning_rate: float = 3e-3


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        width = config.width
        self.attention_norm = nnx.LayerNorm(width, dtype=COMPUTE, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads, width, dropout_rate=config.dropout, decode=False, dtype=COMPUTE, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(width, dtype=COMPUTE, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=COMPUTE, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, dtype=COMPUTE, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.attention_norm(x), mask=mask))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.tokens = nnx.Embed(config.vocabulary, config.width, dtype=COMPUTE, rngs=rngs)
        self.positions = nnx.Embed(config.length, config.width, dtype=COMPUTE, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(config.width, dtype=COMPUTE, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def create(config: Config) -> tuple[Transformer, nnx.Optimizer]:
    model = Transformer(config, nnx.Rngs(0))
    model.train()
    return model, nnx.Optimizer(model, optax.adamw(config.learning_rate), wrt=nnx.Param)


def train_step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss_of(model: Transformer) -> jax.Array:
        logits = model(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def counting(config: Config, batch: int, seed: int) -> jax.Array:
    """Sequences that count up from a random token: something to learn in a few steps."""
    starts = np.random.default_rng(seed).integers(config.vocabulary, size=(batch, 1))
    return jnp.asarray((starts + np.arange(config.length + 1)) % config.vocabulary)


def train(fuse: options.Transform, steps: int) -> list[float]:
    config = Config()
    model, optimizer = create(config)
    step = nnx.jit(fuse(train_step))
    return [float(step(model, optimizer, counting(config, 8, seed))) for seed in range(steps)]


def main(argv: Sequence[str] | None = None) -> None:
    options.compare_training(__doc__, train, argv)


if __name__ == "__main__":
    main()
