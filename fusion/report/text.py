"""A report as text: its summary, and then every detail or, for a large program, a table."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from analysis.reasons import Reason
from fusion.report import rows
from fusion.report.entries import Findings, Leftover, PlannedFusion, spell_context
from fusion.report.rows import EitherRow, Row
from fusion.report.spelling import spell_bytes, spell_seconds

MOST_LINES = 80
_FEW = 3


def figures(report: Findings) -> list[tuple[str, str]]:
    """The name and the value of each total, which says how it is known."""
    if not report.fusions and not report.declined and not report.shortcuts:
        return []
    found = [("in kernels", f"{report.fused_share:.0%} of the products' FLOPs (counted)")]
    if not (totals := report.totals):
        return found
    basis = "estimated"
    if timed := sum(fusion.is_measured for fusion in report.fusions):
        basis += f"; the gain is measured for {timed} of {len(report.fusions)} kernels"
    times = (
        f"{spell_seconds(totals.seconds)} with fuse, {spell_seconds(totals.xla_seconds)} without"
    )
    peaks = (
        f"{spell_bytes(totals.peak_bytes)} with fuse, {spell_bytes(totals.xla_peak_bytes)} without"
    )
    speedup = totals.xla_seconds / totals.seconds if totals.seconds else 1
    return [
        *found,
        ("time", f"{times}: {speedup:.2f}x ({basis})"),
        ("peak memory", f"{peaks}, beside arguments and results (estimated)"),
    ]


def largest_gains(report: Findings) -> list[Row[PlannedFusion]]:
    gaining = (row for row in rows.kernels(report) if row.gain > 0)
    return sorted(gaining, key=lambda row: -row.gain)[:_FEW]


def costliest_outside(report: Findings) -> list[Row[Leftover]]:
    return rows.leftovers([*report.declined, *report.outside])[:_FEW]


def spell_why(left: Reason) -> str:
    return f"{left.why}." + (f" Remedy: {left.remedy}." if left.remedy else "")


def spell_calls(calls: int) -> str:
    return f"{calls} call{'s' * (calls != 1)}"


def summary(report: Findings) -> str:
    lines = [report.headline, *(f"  {name:<12} {value}" for name, value in figures(report))]
    if gains := largest_gains(report):
        lines.append("Largest gains")
    for row in gains:
        what = f"{spell_calls(row.calls)} of {row.first.extents} at {row.place}"
        lines.append(f"  {spell_seconds(row.gain):>9} {row.basis:<9}  {what}")
    if rewritten := collections.Counter(report.shortcuts).most_common(_FEW):
        lines.append("Rewritten")
    for shortcut, calls in rewritten:
        lines.append(f"  {spell_calls(calls)} of {shortcut.primitive} at {shortcut.source}")
        lines.append(f"{'':23}{spell_why(shortcut)}")
    if outside := costliest_outside(report):
        lines.append("Costliest outside kernels")
    for left in outside:
        what = f"{spell_calls(left.calls)} of {left.first.primitive} at {left.place}"
        lines.append(f"  {spell_seconds(left.seconds):>9} {left.basis:<9}  {what}")
        lines.append(f"{'':23}{spell_why(left.first)}")
    return "\n".join(lines)


def _declined_detail(left: Leftover) -> str:
    context = spell_context(left.module, left.phase)
    return f"Left to XLA: {left}" + f"\n  in        {context}" * bool(context)


def details(report: Findings) -> str:
    """The summary and every entry, costliest first. Equal layers appear once, with their number."""
    kernels = rows.fold(report.fusions, lambda f: (f.source, f.gemm, f.config, f.absorbed, f.stops))
    declined = rows.fold(report.declined, str)
    blocks = [(row.seconds, str(_for_all(row)), row.calls) for row in kernels]
    blocks += [(row.seconds, _declined_detail(_for_all(row)), row.calls) for row in declined]
    rewritten = collections.Counter(report.shortcuts)
    blocks += [(0, f"Rewritten: {shortcut}", calls) for shortcut, calls in rewritten.items()]
    blocks.sort(key=lambda block: -block[0])
    texts = (text + f"\n  repeats   {calls} times" * (calls > 1) for _, text, calls in blocks)
    return "\n\n".join([summary(report), *texts])


def _for_all[T: PlannedFusion | Leftover](row: Row[T]) -> T:
    """The row's first entry, under a name for the modules of all."""
    return dataclasses.replace(row.first, module=row.module)


def _table_lines(row: EitherRow, remedies: set[str | None]) -> list[str]:
    """A remedy is given once. `remedies` has those that have been."""
    first = row.first
    if isinstance(first, PlannedFusion):
        before, runner, what = spell_seconds(row.xla_seconds), first.backend, first.extents
        what += f", {len(first.products)} products" * (len(first.products) > 1)
        notes = []
    else:
        before, runner, what = "", "XLA", first.operation.removeprefix(first.primitive)
        notes = [f"{'':47}{f'{first.why}.' if first.remedy in remedies else spell_why(first)}"]
        remedies.add(first.remedy)
    cells = (
        f"{spell_seconds(row.seconds):>9} {before:>9}  {row.basis:<9} {row.calls:>5}  {runner:<8}"
    )
    return [f"{cells} {what} at {row.place}", *notes]


def _table(report: Findings, most_lines: int) -> list[str]:
    every: Sequence[EitherRow] = sorted(
        [*rows.kernels(report), *rows.leftovers(report.declined)], key=lambda row: -row.seconds
    )
    lines = [f"{'time':>9} {'under XLA':>9}  {'':<9} {'calls':>5}  {'runs on':<8} product"]
    shown, remedies = 0, set[str | None]()
    for row in every:
        if len(lines) + len(more := _table_lines(row, remedies)) >= most_lines:
            break
        lines += more
        shown += 1
    ending = "print(report.details()) has every kernel's strides and stops."
    if rest := every[shown:]:
        seconds = spell_seconds(sum(row.seconds for row in rest))
        ending = f"{len(rest)} more take {seconds} in all. {ending}"
    return [*lines, ending]


def brief(report: Findings) -> str:
    """`details` if they fit in `MOST_LINES`, and otherwise a table of the costliest products."""
    if len(whole := details(report).splitlines()) <= MOST_LINES:
        return "\n".join(whole)
    head = [*summary(report).splitlines(), ""]
    return "\n".join([*head, *_table(report, MOST_LINES - len(head))])
