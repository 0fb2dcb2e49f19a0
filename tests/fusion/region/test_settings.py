"""Under each of JAX's settings, `fuse` works or falls back with a reason."""

import concurrent.futures
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import fusion
from tests.support import ROOT
from tests.support.fusing import check, fuse, integers, kernels
from tests.support.harness import assert_same

X, W = integers(8, 16), integers(16, 16)


def layer(x, w):
    return jax.nn.relu((x + x[:1]) @ w * 2)


def test_x64_keeps_kernels_for_narrower_types():
    def fn(x, stack, rows):
        return lax.scan(
            lambda x, w: (layer(x[rows] + jnp.arange(16.0, dtype="f4"), w), None), x, stack
        )[0]

    with jax.enable_x64():
        args = X, jnp.stack([W, -W]), jnp.arange(8)[::-1]
        assert check(fuse(fn), fn, *args)
        assert check(
            jax.grad(lambda *a: fuse(fn)(*a).sum()), jax.grad(lambda *a: fn(*a).sum()), *args
        )


def test_x64_products_go_to_xla_with_a_reason():
    with jax.enable_x64():
        x, w = X.astype(float) + 2**-40, W.astype(float)
        assert_same(fuse(layer, strict=False)(x, w), layer(x, w))
        with pytest.raises(fusion.NotFusedError, match=r"float64.*at most 32 bits"):
            fuse(layer)(x, w)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_x64_kernels_lower_for_a_gpu(backend):
    args = [jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)] * 2
    with jax.enable_x64():
        fused = jax.jit(fusion.fuse(layer, backend=backend, strict=True))
        (launch,) = kernels(fused.trace(*args).lower(lowering_platforms=("cuda",)))
    assert backend in launch


def test_the_default_precision_is_honoured_and_is_part_of_the_cache_key():
    # Only a product in full f32 keeps the last bit of these.
    x, fused = jnp.eye(16) * (1 + 2**-20), fuse(jnp.dot)
    np.testing.assert_allclose(fused(x, W), W, rtol=2**-10)
    default = jax.make_jaxpr(fused)(x, W)
    with jax.default_matmul_precision("highest"):
        assert_same(fused(x, W), W * (1 + 2**-20))
        assert "HIGHEST" in str(jax.make_jaxpr(fused)(x, W)) and "HIGHEST" not in str(default)
        assert fusion.explain(jnp.dot, x, W, backend="triton").fusions[0].gemm.exact


@pytest.mark.parametrize("algorithm", ["BF16_BF16_F32", "F16_F16_F32", "F32_F32_F32"])
def test_dot_algorithms_round_their_operands_as_they_say(algorithm):
    bits = {"BF16": 7, "F16": 10, "F32": 23}[algorithm.split("_")[0]]
    x = jnp.eye(16) * (1 + 2**-9 + 2**-20)
    expected = W * lax.reduce_precision(x[0, 0], 8, bits)
    assert_same(fuse(lambda x, w: jnp.dot(x, w, precision=algorithm))(x, W), expected)


def test_a_dot_algorithm_of_several_passes_is_fused_or_explained():
    def fn(x, w):
        return jnp.dot(x, w, precision="BF16_BF16_F32_X6")

    report = fusion.explain(fn, X, W, backend="triton")
    assert [f.gemm.exact for f in report.fusions] + ["X6" in r.why for r in report.declined] == [
        True
    ]


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_strict_promotion(backend):
    def fn(x, w, scale):
        y = x @ (w.astype(x.dtype) * scale[None])
        return jax.nn.relu(y).astype(jnp.float32).sum(1)

    args = integers(64, 128, dtype=jnp.bfloat16), integers(128, 64, dtype=jnp.int8)
    args += (integers(64, dtype=jnp.bfloat16),)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert check(fuse(fn, backend=backend), fn, *args)
        fused = jax.jit(fusion.fuse(fn, backend=backend, strict=True))
        (launch,) = kernels(fused.trace(*args).lower(lowering_platforms=("cuda",)))
    assert backend in launch


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_in_what_the_pass_itself_traces(backend, x64):
    """A count of labels, a permutation, a tile table and a picked label are all rewritten."""

    def fn(x, w, labels):
        order = jnp.argsort(labels)
        y = jax.lax.ragged_dot(x[order], w, jnp.bincount(labels, length=4).astype(jnp.int32))
        return y[jnp.argsort(order)], jnp.take_along_axis(x @ w[0], labels[:, None], 1)

    args = integers(40, 16), integers(4, 16, 8), jnp.arange(40, dtype=jnp.int32) % 3
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(x64),
    ):
        assert len(check(fuse(fn, backend=backend), fn, *args)) == 2


