"""Measuring while lowering, on interpreted kernels and under a stopwatch of our own."""

import concurrent.futures
import json
import re
import shutil
import socket
import subprocess
import sys
import textwrap

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis import idioms
from analysis.program.graph import Graph
from fusion import stopwatch, targets
from fusion.plan import candidates, chains, referee, tuning_cache
from fusion.trials import progress, runner, stand_ins
from fusion.trials.excerpt import Excerpt
from pallas_kernels import backends
from pallas_kernels.device import H100
from pallas_kernels.mosaic.machine.launch import Launch
from tests.support import ROOT, harness
from tests.support.measuring import SPECS, fused, layer, module, report, spec, two_layers

pytestmark = pytest.mark.usefixtures("cache")


def excerpt_of(fn, *args, product=0, donated=()):
    graph = Graph(jax.make_jaxpr(fn)(*args))
    core = [op for op in graph.ops if "dot" in op.name][product]
    return Excerpt(graph, [core], [graph.inputs[i] for i in donated])


def test_xla_is_timed_on_the_program_as_written_and_not_on_an_idiom():
    def adapted(x, w, h, b):
        return jax.nn.relu(x @ w + h @ b)

    args = harness.arrays("bf16[8,32]~2 bf16[32,16]~2 bf16[8,4]~2 bf16[4,16]~2")
    graph = Graph(jax.make_jaxpr(adapted)(*args))
    idioms.restate(graph)
    (joined,) = (op for op in graph.ops if op.name == "dot_general")
    excerpt = Excerpt(graph, [joined])
    inputs = [args[graph.inputs.index(value)] for value in excerpt.inputs]
    text = str(jax.make_jaxpr(excerpt.program(None))(*inputs))
    assert text.count("dot_general") == 2 and "concatenate" not in text
    harness.assert_same(excerpt.program(None)(*inputs), [harness.on_cpu(adapted, *args)])


def test_a_sum_by_key_beside_a_product_is_timed_as_wide_as_the_plan_makes_it():
    def embedding_grad(table, tokens, cotangent, w):
        return table.at[tokens].add(cotangent @ w)

    def summed_type(excerpt):
        specs = (jax.ShapeDtypeStruct(value.shape, value.dtype) for value in excerpt.inputs)
        eqns = jax.make_jaxpr(excerpt.program(None))(*specs).eqns
        (scatter,) = (eqn for eqn in eqns if eqn.primitive.name == "scatter-add")
        return scatter.outvars[0].aval.dtype

    args = harness.arrays("bf16[2,256] s32[4096]~2 bf16[4096,8] bf16[8,256]")
    graph = Graph(jax.make_jaxpr(embedding_grad)(*args))
    assert summed_type(Excerpt(graph, graph.ops)) == jnp.float32
    # A plan that loses as a whole gives way to the program as written.
    assert summed_type(Excerpt(graph, graph.ops, as_written=True)) == jnp.bfloat16


def test_the_fastest_kernel_wins_and_is_never_timed_again(watch, cache, monkeypatch, capsys):
    monkeypatch.setattr(referee, "_MOST_KERNELS", 2)
    (kernel,) = report().fusions
    ((xla, _, second),) = watch.trials
    assert xla == "XLA" and f"({kernel.config})" in second and kernel.measured == (0.25, 1.0)
    assert "measured with its neighbours" in str(kernel)
    (stored,) = json.loads(cache.read_text())["trials"]
    assert stored["product"] == "bf16 m=32 n=32 k=64" and stored["seconds"][second] == 0.25
    assert "dot_general" not in module() and len(watch.trials) == 1
    # Where nothing can be timed, what was timed still holds.
    assert report(measure=None).fusions[0].config == kernel.config
    assert capsys.readouterr().err == ""


def test_xla_can_win_and_the_reason_has_both_times(watch):
    watch.xla = 0.25
    assert "dot_general" in module()
    (reason,) = report().declined
    assert "measured 250000.0 µs under XLA and 500000.0 µs as a kernel" in reason.why


@pytest.mark.parametrize("xla", [0.25, 1.0])
def test_a_stored_trial_gives_the_same_module_with_no_ranking(watch, monkeypatch, xla):
    watch.xla = xla
    first = module(two_layers)
    monkeypatch.delattr(candidates, "automatic")
    jax.clear_caches()
    assert re.sub(r"\d{6,}", "", module(two_layers)) == re.sub(r"\d{6,}", "", first)


