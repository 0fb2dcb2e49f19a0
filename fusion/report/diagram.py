"""A report as a page: its summary, and a bar for each kernel that opens onto its diagram."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from analysis.api import Access
from analysis.reasons import Reason
from fusion.report import markup, movement, rows, text
from fusion.report.entries import Findings, Leftover, PlannedFusion
from fusion.report.markup import Html, tag
from fusion.report.rows import EitherRow, Row
from fusion.report.spelling import short_source, spell_bytes, spell_seconds, spell_strides

# A report with no more rows than this starts with all of them open.
_MOST_OPEN = 3
_MOST_SOURCES, _MOST_ACCESSES = 40, 8


def _times(count: int) -> str:
    return f" \N{MULTIPLICATION SIGN}{count}" if count > 1 else ""


def _chips(names: Iterable[str]) -> Html:
    counts = collections.Counter(names)
    return tag("span", *(tag("span.chip", name + _times(count)) for name, count in counts.items()))


def _access(planned: PlannedFusion, access: Access) -> Html:
    name = "" if access.argument is None else f" argument {access.argument}"
    lines = [
        tag("p", tag("code", access.array), tag("span.dim", name)),
        tag("p.dim", spell_strides(access)),
    ]
    if (advance := planned.advance(access)) is None:
        return tag("div.access", tag("div", *lines))
    lines.append(tag("p.dim", f"advance: {advance}"))
    return tag("div.access", tag("div", *lines), movement.plot(access, planned.block_k))


def _box(planned: PlannedFusion, role: str, title: str) -> Html:
    accesses = [access for access in planned.accesses if access.role == role]
    shown = [_access(planned, access) for access in accesses[:_MOST_ACCESSES]]
    if len(accesses) > len(shown):
        shown.append(tag("p.dim", f"and {len(accesses) - len(shown)} more"))
    return tag("div.box", tag("h4", title), *(shown or [tag("p.dim", "reads no array")]))


def _kernel(planned: PlannedFusion) -> Html:
    arrow = tag("span.arrow", "→")
    operands = _box(planned, "lhs", "left operand"), _box(planned, "rhs", "right operand")
    product = tag(
        "div.box",
        tag("h4", "product" + _times(len(planned.products))),
        tag("p", tag("code", planned.extents)),
        tag("p.dim", f"{planned.backend}: {planned.config}"),
        tag("p.dim", planned.note),
    )
    after = [_box(planned, "result", "writes")]
    if any(access.role == "epilogue" for access in planned.accesses):
        after.insert(0, _box(planned, "epilogue", "epilogue reads"))
    flow = (
        tag("div.stack.operands", *operands),
        arrow,
        tag("div.stack", product),
        arrow,
        tag("div.stack", *after),
    )
    return tag(
        "div.kernel",
        tag("h4", "inside the kernel"),
        _chips(planned.absorbed),
        tag("div.flow", *flow),
    )


def _stops(row: Row[PlannedFusion]) -> Html:
    same: dict[tuple[str, str], list[Reason]] = {}
    for stop in (stop for planned in row.entries for stop in planned.stops):
        same.setdefault((stop.operation, stop.why), []).append(stop)
    stops = [
        tag(
            "div",
            tag("p", tag("code", first.operation), f": {text.spell_why(first)}"),
            tag("p.dim", short_source(first.source), title=first.source),
        )
        for first, *_ in same.values()
    ]
    return tag("div.outside", tag("h4", "outside, and why"), *stops) if stops else Html()


def _bar(kind: str, label: str, seconds: float, longest: float) -> Html:
    bar = tag(f"span.bar.{kind}", style=f"width: {100 * seconds / longest:.1f}%")
    cells = tag("span.dim", label), tag("span.track", bar), tag("span.time", spell_seconds(seconds))
    return tag("span.timed", *cells)


def _entry(row: EitherRow, what: str, bars: Sequence[Html], *detail: Html, is_open: bool) -> Html:
    """A line with bars, which opens onto its detail. The pointer's tip has its sources in full."""
    name = tag("span", tag("code", what), _times(row.calls), tag("span.dim", f" {row.basis}"))
    place = tag("span.dim", row.place, title="\n".join(row.sources[:_MOST_SOURCES]))
    head = tag("span.head", tag("span.name", name, place), tag("span.bars", *bars))
    return tag("details", tag("summary", head), *detail, **({"open": ""} if is_open else {}))


def _fused_entry(row: Row[PlannedFusion], longest: float, is_open: bool) -> Html:
    first = row.first
    bars = (
        _bar("before", "XLA", row.xla_seconds, longest),
        _bar("after", first.backend, row.seconds, longest),
    )
    facts = (
        f"One call: {first.spell_times()}. It saves {spell_bytes(first.bytes_saved)} of traffic."
    )
    facts += f" It skips {first.spell_skipped()}." * bool(first.spell_skipped())
    detail = tag("p", tag("code", first.name), " ", facts), _kernel(first), _stops(row)
    return _entry(row, first.extents, bars, *detail, is_open=is_open)


def _left_entry(row: Row[Leftover], longest: float, is_open: bool) -> Html:
    why = tag("div.outside", tag("h4", "left to XLA"), tag("p", text.spell_why(row.first)))
    bars = [_bar("before", "XLA", row.seconds, longest)]
    return _entry(row, row.first.operation, bars, why, is_open=is_open)


def _summary(report: Findings) -> list[Html]:
    figures = (tag("tr", tag("th", name), tag("td", value)) for name, value in text.figures(report))
    parts = [tag("h3", report.headline), tag("table", tag("tbody", *figures))]
    if gains := text.largest_gains(report):
        cells = (
            [tag("span.whole", spell_seconds(row.gain)), row.basis, row.place, row.first.extents]
            for row in gains
        )
        parts.append(markup.table(["largest gains", "", "where", "product"], cells))
    if report.shortcuts:
        rewritten = ([each.source, _blame(each)] for each in dict.fromkeys(report.shortcuts))
        parts.append(markup.table(["rewritten", "how"], rewritten))
    if outside := text.costliest_outside(report):
        cells = (
            [tag("span.whole", spell_seconds(row.seconds)), row.basis, _placed_blame(row)]
            for row in outside
        )
        parts.append(markup.table(["costliest outside", "", "where, and why"], cells))
    return parts


def _blame(left: Reason) -> Html:
    return tag("span", tag("code", left.primitive), f": {text.spell_why(left)}")


def _placed_blame(row: Row[Leftover]) -> Html:
    return tag("div", tag("div", row.place), tag("div.dim", _blame(row.first)))


def view(report: Findings) -> Html:
    kernels, declined = rows.kernels(report), rows.leftovers(report.declined)
    every: list[EitherRow] = [*kernels, *declined]
    longest = max((max(row.seconds, row.xla_seconds) for row in every), default=0) or 1
    is_open = len(every) <= _MOST_OPEN
    entries = [(row.seconds, _fused_entry(row, longest, is_open)) for row in kernels]
    entries += [(row.seconds, _left_entry(row, longest, is_open)) for row in declined]
    entries.sort(key=lambda entry: -entry[0])
    return markup.styled(*_summary(report), *(html for _, html in entries))
