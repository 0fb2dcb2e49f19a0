"""A seeded slice of the random programs. `python -m tests.fuzz` runs any number of them."""

import dataclasses
import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import fusion
from fusion import oracle
from fusion.plan import chooser
from tests import fuzz
from tests.random_programs import (
    FAMILIES,
    InvariantError,
    epilogues,
    generate,
    operands,
    program,
    structures,
    trial,
    verify,
)


def seeded(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def programs(draw):
    """Hypothesis makes every choice, so it can mutate and shrink a program."""
    return generate(lambda count: draw(st.sampled_from(range(count))))


@pytest.mark.parametrize(
    ("backend", "aligned", "count", "least"), [("triton", None, 20, 16), ("mosaic", True, 9, 5)]
)
def test_kernels_keep_the_contract(backend, aligned, count, least):
    reached = []

    # So few programs cover more as independent seeds than as mutations of one another, and
    # `python -m tests.fuzz --family products --seeds SEED` repeats one.
    @seeded(count)
    @given(st.integers(0, 2**20))
    def holds(seed):
        subject = program(seed, aligned=aligned)
        note(subject.source)
        result, reach = trial.run(subject, backend, seed)
        verify(subject, result, tf32=trial.on_gpu())
        reached.append(reach.kernels > 0)

    holds()
    print(f"{sum(reached)} of {len(reached)} programs reached {backend}")
    assert sum(reached) >= least


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "products"])
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 10), marks=pytest.mark.slow)], ids=["few", "more"]
)
def test_each_family_keeps_the_contract(family, seeds):
    kernels = 0
    for seed in seeds:
        subject = program(seed, family)
        backend = FAMILIES[family].backend or fuzz.KERNEL_BACKENDS[seed % 3]
        result, reach = trial.run(subject, backend, seed)
        verify(subject, result, tf32=trial.on_gpu())
        kernels += reach.kernels + reach.rewritten
    assert kernels


@seeded(10)
@given(programs())
def test_the_oracle_accepts_wider_intermediates_and_reordered_sums(subject):
    verify(subject, trial.run(subject, "widened", 0)[0], tf32=trial.on_gpu())


def test_a_seed_names_one_program():
    first, again, other = program(7), program(7), program(8)
    assert first.source == again.source != other.source
    assert [x.tobytes() for x in first.args] == [x.tobytes() for x in again.args]


@pytest.mark.slow
def test_the_generator_takes_every_step():
    steps = (
        *structures.STRUCTURES,
        *operands.MOVEMENTS, *operands.ARITHMETIC, *operands.DECODINGS,
        *epilogues.MOVEMENTS, *epilogues.ARITHMETIC, *epilogues.SPLITS,
        *epilogues.STORES, *epilogues.REDUCTIONS,
    )  # fmt: skip
    missing = {step.__name__ for step in steps}
    for seed in range(400):
        missing -= program(seed).features
        if not missing:
            break
    assert not missing


def test_the_generator_takes_every_transformation_and_mesh():
    missing = {"fused", "checkpoint", "vmap", "scan", "cond", "vjp", "grad", "jvp"}
    missing |= {"explicit_mesh", "automatic_mesh", "manual_mesh", "auto_axes"}
    for seed in range(400):
        missing -= program(seed, "sharing").features
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize(("factor", "meaning"), [(0.9, "sum to 1"), (np.nan, "is finite")])
def test_invariants_catch_what_the_oracle_forgives(factor, meaning):
    subjects = (program(seed, "sharing") for seed in range(100))
    subject = next(p for p in subjects if "distribution" in p.features and p.bounds)
    subject = dataclasses.replace(subject, bounds=() if np.isnan(factor) else subject.bounds)
    result = trial.run(subject, "xla")[0]
    undecided = jax.tree.map(
        lambda want: dataclasses.replace(want, allowance=np.full(want.value.shape, np.inf)),
        oracle.evaluate(subject.fn, *subject.args),
    )
    verify(subject, result, expected=undecided)
    spoilt = jax.tree.map(lambda y: (y * factor).astype(y.dtype), result)
    oracle.compare(undecided, spoilt)
    with pytest.raises(InvariantError, match=meaning):
        verify(subject, spoilt, expected=undecided)


def test_auto_is_made_to_leave_parts_outside():
    def layer(x, w):
        return jax.nn.relu((2 * x) @ w)

    x, absorbed = jax.ShapeDtypeStruct((64, 64), "bfloat16"), set()
    for seed in range(16):
        with chooser.choose_with(trial.parts_picker(seed)):
            report = fusion.explain(layer, x, x)
        absorbed |= {("mul" in k.absorbed, "max" in k.absorbed) for k in report.fusions}
    assert len(absorbed) == 4


def test_an_exact_program_may_not_be_off_by_one_bit():
    for seed in range(20):
        subject = program(seed, exact=True)
        expected = oracle.evaluate(subject.fn, *subject.args)
        if isinstance(expected, oracle.Expected) and expected.dtype == np.float32:
            break
    result = expected.value.astype(np.float32)
    verify(subject, result)
    result.flat[0] = np.nextafter(result.flat[0], np.float32(np.inf))
    with pytest.raises(oracle.ContractError):
        verify(subject, result)


def test_half_of_the_seeds_take_the_best_tiling():
    picks = [trial.tiling_picker(seed)("abcd") for seed in range(40)]
    assert set(picks[::2]) == {"a"}
    assert set(picks[1::2]) == set("abcd")


def test_the_runner_reports_and_replaces_dead_and_hung_workers(monkeypatch, capsys):
    class Mortal(fuzz.Worker):
        def give(self, seed):
            super().give(seed)
            if seed == 0:
                self.process.kill()
            if seed == 1:
                os.kill(self.process.pid, signal.SIGSTOP)
                self.deadline = 0

    monkeypatch.setattr(fuzz, "Worker", Mortal)
    with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
        assert fuzz.main(["--count", "3", "--backend", "xla", "--family", "products"]) == 1
    printed = capsys.readouterr().out
    assert "crash: seeds 0" in printed
    assert "hang: seeds 1" in printed
    assert "xla: 1 programs, 0 failed" in printed
