"""The benchmark command, its report and the demo, at small sizes."""

import json
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import pytest

from benchmarks import __main__ as command
from benchmarks import cases, contest, drawn, goals, report, results, tables
from benchmarks.cases import SECTIONS, Case, Contender, Task
from benchmarks.models import MODELS
from benchmarks.workloads import WORKLOADS, catalogue
from examples import demo
from fusion import targets


def record(section, name, **microseconds):
    contenders = {
        {"plain": "jax.jit"}.get(key, key): {"seconds": time / 1e6, "moved_bytes": 150e6}
        for key, time in microseconds.items()
    }
    fields = {"environment": "a test card", "flops": 0, "tolerance": 0.02}
    return {"section": section, "name": name, "contenders": contenders, **fields}


def table(page, name):
    return page.split(f"<!-- table: {name} -->")[1].split("<!-- end")[0].strip()


@pytest.mark.slow
def test_the_command_measures_checks_and_reports(tmp_path):
    out = tmp_path / "results.json"
    rows = ["int4_decode", "adam_update"]
    flags = ["--size=small", "--backend=triton", "--jobs=1", "--rounds=1", "--no-flags"]
    assert command.main([*rows, *flags, f"--out={out}", f"--docs={tmp_path}"]) == 0
    found = results.load([out])
    assert sorted(name for _, name in found) == sorted(rows)
    ours = found["workloads", "int4_decode"]["contenders"]["fuse"]
    assert [fusion["backend"] for fusion in ours["fusions"]] == ["triton"]
    assert ours["difference"] < 0.01 and ours["seconds"] > 0 and ours["compile_seconds"] > 0
    # Half a byte for each weight, then the scales, the rows and the result in bf16.
    moved = found["workloads", "int4_decode"]["contenders"]["jax.jit"]["moved_bytes"]
    assert moved == 384 * 160 // 2 + 2 * (3 * 160 + 5 * 384 + 5 * 160)
    page = (tmp_path / "performance.md").read_text()
    assert "1 triton" in table(page, "costs")
    # Each call donates the last one's results.
    step = found["writes", "adam_update"]["contenders"]
    assert step["fuse"]["agrees"] and step["jax.jit"]["wall_seconds"] > 0
    assert (
        step["jax.jit"]["peak_bytes"]
        < step["jax.jit"]["moved_bytes"] + step["jax.jit"]["temp_bytes"]
    )
    assert "`adam_update`" in table(page, "writes")


@pytest.mark.slow
def test_a_contender_that_is_wrong_fails_or_is_skipped_costs_no_other(monkeypatch):
    contenders = {
        "jax.jit": Contender(jnp.sin),
        "broken": Contender(lambda x: x @ x),
        "future": Contender(jnp.sin, options={"xla_gpu_not_an_option": True}),
        "fuse": Contender(jnp.cos, fuse=True),
    }
    monkeypatch.setattr(cases, "build", lambda task: Case(lambda: (jnp.ones((2, 3)),), contenders))
    found = {"section": "extras", **contest.prepare(Task("extras", "trial", rounds=1))()}
    assert results.wrong(found) == ["fuse"] and list(results.errors(found)) == ["broken"]
    assert "xla_gpu_not_an_option" in found["contenders"]["future"]["skipped"]
    assert results.seconds(found, "jax.jit") > 0 and results.speedup(found) is None
    assert results.is_faulty(found)


@pytest.mark.parametrize(
    ("first", "second", "is_slower"), [(100, None, False), (110, 101, False), (110, 105, True)]
)
def test_a_row_that_seems_slower_is_judged_by_a_longer_timing(
    monkeypatch, first, second, is_slower
):
    def wall_clock(calls, rounds):
        return {"jax.jit": 1e-4, "fuse": (first if rounds == 1 else second) / 1e6}

    contenders = {"jax.jit": Contender(jnp.sin), "fuse": Contender(jnp.sin, fuse=True)}
    monkeypatch.setattr(cases, "build", lambda task: Case(lambda: (jnp.ones(3),), contenders))
    monkeypatch.setattr(contest.stopwatch, "wall_clock", wall_clock)
    found = contest.prepare(Task("extras", "trial", rounds=1))()
    assert ("timed_again" in found) == (second is not None)
    assert results.is_slower(found) == is_slower


def test_a_lost_row_runs_again_and_a_wrong_one_sets_the_exit_status(monkeypatch, tmp_path):
    asked = []

    def run_teams(teams, *_):
        asked.append([task.name for task in teams[0].tasks])
        task = teams[0].tasks[0]  # The process dies after its first.
        found = record(task.section, task.name, plain=2, fuse=1)
        found["contenders"]["fuse"]["difference"] = float("nan") if task.name == "plain" else 0
        yield {"task": task, **found}

    monkeypatch.setattr(command.pool, "run_teams", run_teams)
    out = tmp_path / "results.json"
    assert command.main(["plain", "moe", "--size=small", f"--out={out}"]) == 1
    assert asked == [["moe", "plain"], ["plain"]]
    assert [results.wrong(r) for r in results.load([out]).values()] == [[], ["fuse"]]


