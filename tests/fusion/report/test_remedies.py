"""Each remedy that a report gives works: applied, the product or the operation is in a kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import analysis
import fusion
from fusion.meshes import regions
from pallas_kernels.device import A100
from pallas_kernels.triton import launch
from tests.support.harness import ON_GPU, kernels

BF16, F32 = jnp.bfloat16, jnp.float32


@dataclasses.dataclass
class Attempt:
    """A call of `explain`, on square arrays of the given types."""

    fn: object
    types: tuple = (BF16, BF16)
    backend: str = "triton"
    device: object = "h100"

    def report(self):
        args = (jax.ShapeDtypeStruct((256, 256), dtype) for dtype in self.types)
        options = {"backend": self.backend, "device": self.device, "measure": False}
        return fusion.explain(self.fn, *args, **options)


def dot(**options):
    return functools.partial(jnp.dot, **options)


def cast(dtype, **options):
    return lambda x, w: jnp.dot(x.astype(dtype), w.astype(dtype), **options)


def dequantised(x, w):
    return x @ w.astype(x.dtype)


def windows_set(**options):
    def fn(x, w):
        dims = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        starts = jnp.abs(x[:2, :1]).astype(jnp.int32)
        return lax.scatter(
            jnp.tile(w, (2, 1)), starts, (x @ w).reshape(2, 128, 256), dims, **options
        )

    return fn


REMEDIES = {
    'pass backend="mosaic" or "triton"': (
        Attempt(jnp.dot, (F32, F32), "auto"),
        Attempt(jnp.dot, (F32, F32), "mosaic"),
        Attempt(jnp.dot, (F32, F32), "triton"),
    ),
    "cast to a real type of at most 32 bits": (
        Attempt(jnp.dot, ("complex64",) * 2),
        Attempt(lambda x, w: x.real @ w.real, ("complex64",) * 2),
    ),
    "use int8 operands, or floating point": (
        Attempt(jnp.dot, ("int32",) * 2),
        Attempt(cast("int8", preferred_element_type="int32"), ("int32",) * 2),
        Attempt(cast(F32), ("int32",) * 2),
    ),
    "ask for an int32 result": (
        Attempt(lax.dot, ("int4",) * 2),
        Attempt(dot(preferred_element_type="int32"), ("int4",) * 2),
    ),
    "use BF16_BF16_F32": (
        Attempt(dot(precision="BF16_BF16_BF16")),
        Attempt(dot(precision="BF16_BF16_F32")),
    ),
    "store the weights as int8": (
        Attempt(dequantised, (BF16, "float8_e4m3fn"), device=A100),
        Attempt(dequantised, (BF16, "int8"), device=A100),
    ),
    "pass unique_indices=True": (Attempt(windows_set()), Attempt(windows_set(unique_indices=True))),
}


def reasons(report):
    return [*report.declined, *(stop for kernel in report.fusions for stop in kernel.stops)]


def assert_cured(remedy, before, *afters):
    assert any(remedy in (reason.remedy or "") for reason in reasons(before)), str(before)
    for after in afters:
        assert after.fusions and not after.declined, str(after)
        assert not any(remedy in (reason.remedy or "") for reason in reasons(after)), str(after)


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_change_of_the_call(remedy):
    assert_cured(remedy, *(attempt.report() for attempt in REMEDIES[remedy]))


def test_fixed_shapes():
    def report(rows):
        x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((rows, 64), (64, 64)))
        return fusion.explain(jnp.dot, x, w, backend="triton")

    assert_cured("export with fixed shapes", report(*jax.export.symbolic_shape("m")), report(64))


def test_a_partition_for_a_group_offset():
    args = jnp.ones((16, 8)), jnp.ones((2, 8, 8)), jnp.array([8, 8])
    before, after = (
        fusion.explain(fn, *args, backend="triton")
        for fn in (
            lambda x, w, sizes: lax.ragged_dot(x, w, sizes, group_offset=(0,)),
            lambda x, w, sizes: fusion.partition(x, sizes) @ w,
        )
    )
    assert_cured("use fusion.partition", before, after)


def test_installing_triton(monkeypatch):
    def scaled(x, w):
        return jnp.tanh(jnp.dot(2 * x, w, precision="highest")).sum(1)

    attempt = Attempt(scaled, (F32, F32), backend="mosaic")
    with monkeypatch.context() as patch:
        patch.setattr(launch, "available", lambda: False)
        before = attempt.report()
    assert_cured("pip install jax-triton", before, attempt.report())


def test_meshes_where_shardings_cannot_be_propagated(monkeypatch):
    monkeypatch.setattr(regions, "on_shards", lambda *_: None)

    def report(fn, axis_type, weight_spec):
        mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
        with jax.set_mesh(mesh):
            x, w = (jax.device_put(np.ones((64, 64), BF16), s) for s in (P("x"), weight_spec))
            return fusion.explain(fn, x, w, backend="triton")

    def manual(x, w):
        def local(x, w):
            return x @ lax.all_gather(w, "x", tiled=True)

        return jax.shard_map(local, in_specs=P("x"), out_specs=P("x"))(x, w)

    assert_cured(
        "use explicit mesh axes, or jax.shard_map",
        report(jnp.dot, AxisType.Auto, P()),
        report(jnp.dot, AxisType.Explicit, P()),
        report(manual, AxisType.Auto, P("x")),
    )
    assert_cured(
        "put the layer inside jax.shard_map",
        report(dot(out_sharding=P("x")), AxisType.Explicit, P("x")),
        report(manual, AxisType.Explicit, P("x")),
    )


def test_the_module_before_a_library_call_is_made():
    operands = "x = bf16[64,64] parameter(0)\n"
    before, after = (
        fusion.explain(analysis.load_hlo(operands + product), backend="triton")
        for product in (
            'y = bf16[64,64] custom-call(x, x), custom_call_target="__cublas$gemm"',
            "y = bf16[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        )
    )
    assert_cured("before its optimisations", before, after)


@pytest.mark.skipif(ON_GPU, reason="it needs a platform with no kernels")
def test_interpreting_on_a_cpu():
    def layer(x, codes):
        return x @ (codes.astype(x.dtype) * 3)

    args = jax.ShapeDtypeStruct((16, 4096), BF16), jax.ShapeDtypeStruct((4096, 4096), jnp.int4)
    with pytest.raises(fusion.NotFusedError, match="Remedy: pass interpret=True"):
        jax.jit(fusion.fuse(layer, strict=True)).lower(*args)
    assert kernels(jax.jit(fusion.fuse(layer, strict=True, interpret=True)).lower(*args))
