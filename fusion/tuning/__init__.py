"""Measuring a whole function: `autotune` and `benchmark`."""

from fusion.tuning.tuner import Trial, TunedProduct, Tuning, autotune

__all__ = ["Trial", "TunedProduct", "Tuning", "autotune"]
