"""The Markdown tables of the performance page. Each is empty if its section has no record."""

from __future__ import annotations

import collections
import functools
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmarks import goals, results
from benchmarks.pool import Record
from benchmarks.results import BASELINE, CUDNN, FIRST_CALL, OURS, XLA_FLAGS, Results
from benchmarks.workloads.catalogue import SUBJECTS

_NONE = "-"
_MIB = 1 << 20
_TIMES = ["`jax.jit`", "`fuse`", "speed-up"]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], records: Iterable[Record]) -> str:
    if not rows:
        return ""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    conditions = results.conditions(records)
    return f"{table}\n\nMeasured on {conditions}." if conditions else table


def _microseconds(seconds: float | None) -> str:
    return _NONE if not seconds else f"{seconds * 1e6:.{int(seconds < 1e-4)}f}"


def _ratio(a: float | None, b: float | None = 1) -> str:
    return f"{a / b:.2f}x" if a and b else _NONE


def _time(record: Record, name: str, clock: str = "seconds") -> str:
    if name in results.wrong(record):
        return "**wrong**"
    if results.errors(record).keys() & {"row", name}:
        return "failed"
    return _microseconds(results.seconds(record, name, clock))


def _times(record: Record) -> list[str]:
    return [_time(record, BASELINE), _time(record, OURS), _ratio(results.speedup(record))]


def _field(record: Record, name: str, field: str) -> float | None:
    return record.get("contenders", {}).get(name, {}).get(field)


def _number(value: float | None, unit: int = 1, digits: int = 0) -> str:
    return _NONE if value is None else f"{value / unit:.{digits}f}"


def _both(record: Record, field: str, unit: int = 1, digits: int = 0) -> list[str]:
    return [_number(_field(record, name, field), unit, digits) for name in (BASELINE, OURS)]


def _plan(record: Record) -> str:
    """Such as `2 mosaic, 1 XLA`: how many products each back end runs."""
    entry = record.get("contenders", {}).get(OURS, {})
    backends = [fusion["backend"] for fusion in entry.get("fusions", ())]
    backends += ["XLA"] * len(entry.get("declined", ()))
    counts = collections.Counter(backends + ["**unbuilt**"] * len(results.unbuilt(record)))
    return ", ".join(f"{count} {backend}" for backend, count in counts.items()) or _NONE


def _verdict(speedup: float | None, goal: goals.Goal | goals.Mark) -> str:
    reached = goals.reached(speedup, goal) or _NONE
    return "**neither**" if reached == "neither" else reached


def _reference_rows(found: Results) -> dict[str, Record]:
    records = results.section(found, "workloads")
    return {name: records[name] for name in goals.GOALS if name in records}


def _summary(found: Results) -> str:
    records = _reference_rows(found)
    speedups = {name: s for name, record in records.items() if (s := results.speedup(record))}
    if not speedups:
        return ""
    over_floor, losses = [], []
    for name in speedups:
        ours, floor = results.seconds(records[name], OURS), goals.floor(records[name])
        assert ours and floor
        over_floor.append(ours / floor)
        peer, best = min(results.peers(found, name).items(), key=lambda item: item[1])
        if best < ours:
            losses.append(f"`{name}` ({ours / best - 1:.1%} longer than {peer})")
    mean = statistics.geometric_mean
    return (
        f"\n\nIn the geometric mean of {len(speedups)} workloads, `fuse` is "
        f"{mean(speedups.values()):.2f}x as fast as `jax.jit` and takes {mean(over_floor):.2f}x "
        f"the floor. Rows where something else is faster: {', '.join(losses) or 'none'}."
    )


def workloads(found: Results) -> str:
    records, rows = _reference_rows(found), []
    for name, record in records.items():
        goal, floor = goals.GOALS[name], goals.floor(record)
        aims = [f"{goal.passing:g}", f"{goal.target:g}", _verdict(results.speedup(record), goal)]
        over = _ratio(results.seconds(record, OURS), floor)
        rows.append([f"`{name}`", *_times(record), *aims, _microseconds(floor), over])
    header = ["workload", *_TIMES, "pass", "target", "reaches", "floor", "over floor"]
    return _table(header, rows, records.values()) + _summary(found)


def _marked(subject: str, found: Results) -> str:
    """A table of workloads that go by the wall clock."""
    records, rows = results.section(found, subject), []
    names = [BASELINE, *[CUDNN] * any(CUDNN in r.get("contenders", {}) for r in records.values())]
    for name in (name for name in goals.MARKS if name in records):
        record, mark = records[name], goals.MARKS[name]
        times = [_time(record, c, "wall_seconds") for c in (*names, OURS)] + [_time(record, OURS)]
        speedup = goals.marked_speedup(record)
        gain = _ratio(speedup) + " cuDNN" * (mark.over == CUDNN) + " \\*" * mark.by_kernels
        aims = [f"{mark.passing:g}", f"{mark.target:g}", _verdict(speedup, mark)]
        temps = [*_both(record, "temp_bytes", _MIB), str(mark.temp_mib)]
        rows.append([f"`{name}`", *times, gain, *aims, *temps])
    header = ["workload", *["`jax.jit`", "cuDNN"][: len(names)], "`fuse`", "its kernels"]
    header += ["speed-up", "pass", "target", "reaches", "temp, `jax.jit`", "temp, `fuse`", "limit"]
    return _table(header, rows, records.values())


