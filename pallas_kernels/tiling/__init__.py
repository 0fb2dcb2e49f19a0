"""A fusion cut into tiles: the tile program that both back ends emit."""
