"""Trains a gated MLP whose hidden units are divided between devices.

The mesh is explicit, so the types say how each array is sharded and `fuse` runs every kernel on
each device's own shard. The only communication is the sum that plain `jax.jit` also needs.

    JAX_NUM_CPU_DEVICES=4 python -m examples.tensor_parallel --backend=triton --interpret
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from examples import options

TOKENS, WIDTH, HIDDEN_PER_DEVICE, LEARNING_RATE = 32, 32, 16, 2.0


class Mlp(NamedTuple):
    gate: jax.Array  # [width, hidden]
    up: jax.Array  # [width, hidden]
    down: jax.Array  # [hidden, width]


def forward(mlp: Mlp, x: jax.Array) -> jax.Array:
    hidden = jax.nn.silu(x @ mlp.gate) * (x @ mlp.up)
    return jnp.dot(hidden, mlp.down, out_sharding=P())


def train_step(mlp: Mlp, x: jax.Array, target: jax.Array) -> tuple[Mlp, jax.Array]:
    loss, grads = jax.value_and_grad(lambda m: jnp.mean(jnp.square(forward(m, x) - target)))(mlp)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, mlp, grads), loss


def train(fuse: options.Transform, steps: int) -> list[float]:
    rng, hidden = np.random.default_rng(0), HIDDEN_PER_DEVICE * jax.device_count()

    def random(rows: int, columns: int, spec: P) -> jax.Array:
        return jax.device_put(rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32), spec)

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("model",))):
        mlp = Mlp(
            random(WIDTH, hidden, P(None, "model")),
            random(WIDTH, hidden, P(None, "model")),
            random(hidden, WIDTH, P("model", None)),
        )
        x = random(TOKENS, WIDTH, P()) * TOKENS**0.5
        step, target, losses = jax.jit(fuse(train_step)), jnp.tanh(x), []
        for _ in range(steps):
            mlp, loss = step(mlp, x, target)
            losses.append(float(loss))
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    options.compare_training(__doc__, train, argv)


if __name__ == "__main__":
    main()
