"""FP32 products on tensor cores, at FP32 accuracy. `split.py`, one folder up, chooses among these kernels."""
