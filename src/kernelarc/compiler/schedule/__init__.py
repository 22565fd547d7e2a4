"""Orders a graph's calls, and divides them for Inductor, for CUDA graphs and for streams."""
