"""Kernel families. Exports bundle these files, so they import only torch, Triton and each other."""
