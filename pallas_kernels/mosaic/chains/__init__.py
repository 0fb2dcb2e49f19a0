"""The Hopper kernel of a `Chain`: each tile has a ring, and scores stay in registers."""
