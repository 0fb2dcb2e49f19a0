"""Times a few operations of a graph, with their neighbours, under XLA and under kernels."""
