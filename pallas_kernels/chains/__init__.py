"""A `Chain` cut into tiles: its tile program, the tiles that it skips, and the work left to XLA."""
