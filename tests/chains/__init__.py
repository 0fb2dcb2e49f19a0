"""Tests of products that feed products, from the analysis to both kernels."""
