"""What a fused function does under JAX's transformations, settings and libraries."""
