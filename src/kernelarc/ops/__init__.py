"""KernelArc's kernels as plain PyTorch functions. What a kernel does not cover goes to PyTorch."""

from kernelarc.ops.factorisations import geqrf, qr
from kernelarc.ops.products import matmul

__all__ = ["geqrf", "matmul", "qr"]
