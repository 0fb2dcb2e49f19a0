"""Why a fusion stops where it does, and why a product is left to XLA."""

from __future__ import annotations

import dataclasses


class Refusal(Exception):
    """Something cannot be part of a kernel. Always caught, and kept as a `Reason`."""

    def __init__(self, why: str, remedy: str | None = None) -> None:
        super().__init__(why)
        self.why, self.remedy = why, remedy


@dataclasses.dataclass(frozen=True)
class Reason:
    """An operation that stays outside a kernel.

    Attributes:
        primitive: the operation's name.
        operation: the same with the types of its operands and results.
        source: the user's line.
    """

    primitive: str
    operation: str
    source: str
    why: str
    remedy: str | None = None

    def __str__(self) -> str:
        remedy = f" Remedy: {self.remedy}." if self.remedy else ""
        return f"{self.operation} at {self.source}: {self.why}.{remedy}"
