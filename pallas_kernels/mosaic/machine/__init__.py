"""One thread's instruction set, emitted for a GPU or simulated on a CPU."""
