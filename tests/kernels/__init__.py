"""Tests that run the kernels of `pallas_kernels`."""
