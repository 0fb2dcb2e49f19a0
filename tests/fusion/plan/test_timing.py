"""The clocks that time a trial, and the turns that processes take at them."""

import threading
import types

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest

from fusion import compat, stopwatch
from fusion.trials import turns
from tests.support import h100, harness


def test_a_queue_divides_the_gpus_readings_by_its_calls_even_as_they_wrap(monkeypatch):
    now, calls = [2**32 - 100_000], []

    def read(wait):
        return jax.experimental.io_callback(lambda _: np.uint32(now[0] % 2**32), wait, wait)

    def call():
        jax.effects_barrier()
        now[0] += 40_000
        calls.append(None)

    monkeypatch.setattr(compat, "wait_and_read_clock", read)
    monkeypatch.setattr(stopwatch, "_gpu_clock", stopwatch._gpu_clock.__wrapped__)
    queue = stopwatch._Queue(call, jax.devices("cpu")[0])
    assert [queue.sample() for _ in range(2)] == [pytest.approx(40e-6)] * 2
    assert len(calls) == 1 + 7


def test_a_slow_wait_does_not_shorten_a_burst(monkeypatch):
    now = [0.0]

    def takes(seconds):
        def call(*_):
            now[0] += seconds

        return call

    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(jax, "block_until_ready", takes(2e-3))
    assert stopwatch.wall_clock({"call": takes(5e-5)})["call"] == pytest.approx(5e-5, rel=0.12)


@pytest.mark.parametrize(("seconds", "rounds"), [(1e-4, 25), (0.03, 9), (0.2, 3)])
def test_unsteady_calls_are_repeated_less_the_longer_they_take(monkeypatch, seconds, rounds):
    samples = []

    def slower_each_time(call, count):
        samples.append(seconds * 1.1 ** len(samples))
        return samples[-1]

    monkeypatch.setattr(stopwatch, "_burst", slower_each_time)
    assert stopwatch.queued({"call": None}, jax.devices("cpu")[0]) == {"call": seconds}
    assert len(samples) == rounds


@harness.cross_compiles
def test_the_gpus_clock_compiles_for_an_h100():
    compiled = h100.compile_for_h100(
        compat.wait_and_read_clock, jax.ShapeDtypeStruct((), jnp.uint32)
    )
    assert "globaltimer" in compiled.as_text()


def test_timing_waits_for_a_compilation_and_for_another_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(turns.tempfile, "tempdir", str(tmp_path))
    entered = threading.Event()

    def time_something():
        with turns.timing("card"):
            entered.set()

    for first in (turns.tuning, turns.timing):
        entered.clear()
        with first("card"), turns.timing("another card"):
            (thread := threading.Thread(target=time_something)).start()
            assert not entered.wait(0.1)
        thread.join()
        assert entered.is_set()


def test_waiting_for_quiet_holds_up_no_other_turn_and_no_compilation(tmp_path, monkeypatch):
    monkeypatch.setattr(turns.tempfile, "tempdir", str(tmp_path))
    entered = threading.Event()

    def time_patiently():
        with turns.timing("card", patience=600):
            entered.set()

    with turns.tuning("card"):
        (thread := threading.Thread(target=time_patiently)).start()
        assert not entered.wait(0.1)
        with turns.tuning("card"), turns.timing("card", patience=0) as is_ours:
            assert is_ours
    thread.join()
    assert entered.is_set()
