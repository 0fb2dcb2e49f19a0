"""Times many of the planner's candidates beside `jax.jit`, to judge and to fit its cost model."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import pathlib
import statistics
import tempfile
from collections.abc import Callable

import jax

import fusion
from benchmarks import memory, pool, shapes
from fusion import oracle, stopwatch
from fusion.plan import chooser
from fusion.plan.chooser import Candidate
from fusion.tuning import tuner


def prepare(task: tuple[str, list[int]]) -> Callable[[], pool.Record]:
    name, ranks = task
    fn, args = shapes.case(name)
    plain = jax.jit(fn).lower(*args).compile()
    expected = plain(*args)
    calls: dict[str | int, Callable[[], object]] = {"xla": functools.partial(plain, *args)}
    variants: dict[str | int, pool.Record] = {"xla": {}}
    for rank in ranks:
        chosen: dict[str, Candidate] = {}

        def pick(
            candidates: list[Candidate], rank: int = rank, chosen: dict[str, Candidate] = chosen
        ) -> Candidate:
            options = tuner.shortlist(candidates)
            chosen[candidates[0].key] = options[rank % len(options)]
            return chosen[candidates[0].key]

        with chooser.choose_with(pick):
            lowered = jax.jit(fusion.fuse(fn)).lower(*args)
        kernels = [
            {
                "backend": c.config.backend,
                "config": dataclasses.asdict(c.config),
                "parts": sorted(c.growth.parts),
                "key": c.key,
                "expected": c.seconds,
            }
            for c in chosen.values()
            if c.config
        ]
        compiled = lowered.compile()
        calls[rank] = functools.partial(compiled, *args)
        variants[rank] = {
            "chosen": kernels,
            "error": oracle.relative_difference(compiled(*args), expected),
        }

    memory.give_back()

    def measure() -> pool.Record:
        for rank, timing in stopwatch.measure(calls, rounds=3).items():
            variants[rank] |= dataclasses.asdict(timing)
        memory.give_back()
        return {"variants": variants}

    return measure


def summarise(records: list[pool.Record]) -> str:
    cases: dict[str, dict[str | int, pool.Record]] = {}
    for record in records:
        cases.setdefault(record["task"][0], {}).update(record.get("variants", {}))
    lines, regrets, slower = [], [], 0
    for name, variants in cases.items():
        if 0 not in variants:
            continue
        xla, auto = variants["xla"]["seconds"], variants[0]["seconds"]
        best = min(variant["seconds"] for variant in variants.values())
        wrong = [rank for rank, variant in variants.items() if not variant.get("error", 0) < 0.02]
        is_slower = bool(variants[0]["chosen"]) and auto > max(1.03 * xla, xla + 2e-6)
        regrets.append(auto / best)
        slower += is_slower
        flags = " SLOWER" * is_slower + (f" WRONG {wrong}" if wrong else "")
        if flags or len(cases) < 40:
            times = f"xla {xla * 1e6:8.1f}  auto {auto * 1e6:8.1f}  best {best * 1e6:8.1f}"
            lines.append(f"{name:<44} {times}{flags}")
    lines += [
        f"{record['task']} failed: {record['error'][-300:]}"
        for record in records
        if "error" in record
    ][:12]
    mean = statistics.geometric_mean(regrets or [1])
    return "\n".join(
        [*lines, f"{len(regrets)} cases; {slower} slower than XLA; auto is {mean:.3f}x the best"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="workloads, each as NAME or NAME:SIZE,SIZE,...")
    parser.add_argument("--random", type=int, default=0, help="add this many random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", type=int, default=6, help="candidates for each named case")
    parser.add_argument("--random-variants", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=3600, help="start nothing after this long")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("sweep.jsonl"))
    options = parser.parse_args()
    tasks = []
    for case in options.cases:
        name, _, count = case.partition("*")
        ranks = list(range(int(count or options.variants)))
        tasks += [(name, ranks[start : start + 12]) for start in range(0, len(ranks), 12)]
    tasks += [
        (name, list(range(options.random_variants)))
        for name in shapes.sample(options.random, options.seed)
    ]
    records = []
    with tempfile.NamedTemporaryFile() as lock, options.out.open("w") as out:
        for record in pool.run(prepare, tasks, options.jobs, options.seconds, lock.name + ".lock"):
            records.append(record)
            print(json.dumps(record), file=out, flush=True)
    print(summarise(records))


if __name__ == "__main__":
    main()
