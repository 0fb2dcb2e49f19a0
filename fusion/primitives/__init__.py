"""The JAX primitives that splits and ragged arrays are built on."""
