"""The `gemm-fusion` command."""

from fusion.cli.commands import main

__all__ = ["main"]
