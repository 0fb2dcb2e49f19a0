"""Times `fusion.fuse` beside `jax.jit` and its peers, checks each result, and updates the docs."""

from __future__ import annotations

import argparse
import importlib.util
import os
import pathlib
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from benchmarks import contest, goals, pool, report, results
from benchmarks.cases import SECTIONS, SLOWEST, Task
from benchmarks.pool import Record
from benchmarks.pytorch import peer as torch_peer
from benchmarks.results import OURS
from fusion import targets
from fusion.options import BACKENDS

_LOST = "No result: its process ended early, or time ran out."
# Failures that another row may have caused, by taking the memory or by faulting in this process.
_COLLATERAL = re.compile(f"{_LOST}|RESOURCE_EXHAUSTED|out of memory|CUDA_ERROR|CUDA error")
_LEAST_RETRY_SECONDS = 20


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="sections, rows, or SECTION/ROW; by default everything")
    for section in SECTIONS:
        add(f"--{section}", action="append_const", const=section, dest="sections", default=[])
    add("--size", choices=["full", "small"], help="by default full on a GPU, and small elsewhere")
    add("--backend", choices=BACKENDS, default="auto")
    add("--no-flags", action="store_true", help="leave out XLA under its experimental flags")
    add("--torch-mode", default="default", help="such as max-autotune-no-cudagraphs")
    add("--seed", type=int, default=0, help="of the drawn programs")
    add("--rounds", type=int, default=5)
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that compile")
    add("--seconds", type=float, default=3600, help="start no compilation after this long")
    add("--out", type=pathlib.Path, default=pathlib.Path("build/results.json"))
    add("--docs", type=pathlib.Path, help="the folder to update; at full size, docs/ by default")
    add("--cache", help="a folder for JAX's compilation cache, so that XLA's baselines last")
    add("--no-report", action="store_true", help="leave the docs as they are")
    return parser


def select(names: Sequence[str]) -> list[tuple[str, str]]:
    """The rows that `names` mean, slowest first. A name alone means the first section's row."""
    rows = [(section, name) for section, members in SECTIONS.items() for name in members]

    def is_named(text: str, section: str, name: str) -> bool:
        name = name.removesuffix(results.FIRST_CALL)
        if text == name:
            return section == next(s for s, members in SECTIONS.items() if name in members)
        return text in (section, f"{section}/{name}")

    for text in names:
        if not any(is_named(text, *row) for row in rows):
            known = dict.fromkeys(name.removesuffix(results.FIRST_CALL) for _, name in rows)
            listed = ", ".join([*SECTIONS, *known])
            raise ValueError(f"There is no section or row {text!r}. There are: {listed}.")
    chosen = [row for row in rows if not names or any(is_named(text, *row) for text in names)]
    return sorted(chosen, key=lambda row: (*SLOWEST, row[1]).index(row[1]))


def _teams(tasks: Sequence[Task], jobs: int) -> list[pool.Team]:
    peers = [task for task in tasks if task.section == "peers"]
    others = [task for task in tasks if task.section != "peers"]
    share = max(1, round(jobs * len(peers) / len(tasks))) if peers else 0
    return [
        pool.Team(contest.prepare, others, max(1, jobs - share), contest.warm_up),
        pool.Team(torch_peer.prepare, peers, share),
    ]


def _run(tasks: Sequence[Task], jobs: int, seconds: float, bar: Progress) -> Iterator[Record]:
    """A record for every task, even one whose process died."""
    compiled, timed = (bar.add_task(label, total=len(tasks)) for label in ("compiled", "timed"))
    waiting = list(tasks)
    lock = os.path.join(tasks[0].scratch, "timing.lock")
    teams = _teams(tasks, jobs)
    for record in pool.run_teams(teams, seconds, lock, lambda _: bar.advance(compiled)):
        task = record.pop("task")
        waiting.remove(task)
        bar.advance(timed)
        yield {"section": task.section, "name": task.name, **record}
    yield from ({"section": task.section, "name": task.name, "error": _LOST} for task in waiting)


