"""Programs that have shortcuts, and what a report says of each kind."""

import jax
import jax.numpy as jnp
from jax import lax

BF16, F32 = jnp.bfloat16, jnp.float32
SELECTED, LOOKUP, GROUPED = "only these elements", "makes it a gather", "one grouped product"
OUTER, ONE_PRODUCT, FUSED = "sums nothing", "is one matrix product", "need not be stored"
RANKED, FEW_TERMS = "the best groups computed again", "its few terms are added"
JOINED = "joins other thin products"


def assert_taken(taken, effect):
    whys = [reason.why for reason in taken]
    assert any(effect in why for why in whys) if effect else not whys, whys


def outer(x, y):
    return jnp.einsum("bk,bn->bkn", x, y)


def squares_by_dot(x, y):
    return jax.vmap(lambda a: jax.vmap(lambda b: jnp.dot(a - b, a - b))(y))(x)


def picked(x, w, which):
    return jax.vmap(lambda row, i: row @ w[i])(x, which)


def quadratic_forms(x, matrices):
    return jnp.einsum("ni,cij,nj->nc", x, matrices, x)


def bags(table, rows, weights):
    return jnp.einsum("bjd,bj->bd", jnp.take(table, rows, axis=0), weights)


def look_up(table, rows):
    return jax.nn.one_hot(rows, len(table), dtype=table.dtype) @ table


def top(scores, k=3, **kwargs):
    return lambda *args: lax.top_k(scores(*args), k, **kwargs)


def distances(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def weighted(x, y, weights):
    """The product is finite and positive, so `weights` decide the signs of zeros and of NaN."""
    return jnp.where(jnp.isfinite(weights) & (weights != 0), (x @ y + 99) * weights, weights)
