"""Which products get a kernel, and which kernel."""

from fusion.plan.planner import Plan, make_plan

__all__ = ["Plan", "make_plan"]
