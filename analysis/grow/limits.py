"""Bounds on what one kernel absorbs.

They make the work for each product a constant, so planning is linear in the program's length.
"""

from __future__ import annotations

import itertools
from collections.abc import Container

from analysis import dtypes
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import elementwise

ACCUMULATORS = 8
LOOKAHEAD = 200  # Operations after a product in which its epilogue is sought.
OPERATIONS = 96  # In an epilogue, and again in what comes before each operand and the epilogue.
# A value is evaluated once for each way in which it is indexed, and each butterfly doubles those.
EVALUATIONS = 256
OPERAND_LOADS, EPILOGUE_LOADS = 32, 8  # Loads that absorbing may add.
# Folding an axis, or cutting k, copies the operands. It is done only while they have so few loads.
COPIED_LOADS = 64
LATER_PRODUCTS = 2  # Whose results an epilogue may wait for, beyond one for each of its own.
# Kernels are emitted by recursion, so this bounds the longest path through an expression.
UPSTREAM_DEPTH, DOWNSTREAM_DEPTH = 48, 64
LONGEST_RUN = 512  # Of a statistic that the epilogue goes on to use. A tile must hold it.
USERS = 8  # Estimates tell no larger number of users apart.

TOO_LARGE = Refusal("the kernel already holds as many operations as one may")


def depth(op: Op) -> int:
    """About how many basic operations in a row an emitter makes of `op`."""
    if op.name in ("concatenate", "stack"):
        return len(op.inputs) - 1
    if op.name not in elementwise.NAMES:
        return 1
    dtype = op.output.dtype
    if not dtypes.is_float(dtype):
        return 6 if op.name in ("div", "rem") or op.name.startswith("shift") else 2
    # An f16 is checked for overflow, and a narrower float is rounded with integer operations.
    return 8 if dtypes.bits(dtype) <= 8 else 3 if dtype == dtypes.F16 else 1


def other_users(value: Value, inside: Container[Op]) -> list[Op]:
    """The first few users of `value` that are not `inside`."""
    return list(itertools.islice((user for user in value.users if user not in inside), USERS))
