"""Arrays cut into components whose extents are data, and their grouped products."""

from fusion.ragged.array import Ragged

__all__ = ["Ragged"]
