"""What the CUDA kernels for Hopper share."""
