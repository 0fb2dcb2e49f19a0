"""`enable` and `disable`, and `gemm-fusion run`."""

import os
import pathlib
import subprocess
import sys
import textwrap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import fusion
from fusion.cli import commands
from fusion.hook import compat, programs
from fusion.hook.survey import Survey
from tests.support import ROOT, h100
from tests.support.fusing import integers, kernels
from tests.support.harness import ON_GPU, assert_same

X, W = integers(16, 32), integers(32, 32)


def enable():
    return fusion.enable(backend="triton", interpret=not ON_GPU)


def layer(x, w):
    return jnp.abs((x + 1) @ w)


def launches(jitted, *args):
    return len(kernels(jitted.lower(*args)))


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    fusion.disable()


def test_one_jitted_function_follows_the_setting():
    jitted, expected = jax.jit(layer), np.abs((X + 1) @ np.asarray(W))
    assert launches(jitted, X, W) == 0
    enable()
    assert launches(jitted, X, W) == 1
    assert_same(jitted(X, W), expected)
    fusion.disable()
    assert launches(jitted, X, W) == 0


def test_a_call_is_compiled_again_under_another_setting(monkeypatch):
    names = []
    monkeypatch.setattr(programs, "LISTENERS", [lambda name, plans: names.append(name)])
    jitted = jax.jit(lambda x, w: layer(x, w))
    jitted(X, W)
    with enable():
        jitted(X, W), jitted(X, W)
    jitted(X, W)
    assert names == ["jit(<lambda>)"]


def test_with_restores_the_earlier_setting_even_after_an_error():
    jitted = jax.jit(layer)
    with enable():
        with pytest.raises(KeyError), fusion.disable():
            assert launches(jitted, X, W) == 0
            raise KeyError
        assert launches(jitted, X, W) == 1
    assert launches(jitted, X, W) == 0


def test_other_threads_are_fused_too():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(launches(jax.jit(layer), X, W)))
    with enable():
        thread.start(), thread.join()
    assert counts == [1]


def test_a_fused_function_keeps_its_own_options():
    inner = fusion.fuse(jnp.dot)  # Under "auto", XLA takes so small a product.
    with enable():
        lowered = jax.jit(lambda x, w: inner(layer(x, w), w)).lower(X, W)
    assert len(kernels(lowered)) == lowered.as_text().count("dot_general") == 1


def test_gradients_loops_constants_effects_and_donation_pass_through():
    seen, bias, scale = [], integers(32, seed=1), np.arange(32, dtype=np.float32) % 3

    def step(w, x):
        def loss(w):
            return lax.scan(lambda x, _: (layer(x, w) * scale + bias, None), x, length=1)[0].sum()

        jax.debug.callback(seen.append, x.sum(), ordered=True)
        return w - jax.grad(loss)(w)

    expected, w = jax.jit(step)(W, X), jnp.copy(W)
    with enable():
        jitted = jax.jit(step, donate_argnums=0)
        assert launches(jitted, w, X) >= 2
        assert_same(jitted(w, X), expected)
    jax.effects_barrier()
    assert w.is_deleted() and len(seen) == 2


def test_sharded_arguments_are_fused():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "data")
    jitted = jax.jit(layer, in_shardings=(jax.NamedSharding(mesh, P("data")), None))
    args = jax.device_get((X, W))
    expected = jitted(*args)
    with fusion.enable(backend="triton", interpret=True):
        assert launches(jitted, *args) == 1
        assert_same(jitted(*args), expected)


def test_a_program_of_small_products_is_not_even_planned(monkeypatch):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), "x"), P())

    def lowered(*shapes):
        specs = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes)
        return jax.jit(lambda a, b, w: jnp.tanh(a[:, None] + b) @ w).lower(*specs)

    small = (4, 64), (4, 64), (64, 64)
    plain = lowered(*small).as_text()
    with fusion.enable():
        assert kernels(lowered((512, 512), (256, 512), (512, 512)))
        monkeypatch.delattr(programs.primitive, "around")
        assert lowered(*small).as_text() == plain


def test_equal_products_are_sized_once_at_any_depth():
    def fn(x, w):
        return lax.fori_loop(0, 2, lambda _, x: x @ w @ w, x @ w) @ w[:, :8]

    survey = Survey.of(jax.make_jaxpr(fn)(X, W))
    assert len(survey.products) == 2 and not survey.has_large_product and not survey.asked


def test_a_bad_back_end_changes_nothing():
    with pytest.raises(ValueError, match="'cublas'"):
        fusion.enable(backend="cublas")
    assert launches(jax.jit(layer), X, W) == 0


@pytest.mark.parametrize("hook", ["jax.interpreters.mlir.moved", "jax.interpreters.mlir.lower_fun"])
def test_a_jax_whose_hook_is_gone_or_has_changed_warns(hook, monkeypatch):
    monkeypatch.setattr(compat, "HOOK", hook)
    with pytest.warns(fusion.KernelBuildWarning, match=hook):
        programs.install.__wrapped__()


# The command.

SCRIPT = """
    import os, sys
    os.environ["JAX_ENABLE_X64"] = "1"
    import jax, jax.numpy as jnp, neighbour

    @jax.jit
    def my_step(x):
        return jnp.abs(x @ x)

    print(__name__, sys.argv[1:], jnp.zeros(()).dtype, my_step(jnp.ones((16, 16), "float32")).sum())
    sys.exit(neighbour.STATUS)
"""


def test_run_fuses_a_script_reports_and_passes_on_its_status(tmp_path):
    (tmp_path / "analysis.py").write_text(textwrap.dedent(SCRIPT))
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    flags = ["--backend=triton", "--interpret", "--report"]
    done = subprocess.run(
        [sys.executable, "-m", "fusion", "run", *flags, tmp_path / "analysis.py", "-m", "--report"],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (7, "__main__ ['-m', '--report'] float64 4096.0\n")
    assert "== jit(my_step) ==\n" in done.stderr and "1 fused" in done.stderr
    assert "analysis.py:8" in done.stderr


def test_run_takes_a_module_and_shows_its_error_as_python_does(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("broken.py").write_text("import sys\nraise KeyError(sys.argv[1:])")
    assert commands.main(["run", "-m", "broken", "--help"]) == 1
    error = capfd.readouterr().err
    assert "KeyError: ['--help']" in error and error.count("File ") == 1
    assert commands.main(["run", "-m", "absent"]) == 1
    assert "No module named absent" in capfd.readouterr().err
    assert commands.main(["run", "absent.py"]) == 2
    assert "absent.py: No such file" in capfd.readouterr().err
