"""Which products get a kernel, and which kernel."""

from fusion.plan.drafts import Plan
from fusion.plan.planner import make_plan

__all__ = ["Plan", "make_plan"]
