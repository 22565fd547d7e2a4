"""KernelArc's kernels as plain PyTorch functions. What a kernel does not cover goes to PyTorch."""

from kernelarc.ops.attention import nvfp4_attention, paged_prefill
from kernelarc.ops.experts import moe, moe_backward
from kernelarc.ops.factorisations import geqrf, qr
from kernelarc.ops.flash import flash_attention
from kernelarc.ops.latent import latent_attention
from kernelarc.ops.losses import linear_cross_entropy
from kernelarc.ops.products import matmul, matmul_fp32
from kernelarc.ops.quantised import fp4_matmul, fp8_matmul, quantise_fp4, quantise_fp8
from kernelarc.ops.ragged import ragged_attention
from kernelarc.ops.scans import gated_delta_rule, linear_scan, ssd_scan

__all__ = [
    "flash_attention",
    "fp4_matmul",
    "fp8_matmul",
    "gated_delta_rule",
    "geqrf",
    "latent_attention",
    "linear_cross_entropy",
    "linear_scan",
    "matmul",
    "matmul_fp32",
    "moe",
    "moe_backward",
    "nvfp4_attention",
    "paged_prefill",
    "qr",
    "quantise_fp4",
    "quantise_fp8",
    "ragged_attention",
    "ssd_scan",
]
