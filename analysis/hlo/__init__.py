"""Reads HLO and StableHLO text as a JAX function."""

from analysis.hlo.errors import HloError
from analysis.hlo.program import HloProgram, load_hlo

__all__ = ["HloError", "HloProgram", "load_hlo"]
