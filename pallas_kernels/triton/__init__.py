"""The general emitter: Triton source for any shape and stride, on Ampere and later."""
