"""Programs that use `fusion.fuse`. Run one with `python -m examples.NAME`."""
