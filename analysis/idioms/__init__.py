"""Restates operations that no tile can do as equal ones that it can.

Each rule is an identity about one primitive and the values that reach it. A rule returns a function
and its arguments, which are traced into the graph in the primitive's place.
"""

from analysis.idioms.rules import after_chains, before_chains, restate

__all__ = ["after_chains", "before_chains", "restate"]
