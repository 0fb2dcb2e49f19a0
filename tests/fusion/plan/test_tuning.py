"""`autotune` on interpreted kernels under a stopwatch of our own, and the cache that it fills."""

import dataclasses
import itertools
import json
import multiprocessing.pool
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion import stopwatch, targets
from fusion.plan import chooser, tuning_cache
from fusion.plan.tuning_cache import Entry
from fusion.tuning import tuner
from pallas_kernels import backends
from pallas_kernels.device import A100, H100

DEVICE = targets.present() or H100
ENTRY = Entry("f32 m=2 n=2 k=2", "xla", [], {}, 1e-6, 1e-6)


def layer(x, scale, w):
    return jax.nn.relu((x * scale) @ w)


def arguments():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(jnp.bfloat16) for shape in [(32, 64), (64,), (64, 32)]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "_MOST_TRIALS", 3)
    return tmp_path / "cache" / "tuning.json"


@pytest.fixture
def fastest(monkeypatch):
    """Makes the trial at a given place the fastest. XLA's is first."""

    def install(place):
        def measure(calls, rounds):
            winner = list(calls)[place]
            return {trial: stopwatch.Timing(1 if trial is winner else 2) for trial in calls}

        monkeypatch.setattr(stopwatch, "measure", measure)

    return install


@pytest.fixture
def built(monkeypatch):
    """The config of each kernel that is built."""
    configs, build = [], backends.build

    def record(gemm, config, *rest):
        configs.append(config)
        return build(gemm, config, *rest)

    monkeypatch.setattr(backends, "build", record)
    return configs


def tune(fn=layer, **options):
    return fusion.autotune(fn, *arguments(), **{"interpret": True, "seconds": 600, **options})


def lower(**options):
    return jax.jit(fusion.fuse(layer, interpret=True, **options)).lower(*arguments())


def candidates():
    found = []
    with chooser.choose_with(lambda offered: found.append(offered) or offered[0]):
        fusion.explain(layer, *arguments())
    return found[0]


def test_the_fastest_kernel_is_stored_and_later_used_without_timing(
    fastest, built, cache, monkeypatch, capsys
):
    fastest(-1)
    (product,) = tune().products
    winner = product.trials[-1].candidate.config
    assert len(product.trials) == 3 and product.trials[0].candidate.config is None
    assert f"chose {winner.backend}" in capsys.readouterr().err
    (record,) = json.loads(cache.read_text())["entries"]
    assert (record["gpu"], record["config"]) == ("interpreter", dataclasses.asdict(winner))

    monkeypatch.delattr(stopwatch, "measure")
    built.clear()
    lower()
    assert built == [winner]
    assert "cached" in str(tune())


def test_xla_can_win_and_only_auto_follows_it(fastest, built):
    fastest(0)
    assert tune().products[0].entry.backend == "xla"
    with pytest.raises(fusion.NotFusedError, match="autotune measured no kernel"):
        lower(strict=True)
    built.clear()
    lower(backend="triton")
    assert [config.backend for config in built] == ["triton"]
    fastest(1)
    assert tune(retune=True).products[0].entry.backend != "xla"


@pytest.mark.parametrize("fault", ["differs", "failed to build"])
def test_a_bad_kernel_is_rejected_however_fast(fault, fastest, monkeypatch):
    bad, build = [c.config for c in tuner.shortlist(candidates()) if c.config][1], backends.build

    def sabotage(gemm, config, *rest):
        kernel = build(gemm, config, *rest)
        if config == bad and fault == "failed to build":
            raise ValueError("sabotaged")
        return (lambda *xs: [2 * y for y in kernel(*xs)]) if config == bad else kernel

    monkeypatch.setattr(backends, "build", sabotage)
    fastest(-1)
    (product,) = tune().products
    rejected = [trial for trial in product.trials if trial.candidate.config == bad]
    assert rejected and all(fault in trial.fault for trial in rejected)
    assert product.entry.config != dataclasses.asdict(bad) and "rejected" in str(product)


