"""Attention's backward pass, written out, beside `torch.compile`, in device time with a cold L2, on a Hopper GPU.

Ours is the move `attention_backward` alone. Both are replayed as CUDA graphs, which leaves the host's time out.

Usage: python benchmarks/attention_backward.py
"""

import functools
import math
from statistics import geometric_mean

import torch

from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.attention_backward import ATTENTION_BACKWARD

DEVICE = torch.device("cuda")
SIZES = ((2, 32, 1024, 128), (2, 32, 691, 128), (16, 16, 256, 64))  # batch, heads, tokens and the size of a head


def gradients(do, q, k, v, p):
    dp = (do @ v.mT).float()
    ds = (p * (dp - (p * dp).sum(-1, keepdim=True))).to(q.dtype) / math.sqrt(q.shape[-1])
    return ds @ k, ds.mT @ q, p.mT @ do


def recomputed(do, q, k, v):
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
    return gradients(do, q, k, v, scores.softmax(-1))


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def seconds(timer, function, inputs):
    program = trace(function, inputs, present_target(DEVICE), updates=False, varying=False)
    assert ATTENTION_BACKWARD.apply(program, ATTENTION_BACKWARD.options([program], strict=True)[1][0])
    torch.compiler.reset()
    calls = {
        "torch.compile": functools.partial(torch.compile(function), *inputs),
        "ours": functools.partial(run, program, *inputs),
    }
    for call in calls.values():
        for found, expected in zip(call(), function(*inputs), strict=True):
            assert (found - expected).float().norm() < 2e-2 * expected.float().norm()
    return timer.medians({name: captured(call).replay for name, call in calls.items()})


def main():
    require_hopper(DEVICE)
    timer = Timer()
    speedups = []
    for dtype in (torch.bfloat16, torch.float32):
        for sizes in SIZES:
            operands = [torch.randn(sizes, dtype=dtype, device=DEVICE) for _ in range(4)]
            saved = torch.randn(*sizes[:3], sizes[2], dtype=dtype, device=DEVICE).softmax(-1)
            forms = {"causal": (recomputed, operands)}
            if dtype != torch.float32:  # saved FP32 weights skip no tiles, and are left to the GEMM
                forms["saved"] = gradients, [*operands, saved]
            for name, (function, inputs) in forms.items():
                times = seconds(timer, function, inputs)
                speedups.append(times["torch.compile"] / times["ours"])
                print(name, dtype, sizes, *(f"{key} {time * 1e6:.0f} us" for key, time in times.items()), sep="  ")
    print(f"{geometric_mean(speedups):.2f}x torch.compile in geometric mean")


if __name__ == "__main__":
    main()
