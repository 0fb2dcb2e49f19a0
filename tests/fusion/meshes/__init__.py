"""Sharded programs, and every `jit` at once."""
