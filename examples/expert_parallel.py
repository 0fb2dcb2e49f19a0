"""Trains a layer of experts that are divided between devices, as are the tokens.

Each device sorts its tokens by expert and sends every other device its share in an all-to-all. What
arrives is a partition within a partition, senders and then experts, which one grouped kernel
multiplies where it lies. A second all-to-all brings the results home.

    JAX_NUM_CPU_DEVICES=4 python -m examples.expert_parallel --backend=triton --interpret
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import fusion
from examples import options

# Tokens and experts are counted for one device.
TOKENS, EXPERTS, WIDTH, INNER, LEARNING_RATE = 8, 2, 16, 16, 4.0
AXIS = "experts"


class Experts(NamedTuple):
    up: jax.Array  # [experts, width, inner]
    down: jax.Array  # [experts, inner, width]


def exchange(x: jax.Array) -> jax.Array:
    """Sends `x[d]` to device `d`."""
    return lax.all_to_all(x, AXIS, 0, 0)


@jax.shard_map(in_specs=P(AXIS), out_specs=P(AXIS))
def mixture(experts: Experts, x: jax.Array, chosen: jax.Array) -> jax.Array:
    """Applies to each row of `x` the expert that it has chosen, wherever that expert is."""
    devices, (tokens, width), local = lax.axis_size(AXIS), x.shape, len(experts.up)
    order = jnp.argsort(chosen)
    extents = jnp.bincount(chosen, length=devices * local).reshape(devices, local)
    # Each device gets room for all of this one's tokens, so none is ever dropped.
    outgoing, _ = fusion.partition(x[order], extents.sum(axis=1)).padded(tokens)

    senders = fusion.partition(exchange(outgoing).reshape(-1, width), [tokens] * devices)
    rows = fusion.partition(senders, exchange(extents))
    up, down = (jnp.broadcast_to(w, (devices, *w.shape)) for w in experts)
    y = (rows @ up).map(jax.nn.silu) @ down

    returned = exchange(y.data.reshape(devices, tokens, width))
    owner, starts = chosen // local, jnp.cumsum(extents.sum(axis=1)) - extents.sum(axis=1)
    return returned[owner, jnp.argsort(order) - starts[owner]]


def train_step(
    experts: Experts, x: jax.Array, chosen: jax.Array, target: jax.Array
) -> tuple[Experts, jax.Array]:
    def loss_of(experts: Experts) -> jax.Array:
        return jnp.mean(jnp.square(mixture(experts, x, chosen) - target))

    loss, grads = jax.value_and_grad(loss_of)(experts)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, experts, grads), loss


def mesh() -> jax.sharding.Mesh:
    return jax.make_mesh((jax.device_count(),), (AXIS,))


def create() -> tuple[Experts, jax.Array, jax.Array]:
    """Weights, tokens, and each token's expert."""
    rng = np.random.default_rng(0)
    tokens, experts = TOKENS * jax.device_count(), EXPERTS * jax.device_count()
    weights = Experts(
        jnp.float32(rng.normal(0, WIDTH**-0.5, (experts, WIDTH, INNER))),
        jnp.float32(rng.normal(0, INNER**-0.5, (experts, INNER, WIDTH))),
    )
    x, chosen = jnp.float32(rng.normal(size=(tokens, WIDTH))), rng.integers(experts, size=tokens)
    return jax.device_put((weights, x, chosen), P(AXIS))


def train(fuse: options.Transform, steps: int) -> list[float]:
    with jax.set_mesh(mesh()):
        experts, x, chosen = create()
        step, target, losses = jax.jit(fuse(train_step)), jnp.tanh(x), []
        for _ in range(steps):
            experts, loss = step(experts, x, chosen, target)
            losses.append(float(loss))
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    options.compare_training(__doc__, train, argv)


if __name__ == "__main__":
    main()
