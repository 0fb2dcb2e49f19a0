"""Result files, and what counts as a fault in them.

A file is a JSON list with one record for each row. A record has `section` and `name`, and then
either `error`, or `environment`, `tolerance` and `contenders`. Each contender has either `error`,
`skipped`, or its measurements: `seconds` (its kernels'), `wall_seconds`, `difference` and so on.
`timed_again` marks a row whose `wall_seconds` come from a second, longer timing.
"""

from __future__ import annotations

import json
import pathlib
import re
from collections.abc import Iterable

from benchmarks.pool import Record

BASELINE, OURS, CUDNN = "jax.jit", "fuse", "cudnn"
FIRST_CALL = ":first_call"
XLA_FLAGS = {
    "XLA v2": "xla_gpu_experimental_gemm_fusion_v2",
    "XLA sub": "xla_gpu_experimental_enable_subchannel_dequantisation_fusion",
}

type Results = dict[tuple[str, str], Record]


def save(path: pathlib.Path, results: Results) -> None:
    """Replaces the file whole, so that a run which is killed leaves a readable one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text("[\n" + ",\n".join(map(json.dumps, results.values())) + "\n]\n")
    draft.replace(path)


def load(paths: Iterable[pathlib.Path]) -> Results:
    """The records of all the files. Where two have the same row, the later one wins."""
    records = (record for path in paths for record in json.loads(path.read_text()))
    return {(record["section"], record["name"]): record for record in records}


def wrong(record: Record) -> list[str]:
    """The contenders whose result is not the baseline's."""
    return [
        name
        for name, entry in record.get("contenders", {}).items()
        if not entry.get("agrees", entry.get("difference", 0) <= record["tolerance"])
    ]


def errors(record: Record) -> dict[str, str]:
    """The error of each contender that has one. That of the whole row is under `"row"`."""
    parts = {"row": record, **record.get("contenders", {})}
    return {name: part["error"] for name, part in parts.items() if "error" in part}


def unbuilt(record: Record) -> list[str]:
    """The warnings of planned kernels that failed to build, and so were left to XLA."""
    return record.get("contenders", {}).get(OURS, {}).get("unbuilt", [])


def is_faulty(record: Record) -> bool:
    """Whether a result is wrong, or `fuse` or its baseline failed. Peers may fail."""
    missing = record["section"] != "peers" and errors(record).keys() & {"row", BASELINE, OURS}
    return bool(missing or wrong(record) or unbuilt(record))


def seconds(record: Record, name: str, clock: str = "seconds") -> float | None:
    """A contender's time, if it has one and its result was not wrong."""
    time = record.get("contenders", {}).get(name, {}).get(clock)
    return time if time and name not in wrong(record) else None


def speedup(record: Record, over: str = BASELINE, clock: str = "seconds") -> float | None:
    other, ours = seconds(record, over, clock), seconds(record, OURS, clock)
    return other / ours if other and ours else None


def is_slower(record: Record) -> bool:
    """Whether `fuse` takes over 3% and over 2 µs longer than `jax.jit`, by the wall clock."""
    plain, ours = (seconds(record, name, "wall_seconds") for name in (BASELINE, OURS))
    return bool(plain and ours and ours > max(1.03 * plain, plain + 2e-6))


def runs_same_kernels(record: Record) -> bool:
    """Whether `fuse` launches just what `jax.jit` does, but for the numbers that XLA gives them."""
    plain, ours = (
        sorted(re.sub(r"(_\d+)+$", "", name) for name, _ in record["contenders"][each]["kernels"])
        for each in (BASELINE, OURS)
    )
    return bool(plain) and plain == ours


def peers(results: Results, name: str) -> dict[str, float]:
    """The time of everything but `fuse` that ran a workload rightly, `jax.jit` included."""
    records = [results.get((section, name), {}) for section in ("workloads", "peers")]
    times = {peer: seconds(r, peer) for r in records for peer in r.get("contenders", {})}
    return {peer: time for peer, time in times.items() if time and peer != OURS}


def section(results: Results, name: str) -> dict[str, Record]:
    return {row: record for (kind, row), record in results.items() if kind == name}


def int4_rows(results: Results) -> dict[int, Record]:
    found = section(results, "int4").items()
    return dict(sorted((int(name.removeprefix("int4_")), record) for name, record in found))


def conditions(records: Iterable[Record]) -> str:
    """Where and how the records were measured."""
    found = (record["environment"] for record in records if "environment" in record)
    return "; ".join(dict.fromkeys(found))
