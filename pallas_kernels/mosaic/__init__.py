"""The Hopper emitter: a persistent, warp-specialised Mosaic GPU kernel with TMA and wgmma."""
