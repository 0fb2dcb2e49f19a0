"""`explain`, and its report as text, JSON and HTML."""

from fusion.report.entries import PlannedFusion
from fusion.report.explaining import Report, explain
from fusion.report.spelling import spell_bytes, spell_seconds, spell_strides

__all__ = ["PlannedFusion", "Report", "explain", "spell_bytes", "spell_seconds", "spell_strides"]
