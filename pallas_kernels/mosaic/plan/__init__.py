"""How each tile travels: through TMA, shared memory and registers."""
