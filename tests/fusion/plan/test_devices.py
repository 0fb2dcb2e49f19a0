"""Sharded programs: run on eight CPU devices with interpreted kernels, and compiled for H100s."""

import functools
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import fusion
from pallas_kernels.scalar.callback import call_on_host
from tests.support import ROOT, h100
from tests.support.fusing import integers, kernels
from tests.support.harness import assert_same

fuse = functools.partial(fusion.fuse, backend="triton", interpret=True, strict=True)
X, W, V = integers(16, 32), integers(32, 64), integers(64, 32)


def mesh_of(*types, devices=None):
    devices = jax.devices("cpu") if devices is None else devices
    return Mesh(np.reshape(devices, (2, -1)), ("data", "model"), axis_types=(types * 2)[:2])


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def collectives(compiled):
    found = re.findall(
        r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    return sorted(found)


def compare(fused, plain, *args):
    """Asserts the results, shardings and collectives of plain `jit`. Returns the launches."""
    lowered = jax.jit(fused).lower(*args)
    ours, theirs = lowered.compile(), jax.jit(plain).lower(*args).compile()
    actual, expected = ours(*args), theirs(*args)
    assert_same(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    assert collectives(ours) == collectives(theirs)
    return kernels(lowered)


MLP_SPECS = P("data"), P(None, "model"), P("model")


def mlp(x, w, v, **sharding):
    return jnp.dot(jax.nn.relu((x + 1) @ w), v, **sharding) * 2


def explicit_mlp(x, w, v):
    return mlp(x, w, v, out_sharding=P("data"))


def manual(fn, mesh, **options):
    def summed(*shards):
        return lax.psum(fn(*shards), "model")

    return jax.shard_map(summed, mesh=mesh, in_specs=MLP_SPECS, out_specs=P("data"), **options)


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).sum(), (0, 1, 2))


# shard_map.


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_shard_of_a_shard_map_runs_the_kernels(kind, check_vma):
    mesh = mesh_of(kind)
    args, plain = place(mesh, (X, W, V), MLP_SPECS), manual(mlp, mesh, check_vma=check_vma)
    with jax.set_mesh(mesh):
        assert len(compare(fuse(plain), plain, *args)) == 2
        assert len(compare(manual(fuse(mlp), mesh, check_vma=check_vma), plain, *args)) == 2
        report = fusion.explain(plain, *args, backend="triton")
    assert [(f.gemm.m, f.gemm.n, f.gemm.k) for f in report.fusions] == [(8, 16, 32), (8, 32, 16)]


def test_gradients_of_a_shard_map_are_fused():
    mesh = mesh_of(AxisType.Auto)
    args, plain = place(mesh, (X, W, V), MLP_SPECS), manual(mlp, mesh)
    for fused in (gradient(fuse(plain)), gradient(manual(fuse(mlp), mesh)), fuse(gradient(plain))):
        assert len(compare(fused, gradient(plain), *args)) >= 5


def test_a_scan_in_a_shard_map_is_fused():
    def layers(x, stack):
        return lax.scan(lambda x, w: (jnp.sign(x @ w), None), x, stack)[0]

    mesh, specs = mesh_of(AxisType.Auto), (P("data"), P())
    plain = jax.shard_map(layers, mesh=mesh, in_specs=specs, out_specs=P("data"))
    assert len(compare(fuse(plain), plain, *place(mesh, (X, integers(2, 32, 32)), specs))) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_map_over_some_axes_treats_the_rest_as_their_kind(kind):
    mesh, specs = mesh_of(kind), (P("data"), P())
    args = place(mesh, (X, W), (P("data"), P(None, "model")))
    plain = jax.shard_map(
        lambda x, w: jax.nn.relu(x @ w), in_specs=specs, out_specs=P("data"), axis_names={"data"}
    )
    with jax.set_mesh(mesh):
        launches = compare(fuse(plain, strict=False), plain, *args)
        report = fusion.explain(plain, *args, backend="triton")
    assert len(launches) == len(report.fusions) == (kind == AxisType.Explicit)


# Explicit meshes.

