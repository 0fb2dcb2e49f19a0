"""Turns a fusion and a config into a GPU kernel, and estimates its time."""

from pallas_kernels import _released  # noqa: F401
