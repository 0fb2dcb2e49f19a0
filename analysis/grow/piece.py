"""How an epilogue knows a value: as pieces, each a guard, a place and an expression."""

from __future__ import annotations

import dataclasses

from analysis.ir.guard import Guard
from analysis.ir.nodes import Node
from analysis.rules.movement import Coordinates


@dataclasses.dataclass(frozen=True)
class Piece:
    """At the kernel's coordinates where `guard` holds, the element at `at` is `node`."""

    guard: Guard
    at: Coordinates
    node: Node