# A function of X and W, how they are sharded, and what its kernel absorbs and leaves out.
EXPLICIT = {
    "rows": (lambda x, w: jnp.abs(x) @ w, (P(("data", "model")), P()), "abs", None),
    "replicated": (lambda x, w: jnp.abs(x @ w), (P(), P()), "abs", None),
    "contraction": (
        lambda x, w: jnp.abs(jnp.dot(-x, w, out_sharding=P("data"))),
        (P("data", "model"), P("model")), "neg", "abs"),
    "heads": (
        lambda x, w: (x @ w).reshape(16, 8, 8).transpose(1, 0, 2),
        (P("data"), P(None, "model")), "transpose", None),
    "broadcast": (
        lambda x, w: (x[:, None] + jnp.arange(3.0)[:, None]) @ w,
        (P("data"), P(None, "model")), "add", None),
    "idle_reshard": (
        lambda x, w: jnp.abs(jax.reshard(x @ w, P("data"))), (P("data"), P()), "abs", None),
    "moving_reshard": (
        lambda x, w: jnp.abs(jax.reshard(-x @ w, P(None, "data"))), (P("data"), P()), "neg", "abs"),
    "local_sum": (lambda x, w: jnp.abs(x @ w).sum(1), (P("data"), P()), "reduce_sum", None),
    "sum_over_devices": (
        lambda x, w: jnp.abs(x @ w).sum(0), (P("data"), P()), "reduce_sum", None),
    "global_position": (
        lambda x, w: x @ w + lax.broadcasted_iota("float32", (16, 64), 0, out_sharding=P("data")),
        (P("data"), P()), "iota", None),
    "replicated_addend": (
        lambda x, w: jnp.abs(x @ w) + w[:16], (P("data"), P()), "abs", "slice"),
    "split_of_whole_axis": (
        lambda x, w: jnp.multiply(*jnp.split(x @ w, 2, 1)), (P("data"), P()), "mul", None),
    "gathered_rows": (
        lambda x, w: -x[jnp.array([3, 1, 4, 1])] @ w, (P(), P(None, "model")), "gather", None),
}  # fmt: skip


@pytest.mark.parametrize("name", EXPLICIT)
def test_explicit_meshes_run_the_kernel_on_each_shard(name):
    fn, specs, inside, outside = EXPLICIT[name]
    mesh = mesh_of(AxisType.Explicit)
    args = place(mesh, (X, W), specs)
    with jax.set_mesh(mesh):
        assert len(compare(fuse(fn), fn, *args)) == 1
        (planned,) = fusion.explain(fn, *args, backend="triton").fusions
    assert inside in planned.absorbed and outside not in planned.absorbed


def test_explicit_meshes_need_not_be_set():
    fn, specs, *_ = EXPLICIT["heads"]
    assert len(compare(fuse(fn), fn, *place(mesh_of(AxisType.Explicit), (X, W), specs))) == 1


def test_gradients_on_an_explicit_mesh_are_fused():
    mesh = mesh_of(AxisType.Explicit)
    args = place(mesh, (X, W, V), MLP_SPECS)
    with jax.set_mesh(mesh):
        assert len(compare(gradient(fuse(explicit_mlp)), gradient(explicit_mlp), *args)) >= 5


def test_sharded_weights_are_scanned_in_place():
    def layers(x, stack):
        return lax.scan(lambda x, w: (x, x @ w), x, stack)[1]

    mesh = mesh_of(AxisType.Explicit)
    args = place(mesh, (X, integers(2, 32, 64)), (P("data"), P(None, None, "model")))
    with jax.set_mesh(mesh):
        assert len(compare(fuse(layers), layers, *args)) == 1
        (planned,) = fusion.explain(layers, *args, backend="triton").fusions
    assert "dynamic_slice" in planned.absorbed


@pytest.mark.parametrize("rows", ["data", ("data", "model")])
def test_a_product_that_gathers_its_weight_is_fused_after_the_gather(rows):
    mesh = mesh_of(AxisType.Explicit)
    args = place(mesh, (X, W), (P(rows), P(rows)))
    with jax.set_mesh(mesh):
        assert len(compare(fuse(jnp.dot), jnp.dot, *args)) == 1


