"""Convolutions of FP32 tensors, in any layout."""
