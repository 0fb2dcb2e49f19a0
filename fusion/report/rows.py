"""A report's entries with equal layers folded, for the summary, the table and the page."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

from fusion.report.entries import Findings, Leftover, PlannedFusion, spell_context
from fusion.report.spelling import common_path, short_source


@dataclasses.dataclass(frozen=True)
class Row[T: PlannedFusion | Leftover]:
    """Entries that differ only in their place."""

    entries: Sequence[T]

    @property
    def first(self) -> T:
        return self.entries[0]

    @property
    def calls(self) -> int:
        return sum(entry.runs for entry in self.entries)

    @property
    def seconds(self) -> float:
        """Of all its calls."""
        return sum(entry.runs * _times(entry)[0] for entry in self.entries)

    @property
    def xla_seconds(self) -> float:
        return sum(entry.runs * _times(entry)[1] for entry in self.entries)

    @property
    def gain(self) -> float:
        return self.xla_seconds - self.seconds

    @property
    def basis(self) -> str:
        timed = all(isinstance(e, PlannedFusion) and e.is_measured for e in self.entries)
        return "measured" if timed else "estimated"

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(entry.source for entry in self.entries))

    @property
    def module(self) -> str:
        return common_path([entry.module for entry in self.entries])

    @property
    def place(self) -> str:
        """Such as `model.py:12 (Block.__call__), layer_*/up, backward`."""
        first, *others = dict.fromkeys(map(short_source, self.sources))
        more = f" and {len(others)} more line{'s' * (len(others) > 1)}" * bool(others)
        context = spell_context(self.module, self.first.phase)
        return ", ".join(filter(None, (first + more, context)))


type EitherRow = Row[PlannedFusion] | Row[Leftover]


def _times(entry: PlannedFusion | Leftover) -> tuple[float, float]:
    return entry.times if isinstance(entry, PlannedFusion) else (entry.seconds, entry.seconds)


def fold[T: PlannedFusion | Leftover](
    entries: Iterable[T], key: Callable[[T], Hashable]
) -> list[Row[T]]:
    """The costliest row comes first."""
    groups: dict[Hashable, list[T]] = {}
    for entry in entries:
        groups.setdefault((key(entry), entry.phase), []).append(entry)
    return sorted(map(Row, groups.values()), key=lambda row: -row.seconds)


def kernels(report: Findings) -> list[Row[PlannedFusion]]:
    return fold(report.fusions, lambda f: (f.gemm.digest, f.config, f.absorbed))


def leftovers(entries: Iterable[Leftover]) -> list[Row[Leftover]]:
    return fold(entries, lambda left: (left.operation, left.why))
