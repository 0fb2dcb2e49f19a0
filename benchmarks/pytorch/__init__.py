"""The first twenty workloads under `torch.compile`, as a peer."""
