"""A program, a command line, a pickle or a tuning cache of release 0.1 still works."""

import dataclasses
import functools
import importlib
import inspect
import json
import pathlib
import pickle
import runpy
import shutil
import sys

import jax
import jax.numpy as jnp
import pytest

import fusion
from benchmarks.workloads import WORKLOADS, Draw
from fusion.plan import tuning_cache
from pallas_kernels.config import MosaicConfig, TritonConfig

SUPPORT = pathlib.Path(__file__).parents[1] / "support"
NAMES = (SUPPORT / "released_names.txt").read_text().splitlines()[1:]
CACHE = SUPPORT / "tuning_format_1.json"
ENTRIES = json.loads(CACHE.read_text())["entries"]


def member(owner, name):
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return next((field for field in fields if field.name == name), None) or getattr(owner, name)


def assert_takes(function, arguments):
    """Every call that fitted `arguments` fits `function`, and means the same."""
    released = inspect.signature(eval(f"lambda {arguments}: None")).parameters.values()
    today = inspect.signature(function).parameters
    for place, old in enumerate(released):
        new = today[old.name]
        assert new.kind == old.kind or new.kind == new.POSITIONAL_OR_KEYWORD
        assert old.kind == old.KEYWORD_ONLY or list(today).index(old.name) == place
        assert old.default is old.empty or new.default == old.default
    added = (new for name, new in today.items() if name not in [old.name for old in released])
    assert all(new.default is not new.empty or new.kind == new.VAR_KEYWORD for new in added)


@pytest.mark.parametrize("line", NAMES)
def test_a_name_is_where_it_was_and_takes_its_arguments(line):
    path, has_signature, arguments = line.partition("(")
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    # `import fusion` alone was enough to reach `fusion.planning`.
    package, *inner = module.split(".")
    assert functools.reduce(getattr, inner, sys.modules[package]) is found
    found = functools.reduce(member, name.split(".") if name else (), found)
    if has_signature:
        assert_takes(found, arguments.removesuffix(")"))


_EXAMPLE = "--backend --interpret --strict --steps"
FLAGS = {
    "fusion": "explain doctor",
    "fusion explain": "--backend --device --json --emit --html",
    "benchmarks": "--size --backend --no-flags --torch-mode --rounds --jobs --seconds --out --docs "
    "--no-report",
    "benchmarks.analysis_time": "--layers --backend --lower --profile",
    "benchmarks.fit": "files",
    "benchmarks.report": "files --docs",
    "benchmarks.sweep": "--random --seed --variants --random-variants --jobs --seconds --out",
    "examples.demo": "--backend",
    "examples.equinox_mixer": _EXAMPLE,
    "examples.flax_transformer": _EXAMPLE,
    "examples.llama": "--model --weights --group --tokens --raw",
    "examples.moe": _EXAMPLE,
    "tests.fuzz": "--count --start --backend --jobs --seconds --timeout --exact --aligned "
    "--sources --show",
}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command, monkeypatch, capsys):
    module, *words = command.split()
    monkeypatch.setattr(sys, "argv", [module, *words, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(module, run_name="__main__")
    listed = capsys.readouterr().out.replace(",", " ").split()
    assert set(FLAGS[command].split()) <= set(listed)


def test_a_pickled_ragged_array_opens():
    """It is `partition(partition(arange(8.0), [4, 4]), [[1, 2], [3, 1]])`."""
    r = pickle.loads((SUPPORT / "released_ragged.pickle").read_bytes())
    assert isinstance(r, fusion.Ragged)
    assert jax.jit(lambda r: r.sum())(r).tolist() == [[0, 3], [15, 7]]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["product"])
def test_a_stored_config_is_one_of_todays(entry):
    kinds = {"mosaic": MosaicConfig, "triton": TritonConfig, "xla": dict}
    config = kinds[entry["backend"]](**entry["config"])
    assert entry["config"].items() <= getattr(config, "__dict__", {}).items()


@pytest.fixture
def released_cache(tmp_path, monkeypatch):
    shutil.copy(CACHE, tmp_path / "tuning.json")
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning_cache, "versions", lambda: ENTRIES[0]["versions"])


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("swiglu", "bf16 m=16384 n=2816 k=1024"),
        ("int4_decode", "bf16 m=16 n=28672 k=8192"),
        ("nearest", "bf16 m=262144 n=4096 k=128"),
    ],
)
def test_a_stored_entry_still_chooses_its_programs_kernel(released_cache, name, product):
    (entry,) = (entry for entry in ENTRIES if entry["product"] == product)
    workload = WORKLOADS[name]
    args = jax.eval_shape(lambda: workload.make(Draw(0), *workload.full))
    (kernel,) = fusion.explain(workload.fn, *args, device="h100").fusions
    assert (kernel.gemm.digest, kernel.backend) == (entry["fusion"], entry["backend"])
    stored = entry["config"] | {"band": kernel.config.band}  # That is always the planner's.
    assert stored.items() <= vars(kernel.config).items()


def test_a_small_program_keeps_the_digest_of_its_entry():
    args = [jnp.ones(shape, jnp.bfloat16) for shape in [(32, 64), (64,), (64, 32)]]
    report = fusion.explain(lambda x, s, w: jax.nn.relu((x * s) @ w), *args, backend="triton")
    assert report.fusions[0].gemm.digest == ENTRIES[-1]["fusion"]
