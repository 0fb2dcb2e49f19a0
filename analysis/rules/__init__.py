"""What each JAX primitive means to a kernel, one table for each kind."""