def test_the_report_merges_files_shows_losses_and_keeps_other_tables(tmp_path):
    runs = [
        [record("int4", "int4_16", plain=400, fuse=50, bf16=160)],
        [record("workloads", name, plain=400, fuse=999) for name in ("adaln", "swiglu")],
        [
            record("workloads", "adaln", plain=400, fuse=100),
            record("workloads", "swiglu", plain=200, fuse=400),
            record("peers", "swiglu", torch=100),
            {"section": "workloads", "name": "moe", "error": "out of memory"},
        ],
    ]
    files = [tmp_path / f"{number}.json" for number in range(len(runs))]
    for file, records in zip(files, runs, strict=True):
        file.write_text(json.dumps(records))
    for chosen in (files[:1], files[1:]):
        report.main([*map(str, chosen), f"--docs={tmp_path}"])
    page = (tmp_path / "performance.md").read_text()
    text = table(page, "workloads")
    assert "| `adaln` | 400 | 100 | 4.00x | 1.6 | 2.05 | target | 50.0 | 2.00x |" in text
    assert "| `swiglu` | 200 | 400 | 0.50x | 1.15 | 1.22 | **neither** |" in text
    assert "| `moe` | failed | failed |" in text
    assert "1.41x as fast as `jax.jit` and takes 4.00x the floor" in text
    assert "`swiglu` (300.0% longer than torch)" in text
    assert "| 16 | 400 | 50.0 | 8.00x | 160 |" in table(page, "int4")
    for chart in ("speedups.svg", "int4_rows.svg"):
        assert xml.etree.ElementTree.parse(tmp_path / chart).getroot().tag.endswith("svg")
    report.main([str(files[1]), f"--docs={tmp_path}"])  # It has no peers.
    assert table((tmp_path / "performance.md").read_text(), "peers") == table(page, "peers")


def test_a_row_is_judged_by_its_own_clock_peer_and_memory_limit():
    row = record("attention", "causal_attention", plain=6000, fuse=400, cudnn=600)
    for name, wall in {"jax.jit": 6000e-6, "fuse": 500e-6, "cudnn": 500e-6}.items():
        row["contenders"][name] |= {"wall_seconds": wall, "temp_bytes": 40 << 20}
    assert goals.reached(goals.marked_speedup(row), goals.of(row)) == "pass"
    assert goals.breaches(row) == ["TEMP OVER 16 MiB"]
    row["contenders"]["fuse"] |= {"calls_cublas": True, "wall_seconds": 6200e-6}
    assert goals.breaches(row) == ["SLOWER THAN jax.jit"]
    short = row | {"section": "writes", "name": "thin_gelu"}
    assert goals.marked_speedup(short) == pytest.approx(15)


def test_bad_input_is_quoted(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main(["swigloo"])
    assert "'swigloo'" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "absent.json")])
    assert "absent.json" in capsys.readouterr().err


def test_names_select_rows():
    assert command.select(["plain", "peers/moe"]) == [("peers", "moe"), ("workloads", "plain")]
    assert [name for _, name in command.select(["moe_train"])] == [
        "moe_train",
        "moe_train:first_call",
    ]
    assert set(MODELS) < set(SECTIONS["models"]) and list(goals.GOALS) == list(WORKLOADS)
    assert goals.GOALS.keys() | goals.MARKS.keys() == catalogue.ALL.keys()
    assert command.select(["cross_entropy_grad"]) == [("chains", "cross_entropy_grad")]


@pytest.mark.parametrize("section", ["splits", "int4", "extras"])
def test_each_contender_gives_the_baselines_types_at_full_size(section):
    for name in SECTIONS[section][:: 6 if section == "int4" else 1]:
        case = cases.build(Task(section, name))
        args = jax.eval_shape(case.make)
        checked = [c for c in case.contenders.values() if c.checked]
        baseline, *others = (
            jax.eval_shape(c.fn, *(jax.eval_shape(c.repack, *args) if c.repack else args))
            for c in checked
        )
        assert others and all(other == baseline for other in others)


def test_drawn_programs_are_varied_and_return_what_they_donate():
    programs = [drawn.program(5, number) for number in range(40)]
    assert programs[3] != drawn.program(6, 3) and len(set(map(str, programs))) == 40
    assert {p.mode for p in programs} == {"forward", "gradient", "update"}
    assert len({p.dtype for p in programs}) == 3 and max(len(p.layers) for p in programs) > 2
    for program in [p for p in programs if p.donated][:3]:
        args = jax.eval_shape(program.args)
        assert jax.eval_shape(program.run, *args)[1:] == args[2:]


def test_the_drawn_table_tells_a_slower_plan_from_the_hosts_noise():
    def row(name, wall, kernels, fusions=()):
        found = record("drawn", name, plain=50, fuse=50)
        found["contenders"]["jax.jit"] |= {"wall_seconds": 1e-4, "kernels": [["fusion_1", 5e-5]]}
        found["contenders"]["fuse"] |= {"wall_seconds": wall, "fusions": fusions}
        found["contenders"]["fuse"]["kernels"] = [[kernel, 5e-5] for kernel in kernels]
        return ("drawn", name), found

    rows = [
        row("noisy", 1.25e-4, ["fusion_7"]),
        row("slower", 2e-4, ["gemm_8x8x8"], fusions=[{}]),
        row("faster", 0.5e-4, ["gemm_8x8x8"], fusions=[{}]),
    ]
    text = tables.drawn(dict(rows))
    assert "slower than `jax.jit` | 2 |" in text and "`jax.jit`'s kernels | 1 |" in text
    assert "| Their speed-up | 1.00x, from 0.50x to 2.00x |" in text


def test_the_demo_prints_its_plan_and_checks_the_kernel(capsys):
    assert demo.main([]) == 0
    text = capsys.readouterr().out
    assert "1 fused" in text and "strides m 0" in text and "matches jax.jit" in text
    assert ("as fast" if targets.present() else "interpreted on the CPU") in text