# Automatic meshes. There is more in `test_meshes.py`.


def test_automatic_axes_inside_an_explicit_program_are_fused():
    mesh = mesh_of(AxisType.Explicit)
    args = place(mesh, (X, W, V), MLP_SPECS)
    with jax.set_mesh(mesh):
        plain = jax.sharding.auto_axes(mlp, out_sharding=P("data"))
        assert len(compare(fuse(plain), plain, *args)) == 2


def test_an_empty_array_may_enter_and_leave_a_sharded_function():
    def fn(x, w, nothing):
        y, a, b = lax.split(x @ w, (64, 0, 0), axis=1)
        return y, jnp.arctan2(a, b + 1) * nothing

    def step(fn):
        return jax.jit(jax.value_and_grad(lambda *args: sum(y.sum() for y in fn(*args))))

    mesh = mesh_of(AxisType.Auto)
    with jax.set_mesh(mesh):
        args = place(mesh, (X, W, X[:, :0]), (P(), P(), P()))
        assert_same(step(fuse(fn))(*args), step(fn)(*args))


def test_a_constraint_on_one_device_does_not_stop_a_fusion():
    mesh = Mesh(np.array(jax.devices("cpu")[:1]), "data")

    def fn(x, w):
        return jnp.abs(lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data"))))

    args = place(mesh, (X, W), (P(), P()))
    assert len(compare(fuse(fn), fn, *args)) == 1
    assert "abs" in fusion.explain(fn, *args, backend="triton").fusions[0].absorbed


# Several H100s, compiled only.


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("style", ["shard_map", "explicit"])
def test_kernels_compile_for_four_h100s(style, backend):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = mesh_of(kind, devices=h100.devices(4))
    args = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip([(512, 384), (384, 512), (512, 384)], MLP_SPECS, strict=True)
    ]
    fn = explicit_mlp if style == "explicit" else manual(mlp, mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(fusion.fuse(fn, backend=backend, strict=True)).trace(*args)
    compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    assert h100.backends(compiled) == [backend] * 2
    assert not collectives(compiled)
    assert compiled.output_shardings.is_equivalent_to(args[0].sharding, 2)


# Two processes.

WORKER = """
import functools, sys, jax, numpy as np
from jaxlib import _jax

# Gloo would listen on the address of the host's name.
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
                           cluster_detection_method="deactivate", initialization_timeout=60)
import fusion
from jax import P

rng = np.random.default_rng(0)
whole = [rng.integers(-1, 2, shape).astype(np.float32) for shape in [(16, 32), (32, 64)]]
mesh = jax.sharding.Mesh(np.array(jax.devices()), "k", axis_types=(jax.sharding.AxisType.Explicit,))
args = [
    jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
    for x, spec in zip(whole, [P(None, "k"), P("k")])
]
fn = lambda x, w: jax.numpy.dot(abs(x), w, out_sharding=P())
with jax.set_mesh(mesh):
    result = fusion.fuse(fn, backend="triton", interpret=True, strict=True)(*args)
np.testing.assert_array_equal(result.addressable_data(0), abs(whole[0]) @ whole[1])
print(jax.process_count(), len(result.sharding.device_set))
"""


@pytest.mark.slow
def test_a_contraction_is_summed_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(rank)],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [text.splitlines()[-1:] for text in printed] == [["2 4"]] * 2


def test_an_interpreted_kernel_is_handed_each_devices_shard_with_no_copy_by_jax():
    """That copy needs one of XLA's threads, and all of them may be running kernels."""
    seen = []

    def doubled(shard):
        seen.append(type(shard))
        return [2 * shard]

    def local(shard):
        return call_on_host(doubled, [jax.ShapeDtypeStruct(shard.shape, shard.dtype)], [shard])[0]

    mesh, spec = mesh_of(AxisType.Auto), P(("data", "model"))
    on_each = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    assert_same(jax.jit(on_each)(*place(mesh, [X], [spec])), 2 * X)
    assert seen == [np.ndarray] * mesh.size