def test_a_stored_winner_that_is_no_candidate_is_ignored(watch, cache):
    (kernel,) = report().fusions
    stored = json.loads(cache.read_text())
    for label in (f"{kernel.backend} (1x1x1) with lhs", "mosaic (1x1x1) with wings", " "):
        stored["trials"][0]["seconds"] = {"XLA": 1.0, label: 0.5}
        cache.write_text(json.dumps(stored))
        assert all(other.measured is None for other in report().fusions)
    assert len(watch.trials) == 1


def test_so_is_one_of_a_chain(watch, cache):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    (kernel,) = report(attention, [spec(256, 16)] * 3).fusions
    stored = json.loads(cache.read_text())
    stored["trials"][0]["seconds"] = {"XLA": 1.0, "mosaic (1x1, 9 stages)": 0.5}
    cache.write_text(json.dumps(stored))
    (again,) = report(attention, [spec(256, 16)] * 3).fusions
    assert again.config == kernel.config and again.measured is None


def test_nothing_is_timed_unless_asked_or_on_a_gpu(watch, monkeypatch):
    report(measure=None), report(measure=False), report(backend="triton")
    if targets.present() is None:
        assert "its GPU is not present" in str(fusion.explain(layer, *SPECS, measure=True))
    assert not watch.trials
    watch.xla = 0.25
    assert not report().fusions
    monkeypatch.setenv("FUSION_MEASURE", "0")
    assert "measuring is off" in str(report(measure=None))
    assert not report(measure=True).fusions and len(watch.trials) == 1
    monkeypatch.setenv("FUSION_MEASURE", "never")
    with pytest.raises(ValueError, match="FUSION_MEASURE must be 0 or 1, not 'never'"):
        fusion.fuse(layer)
    with pytest.raises(TypeError, match="not 'yes'"):
        fusion.fuse(layer, measure="yes")


def test_equal_sites_are_timed_once_even_across_threads_and_under_a_profiler(watch, tmp_path):
    def branches(xs, scale, w):
        return [layer(x, scale, w) for x in xs]

    args = [SPECS[0]] * 3, *SPECS[1:]
    with jax.profiler.trace(tmp_path), concurrent.futures.ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(lambda _: report(branches, args), range(2)))
    assert [[f.measured for f in r.fusions] for r in reports] == [[(0.5, 1.0)] * 3] * 2
    assert len(watch.trials) <= 2


@pytest.mark.parametrize(
    "inner", [lambda f: f, jax.checkpoint], ids=["loop", "checkpoint in a loop"]
)
def test_the_bodies_of_a_function_share_its_round_of_trials(watch, monkeypatch, inner):
    def stacked(x, scale, w, ws):
        hidden = layer(x, scale, w)
        step = inner(lambda h, w: (jnp.tanh(h @ w), None))
        hidden = jax.lax.scan(step, hidden, ws)[0]
        return jax.lax.cond(hidden[0, 0] > 0, lambda: jnp.sin(hidden @ w.T), lambda: x)

    rounds, run = [], runner.Runner.run
    monkeypatch.setattr(
        runner.Runner, "run", lambda *args: (rounds.append(len(args[1])), run(*args))
    )
    args = *SPECS, spec(3, 32, 32)
    assert "dot_general" not in module(stacked, args)
    assert all(kernel.measured for kernel in report(stacked, args).fusions)
    assert rounds == [3]


@harness.cross_compiles
def test_a_kernel_is_lowered_once_and_is_the_same_whatever_came_before(monkeypatch):
    emitted, on_gpu = [], Launch.on_gpu
    monkeypatch.setattr(Launch, "on_gpu", lambda *args: emitted.append(args) or on_gpu(*args))

    def kernel(fn):
        traced = jax.jit(fusion.fuse(fn, backend="mosaic")).trace(*SPECS)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r"mhlo.backend_config = .*", text)

    jax.clear_caches()
    first = kernel(layer)
    assert first == kernel(lambda *args: layer(*args)) and len(first) == len(emitted) == 1
    jax.clear_caches()
    assert first == kernel(lambda *args: layer(*args)) and len(emitted) == 2


