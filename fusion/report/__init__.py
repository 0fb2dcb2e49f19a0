"""`explain`, and its report as text, JSON and HTML."""

from fusion.report.explaining import PlannedFusion, Report, explain

__all__ = ["PlannedFusion", "Report", "explain"]
