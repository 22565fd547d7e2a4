"""What generated row kernels share: their CUDA parts, their tilings and their launch."""
