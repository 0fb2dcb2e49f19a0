"""Under "auto" a fault in the library warns and leaves that part to XLA. Otherwise it is raised."""

import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import P

import fusion
from analysis import idioms
from analysis.grow import driver
from fusion import compat
from fusion.meshes import runs
from fusion.plan import chooser
from pallas_kernels import backends
from pallas_kernels.mosaic.machine import compat as mosaic_compat
from pallas_kernels.triton import compat as triton_compat
from tests.support import ROOT, h100, harness
from tests.support.fusing import integers
from tests.support.harness import assert_same, kernels

X, W = jax.device_put((integers(8, 16), integers(16, 16)), jax.devices("cpu")[0])


def two_layers(x, w):
    return jax.nn.relu(jax.nn.relu(x @ w) @ w[:, :8])


def taking(backend):
    """Makes "auto" take a kernel of `backend`, however small the product is."""
    return chooser.choose_with(
        lambda found: next(c for c in found if c.config and c.config.backend == backend)
    )


def plant(monkeypatch, module, name, error, calls=None):
    """Makes a function fail: in every call, or in as many of its first."""
    original, made = getattr(module, name), []

    def broken(*args, **kwargs):
        made.append(args)
        if calls is None or len(made) <= calls:
            raise error("a planted fault")
        return original(*args, **kwargs)

    monkeypatch.setattr(module, name, broken)


@pytest.mark.parametrize(
    ("module", "name", "error", "left"),
    [
        (idioms, "restate", TypeError, 0),
        (driver, "Site", RecursionError, 0),
        (driver, "grow", AssertionError, 1),
        (backends, "estimates", ZeroDivisionError, 1),
        (backends, "build", KeyError, 1),
        (runs, "evaluate_in_runs", IndexError, 0),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_fault_leaves_its_part_to_xla(monkeypatch, module, name, error, left):
    plant(monkeypatch, module, name, error, calls=1)
    message = rf"failed, so XLA runs it.*{error.__name__}.*a planted fault"
    with taking("triton"), pytest.warns(fusion.KernelBuildWarning, match=message) as caught:
        lowered = jax.jit(fusion.fuse(two_layers, interpret=True)).lower(X, W)
    assert (len(caught), len(kernels(lowered))) == (1, left)
    assert_same(lowered.compile()(X, W), two_layers(X, W))


@pytest.mark.parametrize("options", [{"backend": "triton"}, {"strict": True}])
@pytest.mark.parametrize(("module", "name"), [(idioms, "restate"), (backends, "build")])
def test_a_fault_is_raised_if_kernels_were_asked_for(monkeypatch, module, name, options):
    plant(monkeypatch, module, name, KeyError)
    with taking("triton"), pytest.raises(KeyError, match="a planted fault"):
        fusion.fuse(two_layers, interpret=True, **options)(X, W)


def test_a_report_gives_the_fault_as_the_reason(monkeypatch):
    plant(monkeypatch, driver, "grow", TypeError)
    with pytest.warns(fusion.KernelBuildWarning):
        report = fusion.explain(two_layers, X, W)
    assert ["a planted fault" in reason.why for reason in report.declined] == [True, True]


def test_a_fault_in_choosing_residuals_leaves_that_to_jax(monkeypatch):
    def gradient(fn):
        return jax.grad(lambda w: fn(X, w).sum())(W)

    plant(monkeypatch, compat, "linearize", TypeError)
    with pytest.warns(fusion.KernelBuildWarning, match="residuals.*a planted fault"):
        assert_same(gradient(fusion.fuse(two_layers)), gradient(two_layers))


def test_the_programs_own_error_comes_with_no_warning():
    def looping(w):
        return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y @ w + 1, w).sum()

    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(fusion.fuse(looping))(W)


def _bad_instruction(monkeypatch):
    monkeypatch.setattr(mosaic_compat, "ending_block", lambda wait: "no.such.instruction;")
    return taking("mosaic")


def _future_ptx(monkeypatch):
    monkeypatch.setitem(triton_compat.PTX_VERSIONS, 90, 99)
    return taking("triton")


def _triton_fails(monkeypatch):
    plant(monkeypatch, triton_compat.jax_triton().triton_lib, "compile_ttir_inplace", RuntimeError)
    return taking("triton")


def _mosaic_fails(monkeypatch):
    plant(monkeypatch, mosaic_compat, "no_unrolling", RuntimeError)
    return taking("mosaic")


def _too_many_stages(monkeypatch):
    def pick(found):
        best = next(c for c in found if c.config and c.config.backend == "triton")
        config = type(best.config)(block_m=64, block_n=64, block_k=128, stages=12)
        return type(best)(**vars(best) | {"config": config})

    return chooser.choose_with(pick)


@harness.cross_compiles
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_triton_fails, "planted"),
        (_mosaic_fails, "planted"),
        (_bad_instruction, "failed"),
        (_future_ptx, "ptxas"),
        (_too_many_stages, "shared memory"),
    ],
)
def test_a_kernel_that_cannot_be_compiled_or_loaded_is_left_to_xla(monkeypatch, spoil, cause):
    args = harness.arrays("bf16[128,2048] bf16[2048,136]")
    jax.clear_caches()  # Another case may have lowered the same kernel.
    with (
        spoil(monkeypatch),
        pytest.warns(fusion.KernelBuildWarning, match=f"Building gemm.*{cause}"),
    ):
        compiled = h100.compile_for_h100(fusion.fuse(lambda x, w: jnp.exp(x @ w)), *args)
    assert not h100.kernel_calls(compiled)