def test_enable_does_not_fuse_the_trials_own_programs(watch, monkeypatch):
    built, build = [], backends.build
    monkeypatch.setattr(backends, "build", lambda *args: built.append(args) or build(*args))
    with fusion.enable(backend="triton", interpret=True):
        report()
    # The report builds the kernel too, only to count its scratch, and so with no `interpret`.
    to_run = [args for args in built if args[4:] == (True,)]
    assert len(to_run) == len(watch.trials) == 1


def test_an_interrupt_loses_no_finished_trial(watch, cache, monkeypatch):
    def interrupted(*args):
        if watch.trials:
            raise KeyboardInterrupt
        return watch(*args)

    monkeypatch.setattr(stopwatch, "queued", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report(two_layers)
    assert len(json.loads(cache.read_text())["trials"]) == 1


def test_with_the_card_full_the_cost_model_decides_and_says_so(watch, cache, monkeypatch):
    monkeypatch.setattr(runner, "_free_bytes", lambda device: 100)
    assert "its trial could not run: it needs" in str(report())
    assert not watch.trials and not cache.exists()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_doubtful_chain_is_taken_only_if_it_wins_a_trial(watch, monkeypatch, has_room):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    monkeypatch.setattr(chains, "_MARGIN", 0)
    monkeypatch.setattr(chains, "_WORTH_A_TRIAL", 100)
    monkeypatch.setattr(runner, "_free_bytes", lambda device: 1e12 if has_room else 100)
    kernels = report(attention, [spec(64, 16)] * 3).fusions
    assert any(len(kernel.products) == 2 for kernel in kernels) == has_room


def test_a_backward_chains_trial_has_the_saved_result_that_only_its_kernels_read(watch):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    args = harness.arrays("bf16[64,16] bf16[64,16] bf16[64,16]")
    _, backward = jax.vjp(fused(attention), *args)
    watch.trials.clear()
    jax.jit(backward).lower(args[0])
    assert any(";" in label for labels in watch.trials for label in labels)


def test_a_kernel_that_fails_in_its_trial_warns_and_loses(watch, monkeypatch):
    def broken(*_):
        raise NotImplementedError("a planted fault")

    monkeypatch.setattr(backends, "build", broken)
    with pytest.warns(fusion.KernelBuildWarning, match="failed in its trial.*a planted fault"):
        assert not report().fusions


def test_xla_is_not_compiled_where_a_kernel_proves_it_hopeless(monkeypatch):
    monkeypatch.setattr(referee, "_HOPELESS", 0)
    for seconds, labels in ((1e-9, 1), (1.0, 2)):
        monkeypatch.setattr(stopwatch, "queued", lambda c, *_, s=seconds: dict.fromkeys(c, s))
        tuning_cache.path().unlink(missing_ok=True)
        report()
        (stored,) = json.loads(tuning_cache.path().read_text())["trials"]
        assert len(stored["seconds"]) == labels


def test_trials_run_on_one_shard_of_a_mesh(watch):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    rows = jax.NamedSharding(mesh, jax.P("x"))
    args = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16, sharding=rows), *SPECS[1:]
    with jax.set_mesh(mesh):
        manual = jax.shard_map(layer, in_specs=(jax.P("x"), jax.P(), jax.P()), out_specs=jax.P("x"))
        for fn in (layer, manual):
            assert [f.measured for f in report(fn, args).fusions] == [(0.5, 1.0)]


def test_a_trial_holds_what_a_kernel_would_cut_off_and_no_more():
    def attention(x, w, k, v, out):
        scores = jnp.einsum("btd,bsd->bts", x @ w, k)
        return jnp.einsum("bts,bsd->btd", jax.nn.softmax(scores), v) @ out

    args = spec(2, 8, 4), spec(4, 4), spec(2, 8, 4), spec(2, 8, 4), spec(4, 4)
    names = [op.name for op in excerpt_of(attention, *args, product=1).ops]
    assert {"reduce_max", "exp", "div"} <= set(names) and names.count("dot_general") == 2
    assert names[0] == names[-1] == "dot_general"


def test_a_trial_donates_what_the_program_does(watch, monkeypatch):
    def update(x, dy, w):
        return w - x.T @ dy

    excerpts, begin = [], runner.Runner.begin
    monkeypatch.setattr(
        runner.Runner,
        "begin",
        lambda self, trial: excerpts.append(trial.excerpt) or begin(self, trial),
    )
    for donated in ((), (2,)):
        jax.jit(fused(update), donate_argnums=donated).lower(spec(16, 32), spec(16, 8), spec(32, 8))
    assert [list(map(str, e.updated)) for e in excerpts] == [[], ["bf16[32,8]"]]


