"""KernelArc's kernels as plain PyTorch functions. What a kernel does not cover goes to PyTorch."""

from kernelarc.ops.attention import nvfp4_attention, paged_prefill
from kernelarc.ops.experts import moe, moe_backward
from kernelarc.ops.factorisations import geqrf, qr
from kernelarc.ops.products import matmul, matmul_fp32
from kernelarc.ops.quantised import fp4_matmul, fp8_matmul, quantise_fp4, quantise_fp8

__all__ = [
    "fp4_matmul",
    "fp8_matmul",
    "geqrf",
    "matmul",
    "matmul_fp32",
    "moe",
    "moe_backward",
    "nvfp4_attention",
    "paged_prefill",
    "qr",
    "quantise_fp4",
    "quantise_fp8",
]