@pytest.mark.parametrize(
    "move",
    [
        "del jax._src.interpreters.ad.linearize_jaxpr",
        pytest.param("sys.modules['jax._src.checkify'] = None", marks=pytest.mark.slow),
    ],
)
def test_a_private_name_that_has_moved_gives_one_warning_and_plain_xla(move):
    script = f"""
        import sys, warnings, jax, jax.experimental.checkify, jax._src.interpreters.ad, pytest
        {move}
        import fusion

        x = jax.numpy.ones((8, 8))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for scale in (2, 3):
                fused = fusion.fuse(lambda x: x @ x * scale, interpret=True)
                assert (fused(x) == 8 * scale).all()
            assert "fuse" not in str(jax.make_jaxpr(fused)(x))
            assert "has no jax._src" in str(fusion.explain(lambda x: x @ x, x))
        with pytest.raises(ImportError, match="install an earlier JAX"):
            fusion.fuse(lambda x: x @ x, backend="triton", interpret=True)(x)
        print(*(warning.message for warning in caught), sep="\\n")
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    assert done.returncode == 0, done.stderr
    (warning,) = done.stdout.splitlines()
    assert warning.startswith(f"JAX {jax.__version__} has no jax._src.")


# Programs on a mesh that once raised.


def _in_shard_map(fn):
    return jax.shard_map(fn, in_specs=(P("x"), P()), out_specs=P("x"), check_vma=False)


def _with_auto_axes(fn):
    return jax.sharding.auto_axes(fn, out_sharding=P("x"))


def _with_explicit_axes_again(fn):
    return _with_auto_axes(jax.sharding.explicit_axes(fn, in_sharding=(P("x"), P())))


@harness.on_each_backend
@pytest.mark.parametrize(
    "wrap", [jax.named_call, _in_shard_map, _with_auto_axes, _with_explicit_axes_again]
)
def test_a_softmax_runs_under_each_kind_of_mesh_axis(wrap, backend):
    def scores(x, w):
        return jax.nn.log_softmax(x @ w)

    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])):
        args = jax.device_put((X, W), (P("x"), P()))
        lowered = harness.fused(wrap(scores), backend).lower(*args)
        result = lowered.compile()(*args)
    assert kernels(lowered)
    harness.assert_right(scores, (X, W), result)
