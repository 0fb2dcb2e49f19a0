"""Tests of the docs, examples, benchmarks and packaging."""
