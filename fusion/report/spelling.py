"""Quantities and names as people read them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from analysis.api import Access
from analysis.ir.pointers import Fragment


def spell_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def spell_seconds(seconds: float) -> str:
    if abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if abs(seconds) < 1 else f"{seconds:.2f} s"


def spell_strides(access: Access) -> str:
    """Such as `strides k (128x0, 4x96), n 1`: each factor's count and stride, minor first."""

    def spell(parts: Sequence[Fragment]) -> str:
        if len(parts) == 1:
            return str(parts[0].stride)
        return f"({', '.join(f'{p.count}x{p.stride}' for p in parts)})"

    axes = []
    for axis, parts in access.strides.items():
        if parts is None:
            return f"address {access.address}"
        axes.append(f"{axis} {spell(parts)}")
    return f"strides {', '.join(axes) or 'none'}"


def short_source(source: str) -> str:
    """A source line without its folders and its column, as in `model.py:12 (Block.__call__)`."""
    found = re.fullmatch(r"(.*?):(\d+)(?::\d+)? (\(.*\))", source, re.DOTALL)
    if not found:
        return source
    return f"{os.path.basename(found[1])}:{found[2]} {found[3].replace('.<locals>', '')}"


def common_path(paths: Sequence[str]) -> str:
    """One name for several, as `layer_*/up` is for `layer_0/up` and `layer_1/up`."""
    parts = [path.split("/") for path in dict.fromkeys(paths)]
    if len({len(path) for path in parts}) > 1:
        return f"{paths[0]} and others"

    def merged(names: Sequence[str]) -> str:
        if len(distinct := list(dict.fromkeys(names))) == 1:
            return distinct[0]
        patterns = list(dict.fromkeys(re.sub(r"\d+", "*", name) for name in distinct))
        return "|".join(patterns) if len(patterns) < 4 else "*"

    return "/".join(map(merged, zip(*parts, strict=True)))
