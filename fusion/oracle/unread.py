"""Arithmetic in which what a mask gives zero weight is not read, even if it is NaN or infinite."""

from collections.abc import Callable, Collection

import numpy as np

#: A score this low has no weight, in any type. It is the mildest additive mask in common use.
MASKED_SCORE = -9e3


def scaled(written: np.ndarray, weights: Collection[np.ndarray]) -> np.ndarray:
    """The result of a multiplication or a division, but zero where a weight is."""
    for weight in weights:
        written = np.where((weight == 0) & np.isnan(written), 0.0, written)
    return written


def quotient(written: np.ndarray, weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    """As `scaled`. A row whose weights are all zero has no key, and its 0 / 0 stays NaN."""
    return np.where(total == 0, written, scaled(written, [weight]))


def score_sum(written: np.ndarray, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """`lhs + rhs`, where a masked score stays masked whatever is added to it."""
    for mask, other in ((lhs, rhs), (rhs, lhs)):
        written = np.where((mask <= MASKED_SCORE) & ~(other < np.inf), mask, written)
    return written


def score_difference(written: np.ndarray, score: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`score - shift`. A row with no key is shifted by minus infinity, and stays NaN."""
    return np.where((score <= MASKED_SCORE) & np.isnan(shift), score, written)


def product(
    multiply: Callable[[np.ndarray, np.ndarray], np.ndarray],
    weights: Collection[int],
    lhs: np.ndarray,
    rhs: np.ndarray,
) -> np.ndarray:
    """`multiply(lhs, rhs)`, without the terms whose factor is zero on a side among `weights`."""
    finite = np.isfinite(lhs), np.isfinite(rhs)
    read = [(x != 0) | (side not in weights) for side, x in enumerate((lhs, rhs))]
    signs = [np.nan_to_num(np.sign(x)) for x in (lhs, rhs)]

    def over_special_terms(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return multiply(a * ~finite[0], b) + multiply(a * finite[0], b * ~finite[1])

    # A sum is infinite if all of its terms that are not finite are the same infinity.
    count = over_special_terms(*(x.astype(np.float64) for x in read))
    signed = over_special_terms(*signs)
    special = np.where(np.abs(signed) == count, np.copysign(np.inf, signed), np.nan)
    ordinary = multiply(np.where(finite[0], lhs, 0), np.where(finite[1], rhs, 0))
    return np.where(count > 0, special, ordinary)
