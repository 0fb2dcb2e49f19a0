"""A report as a table of products and a diagram of each fusion.

Equal fusions fold into one, and the diagrams of those that save most start open.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from analysis.api import Access
from analysis.reasons import Reason
from fusion.report import markup, movement
from fusion.report.explaining import (
    PlannedFusion,
    Report,
    spell_bytes,
    spell_seconds,
    spell_strides,
)
from fusion.report.markup import Html, tag

_OPEN, _MOST_SOURCES, _MOST_ACCESSES = 3, 2, 8


def _fold[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _times(count: int) -> str:
    return f" \N{MULTIPLICATION SIGN}{count}" if count > 1 else ""


def _sources(items: Iterable[PlannedFusion | Reason]) -> Html:
    """The first few lines, without their folders. The pointer's tip has them in full."""
    sources = list(dict.fromkeys(item.source for item in items))
    names = [re.sub(r"^[^(]*[/\\]", "", source) for source in sources[:_MOST_SOURCES]]
    more = f" and {len(sources) - len(names)} more" if len(sources) > len(names) else ""
    return tag("p.dim", ", ".join(names) + more, title="\n".join(sources[:40]))


def _chips(names: Iterable[str]) -> Html:
    counts = collections.Counter(names)
    return tag("span", *(tag("span.chip", name + _times(count)) for name, count in counts.items()))


def _extents(planned: PlannedFusion) -> str:
    sizes = {**planned.gemm.extents, "k": planned.gemm.k}
    return " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1 or axis in "mnk")


def _why(reason: Reason) -> str:
    return f"{reason.why}." + (f" Remedy: {reason.remedy}." if reason.remedy else "")


def _reasons(reasons: Iterable[Reason]) -> list[list[Reason]]:
    return _fold(reasons, lambda reason: (reason.operation, reason.why))


def _access(planned: PlannedFusion, access: Access) -> Html:
    name = "" if access.argument is None else f" argument {access.argument}"
    lines = [
        tag("p", tag("code", access.array), tag("span.dim", name)),
        tag("p.dim", spell_strides(access)),
    ]
    if (advance := planned.advance(access)) is None:
        return tag("div.access", tag("div", *lines))
    lines.append(tag("p.dim", f"advance: {advance}"))
    return tag("div.access", tag("div", *lines), movement.plot(access, planned.config.block_k))


def _box(planned: PlannedFusion, role: str, title: str) -> Html:
    accesses = [access for access in planned.accesses if access.role == role]
    shown = [_access(planned, access) for access in accesses[:_MOST_ACCESSES]]
    if len(accesses) > len(shown):
        shown.append(tag("p.dim", f"and {len(accesses) - len(shown)} more"))
    return tag("div.box", tag("h4", title), *(shown or [tag("p.dim", "reads no array")]))


def _kernel(planned: PlannedFusion) -> Html:
    arrow, gemm = tag("span.arrow", "→"), planned.gemm
    operands = _box(planned, "lhs", "left operand"), _box(planned, "rhs", "right operand")
    product = tag(
        "div.box",
        tag("h4", "product" + _times(gemm.products)),
        tag("p", tag("code", _extents(planned))),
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


def _diagram(number: int, group: Sequence[PlannedFusion], is_open: bool) -> Html:
    stops = [
        tag("div", tag("p", tag("code", same[0].operation), f": {_why(same[0])}"), _sources(same))
        for same in _reasons(stop for planned in group for stop in planned.stops)
    ]
    return tag(
        "details",
        tag("summary", tag("b", f"{number}. "), tag("code", group[0].name), _times(len(group))),
        _kernel(group[0]),
        tag("div.outside", tag("h4", "outside, and why"), *stops) if stops else "",
        **({"open": ""} if is_open else {}),
    )


def _saved(group: Iterable[PlannedFusion]) -> int:
    return sum(planned.bytes_saved for planned in group)


def _fused_table(groups: Sequence[Sequence[PlannedFusion]]) -> Html:
    most = max(map(_saved, groups)) or 1

    def row(number: int, group: Sequence[PlannedFusion]) -> list[object]:
        first = group[0]
        times = f"{spell_seconds(first.seconds)} / {spell_seconds(first.xla_seconds)}"
        return [
            number,
            tag("div", tag("code.whole", _extents(first)), _sources(group)),
            len(group),
            first.backend,
            tag("span.dim", ", ".join(dict.fromkeys(first.absorbed))),
            tag("div.whole", spell_bytes(_saved(group)), markup.bar(_saved(group) / most, 70)),
            tag("span.whole", times),
        ]

    header = [
        "",
        "product",
        "count",
        "back end",
        "absorbed",
        "saves in all",
        "modelled: kernel / XLA",
    ]
    return markup.table(header, (row(number, group) for number, group in enumerate(groups, 1)))


def view(report: Report) -> Html:
    groups = _fold(report.fusions, lambda f: (f.gemm.digest, f.config, f.absorbed))
    parts = [tag("h3", report.headline)]
    if groups:
        parts.append(_fused_table(groups))
    if report.declined:
        rows = (
            [tag("div", tag("code", same[0].operation), _sources(same)), len(same), _why(same[0])]
            for same in _reasons(report.declined)
        )
        parts.append(markup.table(["left to XLA", "count", "why"], rows))
    largest = sorted(range(len(groups)), key=lambda i: -_saved(groups[i]))[:_OPEN]
    parts += (_diagram(i + 1, group, is_open=i in largest) for i, group in enumerate(groups))
    return markup.styled(*parts)