def _spell(name: str, entry: Record) -> str:
    """Such as `fuse 523.0 (519.2) µs 16 MiB`: the wall clock, the kernels' time and temp memory."""
    if "seconds" not in entry:
        return f"{name} compiled in {entry['compile_seconds']:.1f} s"
    times = f"{entry['seconds'] * 1e6:.1f}"
    if "wall_seconds" in entry:
        times = f"{entry['wall_seconds'] * 1e6:.1f} ({times})"
    temp = f" {entry['temp_bytes'] / 2**20:.0f} MiB" if "temp_bytes" in entry else ""
    return f"{name} {times} µs{temp}"


def _standing(record: Record) -> list[str]:
    """The speed-up that a row is judged by, and how it stands against its goals."""
    goal = goals.of(record)
    speedup = results.speedup(record, clock="wall_seconds" if goal is None else "seconds")
    if isinstance(goal, goals.Mark):
        speedup = goals.marked_speedup(record)
    if speedup is None:
        return []
    parts = [f"{speedup:.2f}x"]
    if goal:
        parts.append(f"{goals.reached(speedup, goal)} ({goal.passing:g}/{goal.target:g})")
    return parts + goals.breaches(record)


def _line(record: Record) -> str:
    entries = record.get("contenders", {})
    parts = [record["name"].ljust(22)]
    parts += (_spell(n, e) for n, e in entries.items() if e.keys() & {"seconds", "compile_seconds"})
    parts += _standing(record)
    if (ours := entries.get(OURS, {})).keys() >= {"difference", "compile_seconds"}:
        parts.append(f"diff {ours['difference']:.1e}")
        parts.append(f"{len(ours.get('fusions', ()))} fused in {ours['compile_seconds']:.0f} s")
    for name in results.wrong(record):
        parts.append(f"WRONG {name} ({record['contenders'][name]['difference']:.2g})")
    for name, error in results.errors(record).items():
        parts.append(f"FAILED {name}: {error.strip()[-160:]!r}")
    if record.get("description") and (results.is_slower(record) or results.is_faulty(record)):
        parts.append(record["description"])
    return "  ".join(parts + [warning[:200] for warning in results.unbuilt(record)[:1]])


def _deserves_retry(record: Record) -> bool:
    return any(map(_COLLATERAL.search, results.errors(record).values()))


def _measure(tasks: list[Task], options: argparse.Namespace) -> results.Results:
    found: results.Results = {}
    start = time.time()
    console = Console(markup=False, highlight=False, soft_wrap=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        for _attempt in range(2):
            for record in _run(tasks, options.jobs, start + options.seconds - time.time(), bar):
                row = record["section"], record["name"]
                if row not in found or "error" not in record:  # Keeps what a first try measured.
                    found[row] = record
                results.save(options.out, found)
                console.print(f"{time.time() - start:4.0f} s  {_line(record)}")
            tasks = [task for task in tasks if _deserves_retry(found[task.section, task.name])]
            if not tasks or time.time() > start + options.seconds - _LEAST_RETRY_SECONDS:
                break
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if min(options.jobs, options.rounds) < 1:
        parser.error(f"--jobs and --rounds must be positive, not {options.jobs}, {options.rounds}.")
    try:
        rows = select([*options.names, *options.sections])
    except ValueError as error:
        parser.error(str(error))
    if any(section == "peers" for section, _ in rows) and not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so the peers section is left out.")
        rows = [row for row in rows if row[0] != "peers"]
    if not rows:
        parser.error("Nothing is left to run.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers need the memory.
    if options.cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.abspath(options.cache)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    size = options.size or ("full" if targets.present() else "small")
    settings = (size, options.backend, not options.no_flags, options.torch_mode, options.rounds)
    print(
        f"Running {len(rows)} rows at size {size}. Times are by the clock (and by kernels).",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        found = _measure(
            [Task(section, name, *settings, scratch, options.seed) for section, name in rows],
            options,
        )
    faulty = ["/".join(row) for row, record in found.items() if results.is_faulty(record)]
    print(f"Wrote {options.out}." + (f" Wrong or failed: {', '.join(faulty)}." if faulty else ""))
    slower = [name for (_, name), record in found.items() if results.is_slower(record)]
    print(f"Over 3% and 2 µs slower than jax.jit: {', '.join(slower) or 'none'}.")
    if not options.no_report and (options.docs or size == "full"):
        report.write(found, options.docs or report.DOCS)
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
