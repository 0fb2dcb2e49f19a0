"""The package as its users get it: installed, among their own files, with or without Triton."""

import ast
import os
import re
import shutil
import subprocess
import sys
import textwrap
import tomllib
import zipfile
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("analysis", "fusion", "pallas_kernels")

INTERPRETED_KERNEL = """
    import jax, jax.numpy as jnp, numpy as np
    import fusion

    def layer(x, row, w):
        return jax.nn.relu((x * row[None, :]) @ w)

    # Small integers, so that the result is exact.
    rng = np.random.default_rng(0)
    shapes = (128, 64), (64,), (64, 128)
    args = [jnp.asarray(rng.integers(-2, 3, shape), jnp.float16) for shape in shapes]
    for backend in BACKENDS:
        report = fusion.explain(layer, *args, backend=backend)
        assert [f.backend for f in report.fusions] == [backend]
        fused = jax.jit(fusion.fuse(layer, backend=backend, interpret=True, strict=True))
        np.testing.assert_array_equal(fused(*args), layer(*args))
    print(fusion.__file__)
"""


def interpreted_kernel(*backends):
    return f"BACKENDS = {backends!r}\n" + textwrap.dedent(INTERPRETED_KERNEL)


def run(*command, cwd, pythonpath=""):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(pythonpath)}
    env.pop("PYTHONSAFEPATH", None)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_interprets_kernels_without_triton(tmp_path):
    hide = "import sys; sys.modules['triton'] = sys.modules['jax_triton'] = None\n"
    program = hide + interpreted_kernel("triton")
    printed = output_of(sys.executable, "-c", program, cwd=tmp_path, pythonpath=ROOT)
    assert Path(printed.strip()).is_relative_to(ROOT)


@pytest.mark.parametrize(
    ("file", "program"),
    [
        ("analysis.py", "import fusion"),
        ("analysis.py", "import analysis, fusion"),
        ("analysis/__init__.py", "import fusion"),
        ("pallas_kernels.py", "import fusion"),
    ],
)
def test_a_module_that_shadows_ours_is_named(tmp_path, file, program):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("")
    (tmp_path / "main.py").write_text(program)
    result = run(sys.executable, "main.py", cwd=tmp_path, pythonpath=ROOT)
    error = result.stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: {tmp_path / file} shadows the package")
    assert "Rename it" in error


def test_a_data_folder_named_analysis_is_harmless(tmp_path):
    (tmp_path / "analysis").mkdir()
    program = "import fusion, analysis; print(analysis.__file__)"
    printed = output_of(sys.executable, "-c", program, cwd=tmp_path, pythonpath=ROOT)
    assert Path(printed.strip()) == ROOT / "analysis" / "__init__.py"


@pytest.mark.slow
def test_the_wheel_runs_elsewhere_with_only_its_declared_dependencies(tmp_path):
    uv = shutil.which("uv") and run("uv", "--version", cwd=tmp_path).returncode == 0
    installer = "--installer=uv" if uv else "--installer=pip"
    output_of(sys.executable, "-m", "build", installer, f"--outdir={tmp_path}", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(PACKAGES)
    assert all(f"{package}/py.typed" in names for package in PACKAGES)
    assert any(name.endswith("/licenses/LICENSE") for name in names)

    venv = tmp_path / "venv"
    python = venv / "bin" / "python"
    output_of(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    pip = ("uv", "pip", "install", "-p", python) if uv else (python, "-m", "pip", "install")
    output_of(*pip, wheel, f"jax=={jax.__version__}", cwd=tmp_path)

    # Mosaic's interpreter takes an operand in registers, as this one is, from JAX 0.12.1.
    backends = ("triton", "mosaic") if jax.__version_info__ >= (0, 12, 1) else ("triton",)
    printed = output_of(python, "-c", interpreted_kernel(*backends), cwd=tmp_path)
    assert Path(printed.strip()).is_relative_to(venv)
    assert "usage" in output_of(venv / "bin" / "gemm-fusion", "--help", cwd=tmp_path).lower()


def test_the_dependencies_are_what_the_packages_import():
    imported = set()
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    imported -= {*PACKAGES, *sys.stdlib_module_names, "_typeshed", "jaxlib"}  # JAX pins its jaxlib.
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", line)[0] for line in requirements}
    assert declared == imported | {"jax-triton"}  # `triton/compat.py` imports that one by its name.
