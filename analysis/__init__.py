"""Finds what can be fused around each matrix product of a JAX function or an HLO module."""

from analysis.gemm import GemmFusion
from analysis.hlo import HloError, HloProgram, load_hlo
from analysis.pointers import Advance, Fragment
from analysis.reasons import Reason
from analysis.summary import Access, Analysis, Fusion, analyze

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
