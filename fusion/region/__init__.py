"""The call primitive that holds a fused function, with its derivative and its lowering."""
