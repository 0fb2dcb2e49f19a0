"""Trains an Equinox MLP-Mixer to tell which way the stripes of a noisy image run.

The layers are stock, and written for one example at a time. The one change is `fuse` between
`eqx.filter_jit` and the training step, which takes and returns the model, functions and all.

    python -m examples.equinox_mixer
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import options

SIDE, PATCH, WIDTH = 16, 4, 32
PATCHES = (SIDE // PATCH) ** 2
OPTIMIZER = optax.adam(3e-3)


class Mixer(eqx.Module):
    embed: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    across_patches: eqx.nn.MLP
    across_channels: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Linear(PATCH * PATCH, WIDTH, key=keys[0])
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.across_patches = eqx.nn.MLP(PATCHES, PATCHES, 2 * WIDTH, 1, jax.nn.gelu, key=keys[1])
        self.across_channels = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, jax.nn.gelu, key=keys[2])
        self.head = eqx.nn.Linear(WIDTH, 2, key=keys[3])

    def __call__(self, image: jax.Array) -> jax.Array:
        patches = image.reshape(SIDE // PATCH, PATCH, -1, PATCH).swapaxes(1, 2)
        x = jax.vmap(self.embed)(patches.reshape(PATCHES, -1))
        x += jax.vmap(self.across_patches, in_axes=1, out_axes=1)(x)
        x += jax.vmap(self.across_channels)(jax.vmap(self.norm)(x))
        return self.head(x.mean(axis=0))


def create() -> tuple[Mixer, optax.OptState]:
    model = Mixer(jax.random.key(0))
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def train_step(
    model: Mixer, state: optax.OptState, images: jax.Array, labels: jax.Array
) -> tuple[Mixer, optax.OptState, jax.Array]:
    def loss_of(model: Mixer) -> jax.Array:
        logits = jax.vmap(model)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = eqx.filter_value_and_grad(loss_of)(model)
    updates, state = OPTIMIZER.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


def stripes(batch: int, seed: int) -> tuple[jax.Array, jax.Array]:
    """Images, and labels that are 1 where the stripes are upright."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=batch)
    upright = np.tile([1.0, -1.0], (SIDE, SIDE // 2))
    images = np.where(labels[:, None, None], upright, upright.T)
    return jnp.asarray(rng.normal(images), jnp.float32), jnp.asarray(labels)


def train(fuse: options.Transform, steps: int) -> list[float]:
    model, state = create()
    step = eqx.filter_jit(fuse(train_step))
    losses = []
    for seed in range(steps):
        model, state, loss = step(model, state, *stripes(8, seed))
        losses.append(float(loss))
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    options.compare_training(__doc__, train, argv)


if __name__ == "__main__":
    main()
