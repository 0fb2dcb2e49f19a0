"""The arguments of `fuse`, and its errors."""

from __future__ import annotations

import dataclasses

BACKENDS = ("auto", "mosaic", "triton")


class NotFusedError(RuntimeError):
    """Under `strict=True`, a matrix product was left to XLA."""


class KernelBuildWarning(RuntimeWarning):
    """Planning, building or assembling a kernel failed, and XLA ran that part instead."""


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "auto"
    interpret: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(
                f"Unknown back end {self.backend!r}. Use one of {', '.join(map(repr, BACKENDS))}."
            )
