"""Which kernels run, by estimate or by measurement."""
