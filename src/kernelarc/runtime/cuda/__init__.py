"""NVRTC, cuBLASLt, streams and CUDA graphs."""