def test_with_no_time_xla_and_one_kernel_are_measured_for_each_distinct_product():
    def model(x, scale, w):
        return [layer(x, scale, w), layer(x[::-1], scale, w[:, :16])], "static"

    result = tune(model, seconds=1e-9, progress=False)
    assert [len(product.trials) for product in result.products] == [2, 2]
    assert all(trial.seconds > 0 for product in result.products for trial in product.trials)


def test_bad_input():
    assert "No product" in str(tune(lambda *xs: xs))
    with pytest.raises(ValueError, match="positive, not 0"):
        tune(seconds=0)
    with pytest.raises(TypeError, match="real arrays"):
        fusion.autotune(jnp.dot, *[jax.ShapeDtypeStruct((4, 4), "f4")] * 2, interpret=True)
    if targets.present() is None:
        with pytest.raises(RuntimeError, match="NVIDIA GPU"):
            tune(interpret=False)


def test_explain_follows_the_cache():
    wanted = [c for c in candidates() if c.config and c.config.backend == "triton"][5]
    tuning_cache.store(wanted.key, DEVICE, False, Entry.of(wanted, 1, 2))
    assert [f.config for f in fusion.explain(layer, *arguments()).fusions] == [wanted.config]


def test_an_entry_survives_a_new_field_and_never_yields_an_unknown_kernel():
    offered = candidates()
    wanted = next(c for c in offered[2:] if c.config and c.config.split_k == 1)
    entry = Entry.of(wanted, 1, 2)
    older = {name: value for name, value in entry.config.items() if name != "split_k"}
    assert dataclasses.replace(entry, config=older).pick(offered) is wanted
    assert dataclasses.replace(entry, config=older | {"band": 5}).pick(offered) is wanted
    for change in ({"block_m": -1}, {"removed": 1}, {"stages": [2]}):
        assert dataclasses.replace(entry, config=entry.config | change).pick(offered) is offered[0]


def test_entries_are_keyed_by_fusion_gpu_and_versions(monkeypatch):
    tuning_cache.store("a", H100, False, ENTRY)
    assert tuning_cache.lookup("a", H100, False) == ENTRY
    for other in [("b", H100, False), ("a", A100, False), ("a", H100, True)]:
        assert tuning_cache.lookup(*other) is None
    monkeypatch.setattr(tuning_cache, "versions", lambda: {"jax": "0"})
    assert tuning_cache.lookup("a", H100, False) is None


def test_concurrent_writers_lose_nothing(cache):
    with multiprocessing.pool.ThreadPool(4) as pool:
        pool.map(lambda i: tuning_cache.store(f"{i:02}", H100, False, ENTRY), range(12))
    stored = [record["fusion"] for record in json.loads(cache.read_text())["entries"]]
    assert stored == [f"{i:02}" for i in range(12)]
    assert not list(cache.parent.glob("*.tmp"))


@pytest.mark.parametrize(
    ("content", "mode", "problem"),
    [
        (b'{"format": 1, "entr', 0o644, "cannot be read"),
        (b"\xff\x00\x80", 0o644, "cannot be read"),
        (b"[" * 200_000, 0o644, "cannot be read"),
        (b"[]", 0o644, "not a tuning cache"),
        (b'{"format": 1, "entries": [{"fusion": 3}]}', 0o644, "entry 0 has no valid 'fusion'"),
        (b'{"format": 2}', 0o644, "format is 2"),
        (b'{"format": 1, "entries": []}', 0o444, "read-only"),
    ],
    ids=itertools.count(),
)
def test_an_unusable_cache_warns_once_and_is_left_alone(cache, content, mode, problem):
    cache.parent.mkdir()
    cache.write_bytes(content)
    cache.chmod(mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in "ab":
            assert tuning_cache.lookup(key, H100, False) is None
            tuning_cache.store(key, H100, False, ENTRY)
            assert tuning_cache.lookup(key, H100, False) == ENTRY
    assert [(w.category, problem in str(w.message)) for w in caught] == [
        (fusion.TuningCacheWarning, True)
    ]
    assert cache.read_bytes() == content


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning_cache.path() == tmp_path / "jax-gemm-fusion" / "tuning.json"
