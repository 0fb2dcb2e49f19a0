"""The numerical contract as code: what a fused function's results may be."""

from fusion.oracle.contract import (
    ContractError,
    Expected,
    check,
    compare,
    evaluate,
    relative_difference,
)

__all__ = ["ContractError", "Expected", "check", "compare", "evaluate", "relative_difference"]
