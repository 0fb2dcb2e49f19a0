"""Tests of the `fusion` package."""
