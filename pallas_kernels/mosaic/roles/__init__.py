"""What the producer and the consumer warpgroups do."""
