"""Trains a mixture-of-experts layer, written with `lax.ragged_dot`, to imitate a random map.

Tokens are sorted by expert, so each expert owns a run of rows whose extent is data. `fuse` runs
each ragged product, forward and backward, as one grouped kernel.

    python -m examples.moe
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from examples import options

TOKENS, WIDTH, INNER, EXPERTS, TOP_K = 96, 64, 32, 4, 2
OPTIMIZER = optax.adam(3e-3)


class Experts(NamedTuple):
    router: jax.Array  # [width, experts]
    gate_and_up: jax.Array  # [experts, width, 2 * inner]
    down: jax.Array  # [experts, inner, width]


def random_weight(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return (jax.random.normal(key, shape) * shape[-2] ** -0.5).astype(dtype)


def random_experts(key: jax.Array, count: int, width: int, inner: int, dtype: DTypeLike) -> Experts:
    keys = jax.random.split(key, 3)
    return Experts(
        random_weight(keys[0], (width, count), dtype),
        random_weight(keys[1], (count, width, 2 * inner), dtype),
        random_weight(keys[2], (count, inner, width), dtype),
    )


def mixture(experts: Experts, x: jax.Array, top_k: int) -> jax.Array:
    """Sends each row of `x` to its `top_k` best experts, and averages what they return."""
    scores = jnp.dot(x, experts.router, preferred_element_type=jnp.float32)
    scores, chosen = lax.top_k(scores, top_k)
    order = jnp.argsort(chosen.ravel())
    extents = jnp.bincount(chosen.ravel(), length=len(experts.down))

    gate, up = jnp.split(lax.ragged_dot(x[order // top_k], experts.gate_and_up, extents), 2, -1)
    y = lax.ragged_dot(jax.nn.silu(gate) * up, experts.down, extents)

    y = y[jnp.argsort(order)].reshape(len(x), top_k, -1)
    return jnp.sum(y * jax.nn.softmax(scores).astype(y.dtype)[:, :, None], axis=1)


def create() -> tuple[Experts, optax.OptState]:
    experts = random_experts(jax.random.key(0), EXPERTS, WIDTH, INNER, jnp.float32)
    return experts, OPTIMIZER.init(experts)


def train_step(
    experts: Experts, state: optax.OptState, x: jax.Array, target: jax.Array
) -> tuple[Experts, optax.OptState, jax.Array]:
    def loss_of(experts: Experts) -> jax.Array:
        return jnp.mean(jnp.square(mixture(experts, x, TOP_K) - target))

    loss, grads = jax.value_and_grad(loss_of)(experts)
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(experts, updates), state, loss


def samples() -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(TOKENS, WIDTH))
    target = np.tanh(x @ rng.normal(size=(WIDTH, WIDTH), scale=WIDTH**-0.5))
    return jnp.asarray(x, jnp.float32), jnp.asarray(target, jnp.float32)


def train(fuse: options.Transform, steps: int) -> list[float]:
    experts, state = create()
    x, target = samples()
    step = jax.jit(fuse(train_step))
    losses = []
    for _ in range(steps):
        experts, state, loss = step(experts, state, x, target)
        losses.append(float(loss))
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    options.compare_training(__doc__, train, argv)


if __name__ == "__main__":
    main()