def peers(found: Results) -> str:
    torch, records, rows = results.section(found, "peers"), _reference_rows(found), []
    columns = [*XLA_FLAGS, "Tokamax"]
    columns = [c for c in columns if any(c in r.get("contenders", {}) for r in records.values())]
    if not (columns or torch):  # A run with no peers must not take the place of one with them.
        return ""
    for name, record in records.items():
        times = [_time(record, c) for c in (OURS, BASELINE, *columns)]
        best = min(results.peers(found, name).values(), default=None)
        lead = _ratio(best, results.seconds(record, OURS))
        rows.append([f"`{name}`", *times, _time(torch.get(name, {}), "torch"), lead])
    header = ["workload", "`fuse`", "`jax.jit`", *columns, "torch.compile", "over the best"]
    return _table(header, rows, [*records.values(), *torch.values()])


def costs(found: Results) -> str:
    records = _reference_rows(found)
    rows = [
        [f"`{name}`", *_both(r, "temp_bytes", _MIB), *_both(r, "compile_seconds", 1, 1), _plan(r)]
        for name, r in records.items()
    ]
    header = ["workload", "temp, `jax.jit`", "temp, `fuse`"]
    header += ["compile, `jax.jit`", "compile, `fuse`", "products"]
    return _table(header, rows, records.values())


def splits(found: Results) -> str:
    records, rows = results.section(found, "splits"), []
    for name in sorted(records, key=lambda name: (name.split("_")[2:], len(name), name)):
        record = records[name]
        copy, ours = results.seconds(record, "copy"), results.seconds(record, OURS)
        share = f"{copy / ours:.0%}" if copy and ours else _NONE
        rows.append([f"`{name}`", *_times(record), _microseconds(copy), share])
    header = ["row", "XLA", "`fusion`", "speed-up", "plain copy", "share of its bandwidth"]
    return _table(header, rows, records.values())


def int4(found: Results) -> str:
    records = results.int4_rows(found)
    rows = [[str(m), *_times(r), _time(r, "bf16"), _plan(r)] for m, r in records.items()]
    table = _table(["rows", *_TIMES, "bf16 product", "products"], rows, records.values())
    return table and f"![Time against rows, for int4 weights](int4_rows.svg)\n\n{table}"


def extras(found: Results) -> str:
    records = results.section(found, "extras")
    rows = [
        [f"`{name}`", *_times(record), *_both(record, "temp_bytes", _MIB), _plan(record)]
        for name, record in sorted(records.items())
    ]
    header = ["row", *_TIMES, "temp, `jax.jit`", "temp, `fuse`", "products"]
    return _table(header, rows, records.values())


def _spread(speedups: Sequence[float]) -> str:
    """The geometric mean, and the range."""
    if not speedups:
        return "-"
    mean = statistics.geometric_mean(speedups)
    return f"{_ratio(mean)}, from {_ratio(min(speedups))} to {_ratio(max(speedups))}"


def drawn(found: Results) -> str:
    records = results.section(found, "drawn").values()
    timed = [(s, r) for r in records if (s := results.speedup(r, clock="wall_seconds"))]
    if not timed:
        return ""
    speedups = [speedup for speedup, _ in timed]
    fused = [speedup for speedup, record in timed if record["contenders"][OURS].get("fusions")]
    slower = list(filter(results.is_slower, records))
    unchanged = list(filter(results.runs_same_kernels, slower))
    rows = [
        ["Wrong or failed", str(sum(map(results.is_faulty, records)))],
        ["Seemed slower, and so timed again", str(sum("timed_again" in r for r in records))],
        ["Over 3% and 2 µs slower than `jax.jit`", str(len(slower))],
        ["Of those, with only `jax.jit`'s kernels", str(len(unchanged))],
        ["Speed-up", _spread(speedups)],
        ["With a kernel", str(len(fused))],
        ["Their speed-up", _spread(fused)],
    ]
    return _table([f"of {len(records)} programs", ""], rows, records)


def models(found: Results) -> str:
    records, rows = results.section(found, "models"), []
    for name in sorted(name for name in records if not name.endswith(FIRST_CALL)):
        record = records[name]
        plain = _field(record, BASELINE, "compile_seconds")
        ours = _field(records.get(name + FIRST_CALL, {}), OURS, "compile_seconds")
        first_calls = [_number(seconds, digits=1) for seconds in (plain, ours)]
        peaks = _both(record, "peak_bytes", _MIB)
        rows.append([f"`{name}`", *_times(record), *peaks, *first_calls, _plan(record)])
    header = ["model", *_TIMES, "peak, `jax.jit`", "peak, `fuse`"]
    header += ["first call, `jax.jit`", "first call, `fuse`", "products"]
    return _table(header, rows, records.values())


TABLES: dict[str, Callable[[Results], str]] = {
    table.__name__: table
    for table in (workloads, peers, costs, splits, int4, extras, drawn, models)
} | {subject: functools.partial(_marked, subject) for subject in SUBJECTS if subject != "workloads"}
