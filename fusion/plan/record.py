"""Collects the plans that are lowered into one module."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from fusion.plan.drafts import Plan

_PLANS: contextvars.ContextVar[list[Plan]] = contextvars.ContextVar("plans")


@contextlib.contextmanager
def recording() -> Iterator[list[Plan]]:
    """Gives a list of the plans that `note` is told of, until another recording begins inside."""
    plans: list[Plan] = []
    token = _PLANS.set(plans)
    try:
        yield plans
    finally:
        _PLANS.reset(token)


def note(plan: Plan) -> None:
    _PLANS.get([]).append(plan)
