"""Sine and cosine of many registers, with one branch for them all.

The math library branches at every element, to a long reduction for huge angles. No two elements'
instructions can then overlap, and an epilogue outgrows the instruction cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.mosaic.machine.instructions import Reg, join

NAMES = ("sin", "cos")

_LARGEST_ANGLE = 2.0**16  # Up to here, three terms of pi / 2 leave the remainder its last place.
_HALF_PI = (1.5707963, 7.5497894e-08, 5.390303e-15)  # All are positive, so -0 stays -0.
_ROUNDER = 1.5 * 2**23  # Adding it rounds to a whole number, which is then in the low bits.
# Minimax fits up to a little past pi / 4, by powers of r**2: (sin(r) - r) / r**3, and cos(r).
_SINE = (-0.16666654, 0.008332071, -0.00019503068)
_COSINE = (1.0, -0.5, 0.04166664, -0.0013887194, 2.4419194e-05)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    last, *others = map(_bits, reversed(coefficients))
    return functools.reduce(lambda y, c: y.op("fma.rn.f32", x, c), others, x.machine.constant(last))


def _moderate(name: str, angle: Reg) -> Reg:
    """Within two units of the last place, for an angle up to `_LARGEST_ANGLE`."""
    shifted = angle.op("fma.rn.f32", _bits(2 / math.pi), _bits(_ROUNDER))
    quadrants, r = shifted.op("sub.rn.f32", _bits(_ROUNDER)), angle
    for term in _HALF_PI:
        r = quadrants.op("fma.rn.f32", _bits(-term), r)
    square = r.op("mul.rn.f32", r)
    cube = square.op("fma.rn.f32", r, 0)
    sine = _polynomial(square, _SINE).op("fma.rn.f32", cube, r)
    quadrant = shifted + (name == "cos")
    value = (quadrant & 1).op("setp.eq.u32", 0).where(sine, _polynomial(square, _COSINE))
    return value ^ (quadrant << 30 & 0x80000000)


def evaluate(name: str, angles: Reg) -> Reg:
    """The function `name` of f32 registers. Each result depends on its own angle alone."""
    m, count = angles.machine, math.prod(angles.shape)

    def is_huge(x: Reg) -> Reg:
        return x.op("abs.f32").op("setp.gt.f32", _bits(_LARGEST_ANGLE))

    def mend_first(_: Reg, carry: list[Reg]) -> list[Reg]:
        """A loop cannot index registers, so they all move along by one."""
        first, *others = carry
        return [*others, is_huge(first).where(first.op(name), first)]

    # A huge angle stands in for its result, and no result can be mistaken for one.
    huge = is_huge(flat := angles.reshaped(count, 1, 1))
    values = huge.where(flat, _moderate(name, flat))
    wanted = m.in_any_lane(functools.reduce(Reg.__or__, (huge.take(0, i) for i in range(count))))
    mended = m.loop(wanted.where(count, 0), [values.take(0, i) for i in range(count)], mend_first)
    return join(mended, 0).reshaped(*angles.shape)
