"""A small plot of a pointer's distance from its start, at each step along k."""

from __future__ import annotations

import itertools

from analysis.api import Access
from fusion.report.markup import Html, tag
from pallas_kernels.tiling.schedule import ceil_div

_WIDTH, _TOP, _BOTTOM, _MOST_STEPS = 150, 4, 42, 16


def _tracks(access: Access, block_k: int, steps: int) -> list[list[int]]:
    """The distances of the first lane, and of the last if lanes differ. Empty if data decides."""
    advance = access.advance(block_k)
    if advance.kind == "indirect" or advance.delta.names - {"step", "lane"}:
        return []
    lanes = (0, block_k - 1) if advance.kind == "per-lane" else (0,)
    moves = ([advance.at(step, lane) for step in range(steps - 1)] for lane in lanes)
    return [list(itertools.accumulate(lane, initial=0)) for lane in moves]


def plot(access: Access, block_k: int) -> Html:
    """A staircase for a pointer that moves, and a level line for a broadcast."""
    total = ceil_div(access.extents["k"], block_k)
    steps = min(total, _MOST_STEPS)
    tracks = _tracks(access, block_k, steps)
    if not tracks:
        return Html()
    low, high = min(map(min, tracks)), max(map(max, tracks))
    scale = (_BOTTOM - _TOP) / (high - low or 1)

    def line(number: int, track: list[int]) -> Html:
        corners = (
            f"{1 + edge * (_WIDTH - 2) / steps:.1f},{_BOTTOM - (distance - low) * scale:.1f}"
            for step, distance in enumerate(track)
            for edge in (step, step + 1)
        )
        return tag(f"polyline.lane{number}", points=" ".join(corners))

    shown = f"{steps} of {total} steps" if steps < total else f"{total} step{'s' * (total > 1)}"
    caption = f"{shown} of {block_k}"
    return tag(
        "svg",
        tag("title", f"Elements moved along k: {tracks[0]}"),
        tag("path.axis", d=f"M.5,0V{_BOTTOM + 2.5}H{_WIDTH}"),
        *itertools.starmap(line, enumerate(tracks)),
        tag("text", caption, x=2, y=_BOTTOM + 14),
        viewBox=f"0 0 {_WIDTH} 58",
        role="img",
    )