def test_disable_jit_runs_the_function_on_concrete_values():
    def fn(x, w):
        return layer(x, w) if x[0, 0] > -5 else None

    with jax.disable_jit():
        assert_same(fuse(fn, strict=False)(X, W), layer(X, W))
        with pytest.raises(fusion.NotFusedError, match="disable_jit"):
            fuse(fn)(X, W)


def test_debug_nans_names_the_operation():
    fused = fuse(lambda x, w: jnp.sqrt(x @ w))
    with jax.debug_nans():
        assert_same(fused(X * 0, W), X * 0)
        for fn in (fused, jax.jit(fused)):
            with pytest.raises(FloatingPointError, match="sqrt"):
                fn(X, W)


@pytest.mark.slow
def test_the_checks_of_jax_itself_pass():
    def loss(x, w):
        return lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, w]))[0].sum()

    with jax.enable_checks(), jax.checking_leaks():
        assert check(jax.grad(fuse(loss)), jax.grad(loss), X, W)


# Export.


def symbolic():
    return jax.ShapeDtypeStruct(export.symbolic_shape("rows, 16"), X.dtype)


def test_export_with_symbolic_shapes_falls_back_and_differentiates():
    def fn(x, w):
        first, second = jnp.split(layer(x, w), 2, axis=1)
        top, bottom = jnp.split(jnp.concatenate([first, second]), 2)
        return lax.scan(lambda c, row: (c + row[0] * w[1], None), w[0], top - bottom)[0].sum()

    for fused in (fusion.fuse(fn), fuse(fn, strict=False)):
        exported = export.export(jax.jit(jax.grad(fused)))(symbolic(), W)
        assert not kernels(jax.jit(exported.call).lower(X, W))
        for x in (X, X[:3]):
            assert_same(exported.call(x, W), jax.grad(fn)(x, W))
    with pytest.raises(fusion.NotFusedError, match=r"symbolic.*fixed shapes"):
        export.export(jax.jit(fuse(layer)))(symbolic(), W)


def test_export_keeps_a_kernel_only_if_its_back_end_is_named():
    def fn(x, w, rows):
        return layer(x, w), rows + 1

    def exported(**options):
        args = [jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)] * 2
        fused = jax.jit(fusion.fuse(fn, strict=True, **options))
        return export.export(fused, platforms=["cuda"])(*args, symbolic())

    assert "mosaic_gpu" in exported(backend="mosaic").mlir_module()
    with pytest.raises(fusion.NotFusedError, match=r'exported.*backend="mosaic"'):
        exported()


# Threads and processes.


def test_threads_trace_compile_and_run_at_once():
    shared = fuse(layer)

    def work(seed):
        x = integers(8 + seed % 3, 16, seed=seed)
        own = jax.grad(fuse(lambda x: layer(x, W).sum()))
        return x, shared(x, W), own(x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, y, gradient in pool.map(work, range(8)):
            assert_same((y, gradient), (layer(x, W), jax.grad(lambda x: layer(x, W).sum())(x)))


CACHED = """
import hashlib, sys, jax, jax.numpy as jnp, fusion
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
x = jax.device_put(jax.numpy.zeros((256, 256), jnp.bfloat16))
fn = lambda x, w: jnp.tanh((x + x[:1]) @ w) * w
hits.clear()
fusion.fuse(fn, backend="triton" if jax.default_backend() == "gpu" else "auto")(x, x)
print(sum(hits))
for backend in "mosaic", "triton":
    traced = jax.jit(fusion.fuse(fn, backend=backend, strict=True)).trace(x, x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert f"custom_call @{backend}" in text
    print(hashlib.sha256(text.encode()).hexdigest())
"""


@pytest.mark.slow
def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path):
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", CACHED, tmp_path],
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        ).split()
        for seed in "12"
    )
    assert (first[0], second[0]) == ("0", "1")
    # The key is a digest of the module, so each emitter must write the same one every time.
    assert first[1:] == second[1:] and len(first) == 3
