"""FP8 and NVFP4 products beside the library's, in device time with a cold L2, on a Hopper GPU.

FP8 has a scale for each 1 x 128 of the activations and each 128 x 128 of the weights, and both are quantised already.
"Tuned" is the fastest of the tilings that a search would try. NVFP4 includes quantising the activations, and its
baseline is cuBLAS's BF16 product of the same size.

Usage: python benchmarks/quantised.py
"""

import functools
from statistics import geometric_mean

import torch

from kernelarc import ops
from kernelarc.bench.products import Timer, require_hopper
from kernelarc.kernels.gemm.tilings import Form
from kernelarc.kernels.quantised import scaled_gemm, scaled_hopper

SHAPES = ((4096, 4096, 7168), (2048, 13952, 2560), (128, 7168, 2048))  # M, N and K
BLOCK = (128, 128)
TILINGS = 6
HEAD_START = 2e-3  # so that the host has queued all five launches of the FP4 product


def error_of(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def fp8_times(timer, x, weight):
    a = ops.quantise_fp8(x)
    b = ops.quantise_fp8(weight, BLOCK)
    by_columns = a.scales.T.contiguous().T  # as the library wants them

    def library():
        return torch._scaled_mm(a.numbers, b.numbers.T, by_columns, b.scales.T, out_dtype=x.dtype)

    def with_tiling(tiling):
        return scaled_gemm.matmul(a.numbers, b.numbers, a.scales, b.scales, BLOCK, x.dtype, tiling=tiling)

    tilings = scaled_hopper.ranked(Form(x.dtype, scaled=1), len(x), *weight.shape)[:TILINGS]
    calls = {
        "_scaled_mm": library,
        "fp8_matmul": functools.partial(ops.fp8_matmul, a, b),
        "tuned": functools.partial(with_tiling, timer.fastest(tilings, with_tiling)),
    }
    for name, call in calls.items():
        assert error_of(call(), library()) < 5e-3, name
    return timer.medians(calls)


def nvfp4_times(timer, x, weight):
    b = ops.quantise_fp4(weight)
    calls = {"BF16": lambda: x @ weight.T, "fp4_matmul": lambda: ops.fp4_matmul(ops.quantise_fp4(x), b)}
    assert error_of(calls["fp4_matmul"](), calls["BF16"]()) < 0.2  # four bits leave about 13%
    return timer.medians(calls)


def main():
    require_hopper(torch.device("cuda"))
    torch.manual_seed(0)
    timer = Timer(head_start=HEAD_START)
    rows = []
    for m, n, k in SHAPES:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
        times = fp8_times(timer, x, weight) | nvfp4_times(timer, x, weight)
        rows.append(times)
        listed = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in times.items())
        print(f"{m} x {n} x {k}, in us: {listed}; tuned, {2e-12 * m * n * k / times['tuned']:.0f} TFLOP/s")
    for ours, baseline in (("fp8_matmul", "_scaled_mm"), ("tuned", "_scaled_mm"), ("fp4_matmul", "BF16")):
        print(f"{ours}: {geometric_mean(times[baseline] / times[ours] for times in rows):.2f}x {baseline}")
    print(f"{torch.cuda.get_device_name()}, by {timer.name}")


if __name__ == "__main__":
    main()
