"""Steps in where `jit` lowers a whole program: for `enable`, and for sharded arrays."""
