"""`ops.ragged_attention` beside dense cuDNN attention on equal work, in device time with a cold L2.

Usage: python benchmarks/ragged.py
"""

import functools
import statistics
import sys

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelarc import ops
from kernelarc.bench.products import Timer

BATCHES = ((64, 128), (16, 512), (4, 2048), (1, 8192))  # sequences, and the length of each
LAYERS = {"decoder": (32, 4, 128, True), "vision": (16, 16, 80, False), "audio": (20, 20, 64, False)}


def dense(q, k, v, sequences, causal):
    batches = [rows.unflatten(0, (sequences, -1)).transpose(1, 2) for rows in (q, k, v)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(*batches, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def main():
    if not torch.cuda.is_available():
        sys.exit("it needs a GPU")
    timer = Timer(head_start=2e-3)
    speedups = []
    print("| layer | batch | ours, us | cuDNN, us | speed-up |\n|---|---|---|---|---|")
    for name, (heads, kv_heads, size, causal) in LAYERS.items():
        for sequences, length in BATCHES:
            q = torch.randn(sequences * length, heads, size, device="cuda", dtype=torch.bfloat16)
            k, v = torch.randn(2, sequences * length, kv_heads, size, device="cuda", dtype=torch.bfloat16)
            offsets = torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * length
            calls = {
                "ours": functools.partial(ops.ragged_attention, q, k, v, offsets, causal=causal),
                "cuDNN": functools.partial(dense, q, k, v, sequences, causal),
            }
            torch.testing.assert_close(calls["ours"]()[0], calls["cuDNN"]().flatten(0, 1), atol=0.03, rtol=0.02)
            times = timer.medians(calls, 9)
            speedups.append(times["cuDNN"] / times["ours"])
            row = f"{times['ours'] * 1e6:.1f} | {times['cuDNN'] * 1e6:.1f} | {speedups[-1]:.2f}x"
            print(f"| {name} | {sequences} x {length} | {row} |", flush=True)
    print(f"\n{statistics.geometric_mean(speedups):.2f}x in geometric mean, and at least {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