def test_stand_ins_are_plausible_for_their_use():
    def program(table, rows, w, extents, lengths, variance, keep):
        y = jax.lax.ragged_dot(table[rows], w, extents) * jax.lax.rsqrt(variance)
        return jnp.where((jnp.arange(40) < lengths) & keep, y, 0)

    ints = [spec(*shape, dtype=jnp.int32) for shape in [(300,), (5,), (1, 1)]]
    args = spec(100, 64), ints[0], spec(5, 64, 40), *ints[1:], spec(40), spec(300, 40, dtype=bool)
    excerpt = excerpt_of(program, *args)
    arrays = jax.jit(stand_ins.maker(excerpt))(np.uint32(0))
    drawn = {str(v): np.asarray(x, np.float32) for v, x in zip(excerpt.inputs, arrays, strict=True)}
    assert drawn["s32[300]"].min() >= 0 and 80 < len(set(drawn["s32[300]"])) <= 100
    assert drawn["s32[5]"].sum() == 300 and drawn["s32[5]"].min() > 0
    assert 30 <= drawn["s32[1,1]"].item() < 40 and drawn["bf16[40]"].min() > 0
    assert 0.8 < drawn["pred[300,40]"].mean() < 0.95 and 0.9 < drawn["bf16[100,64]"].std() < 1.1
    (result,) = jax.jit(excerpt.program(None))(*arrays)
    assert 0.5 < np.asarray(result, np.float32).std() < 2


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    progress.Progress().show("timing")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert report().to_dict()  # Under the real stopwatch.
    shown = capsys.readouterr().err
    assert "timing trial 1 of 1" in shown and shown.endswith("\r\x1b[K")


def test_a_cache_of_the_first_release_opens_whole_and_keeps_its_entries(cache, monkeypatch):
    shutil.copy(ROOT / "tests/support/tuning_format_1.json", cache)
    entries = json.loads(cache.read_text())["entries"]
    tuning_cache.store_trial("key", "gpu", "a product", {"XLA": 1.0})
    assert tuning_cache.store_trial("key", "gpu", "a product", {"XLA": 2.0}) == {"XLA": 1.0}
    assert json.loads(cache.read_text())["entries"] == entries
    for entry in entries:
        monkeypatch.setattr(tuning_cache, "versions", lambda entry=entry: entry["versions"])
        interpret = entry["gpu"] == "interpreter"
        assert tuning_cache.lookup(entry["fusion"], H100, interpret).config == entry["config"]


@pytest.mark.slow
def test_the_processes_of_a_job_choose_alike_whatever_they_measure(tmp_path):
    script = textwrap.dedent("""
        import os, sys, jax
        rank, folder = int(sys.argv[1]), sys.argv[2]
        os.environ["FUSION_CACHE_DIR"] = f"{folder}/{rank}"
        jax.distributed.initialize(f"127.0.0.1:{sys.argv[3]}", 2, rank)
        from fusion import stopwatch
        from tests.support import measuring
        stopwatch.queued = watch = measuring.Stopwatch()
        watch.xla = (0.01, 1.0)[rank]
        print("RESULT", [(f.config, f.measured) for f in measuring.report().fusions])
    """)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    commands = ([sys.executable, "-c", script, str(rank), tmp_path, port] for rank in (0, 1))
    jobs = [subprocess.Popen(c, cwd=ROOT, stdout=subprocess.PIPE, text=True) for c in commands]
    first, second = (job.communicate(timeout=120)[0].split("RESULT")[1] for job in jobs)
    assert first == second


def test_a_longer_sum_of_products_needs_no_more_trials(watch, monkeypatch):
    monkeypatch.setattr(referee, "_MOST_INPUTS", 4)
    watch.xla = 1e-3

    def summed(x, ws):
        return sum(jnp.tanh(x @ w) for w in ws)

    counts = []
    for terms in (10, 20):
        watch.trials.clear()
        text = report(summed, (spec(terms, 16), [spec(16, 16)] * terms)).details()
        counts.append(len(watch.trials))
    assert 0 < counts[1] <= counts[0] < 10
    assert "with its neighbours it reads" in text
