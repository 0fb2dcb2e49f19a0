"""Products that feed products, other than attention, and their gradients."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads.form import F32, Workload, clouds, mkn


def kernel_matvec(x, y, v):
    """A Gaussian kernel matrix times a few vectors."""
    squared = jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T
    return jnp.exp(-squared / x.shape[1]) @ v


def narrow_mlp(x, weights, biases, head):
    """A neural field: a few narrow layers over very many points."""
    for w, bias in zip(weights, biases, strict=True):
        x = jax.nn.relu(x @ w + bias)
    return x @ head


def lora(x, w, down, up):
    return x @ w + 2.0 * (x @ down) @ up


def cross_entropy_grad(x, w, labels):
    def loss(x, w):
        logits = jnp.dot(x, w, preferred_element_type=F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return jax.value_and_grad(loss, (0, 1))(x, w)


def sinkhorn_grad(a, b, potential):
    def cost(p, q):
        return jnp.vdot(p, p) + jnp.vdot(q, q) - 2 * jnp.vdot(p, q)

    def soft_min(p):
        return -0.1 * jax.nn.logsumexp((potential - jax.vmap(cost, (None, 0))(p, b)) / 0.1)

    return jax.grad(lambda a: jax.vmap(soft_min)(a).sum())(a)


def _narrow(d, m, k, n):
    return (
        d.normal(m, k),
        [d.weight(k, k) for _ in range(3)],
        [d.normal(k) for _ in range(3)],
        d.weight(k, n),
    )


# fmt: off
WORKLOADS = {
    "kernel_matvec": Workload("chain", kernel_matvec,
        lambda d, m, n, k, c: (d.normal(m, k, dtype=F32), d.normal(n, k, dtype=F32), d.normal(n, c, dtype=F32)),
        lambda m, n, k, c: mkn(m, k + c, n), (32768, 32768, 32, 16), (150, 200, 24, 5)),
    "narrow_mlp": Workload("chain", narrow_mlp, _narrow, lambda m, k, n: mkn(m, k, 3 * k + n), (2097152, 128, 16), (150, 64, 5)),
    "lora": Workload("chain", lora, lambda d, m, k, n, r: (d.normal(m, k), d.weight(k, n), d.weight(k, r), d.weight(r, n)),
        lambda m, k, n, r: mkn(m, k, n) + mkn(m, k + n, r), (32768, 2048, 2048, 16), (70, 136, 200, 8)),
    "cross_entropy_grad": Workload("chain", cross_entropy_grad,
        lambda d, m, k, n: (d.normal(m, k), d.weight(k, n), d.ints(m, low=0, high=n)),
        lambda m, k, n: 3 * mkn(m, k, n), (16384, 1024, 151936), (70, 72, 515)),
    "sinkhorn_grad": Workload("everyday", sinkhorn_grad, clouds, lambda m, n, k: 2 * mkn(m, n, k), (32768, 32768, 32), (70, 90, 24)),
}
# fmt: on
