"""Adds to a product's reasons why its large result is stored: it made no chain, and no loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from analysis.chains.driver import Unchained
from analysis.grow.driver import Fused
from analysis.program.graph import Op
from analysis.reasons import Reason, Refusal
from analysis.rules import products
from fusion.plan.chooser import Choice


def _joined(own: str, missed: Refusal) -> str:
    return f"{own}; the product {missed.why}"


class Missed:
    """What the passes before `fuse_products` refused, by product."""

    def __init__(self, unchained: Mapping[Op, Unchained], whole: Mapping[Op, Refusal]) -> None:
        self._unchained = unchained
        scores = {op: each.refusal for op, each in unchained.items() if each.has_scores}
        self._large = {
            op: Refusal(f"{what}, since {refusal.why}", refusal.remedy)
            for what, refusals in (("starts no chain", scores), ("does not run in pieces", whole))
            for op, refusal in refusals.items()
        }

    def of_kernel(self, fused: Fused[Choice]) -> Fused[Choice]:
        later = [op for op, _ in fused.stops if set(op.outputs).isdisjoint(fused.inputs)]
        reasons = {}
        if unchained := self._unchained.get(fused.product):
            reasons = {op: unchained.refusal for op in later if op.name in products.NAMES}
        if (missed := self._large.get(fused.product)) and later and not reasons:
            # A softmax stands between the two, so the kernel stops before the next product.
            reasons[later[0]] = Refusal(
                _joined(dict(fused.stops)[later[0]].why, missed), missed.remedy
            )
        stops = tuple((op, reasons.get(op, why)) for op, why in fused.stops)
        return dataclasses.replace(fused, stops=stops)

    def of_declined(self, declined: Sequence[Reason]) -> list[Reason]:
        by_place = {(str(op), op.line): missed for op, missed in self._large.items()}
        found = []
        for reason in declined:
            missed = by_place.get((reason.operation, reason.source))
            why = _joined(reason.why, missed) if missed else reason.why
            found.append(dataclasses.replace(reason, why=why))
        return found
