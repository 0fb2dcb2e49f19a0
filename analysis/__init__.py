"""Finds what can be fused around each matrix product of a JAX function or an HLO module."""

from analysis import _released  # noqa: F401
from analysis.api import Access, Analysis, Fusion, analyze
from analysis.hlo import HloError, HloProgram, load_hlo
from analysis.ir.gemm import GemmFusion
from analysis.ir.pointers import Advance, Fragment
from analysis.reasons import Reason

__all__ = [
    "Access",
    "Advance",
    "Analysis",
    "Fragment",
    "Fusion",
    "GemmFusion",
    "HloError",
    "HloProgram",
    "Reason",
    "analyze",
    "load_hlo",
]
