"""Runs a candidate under compute-sanitizer or Nsight Compute."""
