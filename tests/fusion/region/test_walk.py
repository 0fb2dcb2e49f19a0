"""No product is missing from `explain`, from `analyze` or from `strict=True`, whatever holds it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend import core

import analysis
import fusion
from tests.support.fusing import check, fuse, integers

X, W = integers(8, 16), integers(16, 16)


def layer(x, w):
    return jax.nn.relu(x @ w)


def solved(x, w):
    """Three more products are in the jaxprs that only its derivatives run."""
    return lax.custom_linear_solve(lambda y: y @ w, x, lambda _, b: b @ w, lambda _, b: b @ w.T)


def custom_vmapped(x, w):
    batched = jax.custom_batching.custom_vmap(layer)
    batched.def_vmap(lambda size, is_batched, x, w: (layer(x, w), True))
    return batched(x, w)


def linear(x, w):
    return jax.custom_derivatives.linear_call(lambda w, x: x @ w, lambda w, y: y @ w.T, w, x)


def in_a_condition(x, w):
    return lax.while_loop(lambda y: (y @ w).max() < -1, lambda y: y + 1, x)


def deeply(x, w):
    return lax.cond(x[0, 0] < 9, lambda: lax.map(lambda y: solved(y, w), x[None])[0], lambda: x)


OPEN = {
    "solver": solved,
    "custom_vmap": custom_vmapped,
    "linear_call": linear,
    "composite": lax.composite(layer, "my.layer"),
    "xla_metadata_call": xla_metadata_call(layer, group="a"),
    "while's condition": in_a_condition,
    "nested": deeply,
    "fuse": fuse(layer),
    "fuse with other options": fuse(lambda x, w: solved(x, w), backend="mosaic"),
}


@pytest.mark.parametrize("fn", OPEN.values(), ids=OPEN)
def test_a_product_in_a_body_is_fused(fn):
    found, report = analysis.analyze(fn, X, W), fusion.explain(fn, X, W, backend="triton")
    assert (len(found.fusions), len(report.fusions)) == (1, 1)
    assert not found.declined and not report.declined
    assert len(check(fuse(fn), fn, X, W)) == 1


def in_pallas(x, w):
    def kernel(x, w, y):
        y[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, out_shape=jax.typeof(x), interpret=True)(x, w)


def on_the_host(x, w):
    host = compute_on(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    return host(solved)(x, w)


_unknown_p = core.create_call_primitive("someone_elses_call")


def in_an_unknown_call(x, w):
    return _unknown_p.bind(x, w, call_jaxpr=jax.make_jaxpr(layer)(x, w))[0]


@pytest.mark.parametrize(
    ("fn", "why"),
    [(in_pallas, "Pallas"), (on_the_host, "compute_on"), (in_an_unknown_call, "someone_elses")],
)
def test_a_product_where_no_kernel_can_go_is_named(fn, why):
    def looped(x, w):
        return lax.map(lambda y: fn(y, w), x[None])

    for program in (fn, looped):
        for found in (analysis.analyze(program, X, W), fusion.explain(program, X, W)):
            (reason,) = found.declined
            assert reason.primitive == "dot_general" and why in reason.why
            assert "test_walk.py" in reason.source
        with pytest.raises(fusion.NotFusedError, match=why):
            fuse(program)(X, W)


def test_a_scan_in_a_shard_map_is_read_outside_it():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    def layers(x, stack):
        def step(x, w):
            return jax.nn.softmax(x @ w) + lax.axis_index("rows"), None

        return lax.scan(step, x, stack)[0]

    args = X, jnp.stack([W, W])
    (kernel,) = fusion.explain(layers, *args, backend="triton").fusions
    assert "dynamic_slice" in kernel.absorbed
    assert len(analysis.analyze(layers, *args).fusions) == 1
