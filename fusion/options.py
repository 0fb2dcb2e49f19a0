"""The arguments of `fuse` and `enable`, and their errors."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import jax

BACKENDS = ("auto", "mosaic", "triton")
MEASURE_VARIABLE = "FUSION_MEASURE"


class NotFusedError(RuntimeError):
    """Under `strict=True`, a matrix product was left to XLA."""


class KernelBuildWarning(RuntimeWarning):
    """Planning, building or assembling a kernel failed, and XLA ran that part instead."""


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "auto"
    interpret: bool = False
    strict: bool = False
    measure: bool | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(
                f"Unknown back end {self.backend!r}. Use one of {', '.join(map(repr, BACKENDS))}."
            )
        if self.measure is not None and not isinstance(self.measure, bool):
            raise TypeError(f"measure must be True, False or None, not {self.measure!r}.")
        if self.measure is None and not _measures_by_default():
            object.__setattr__(self, "measure", False)


def _measures_by_default() -> bool:
    text = os.environ.get(MEASURE_VARIABLE, "")
    if text.lower() not in ("", "0", "1", "false", "true"):
        raise ValueError(f"{MEASURE_VARIABLE} must be 0 or 1, not {text!r}.")
    return text.lower() not in ("0", "false")


ENABLED = jax.make_user_context(None)
"""The options of `enable`, or None. JAX keeps what it traces and compiles apart for each value."""


@contextlib.contextmanager
def plain_jit() -> Iterator[None]:
    """Makes this thread's `jit` ignore `enable`, as it must wherever it stands for XLA."""
    with ENABLED(None):
        yield
