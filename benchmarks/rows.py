"""Row kernels beside a copy of their bytes and Inductor, in device time with a cold L2, on a Hopper GPU.

Usage: python benchmarks/rows.py
"""

import functools
import operator

import torch
import torch.nn.functional as F

from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.row_kernels import ROW_KERNELS

HEAD_START = 2e-3  # the graph is interpreted, which takes the host a while


def residual_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight, 1e-6)


def norm_gradients(gradient, x, weight):
    scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    normalised = x * scale
    inner = gradient.float() * weight
    of_x = (inner - normalised * (inner * normalised).mean(-1, keepdim=True)) * scale
    return of_x.to(x.dtype), (gradient * normalised).sum(0)


def softmax_gradient(gradient, weights):
    return weights * (gradient - (gradient * weights).sum(-1, keepdim=True))


def gelu_gradients(gradient, x):
    of_x = torch.ops.aten.gelu_backward(gradient, x)
    return of_x, of_x.sum(0)


CASES = {
    "residual and RMS norm": (residual_norm, torch.bfloat16, (4096, 8192), (4096, 8192), (8192,)),
    "RMS norm's gradients": (norm_gradients, torch.bfloat16, (8192, 4096), (8192, 4096), (4096,)),
    "softmax's gradient, odd rows": (softmax_gradient, torch.float32, (32768, 541), (32768, 541)),
    "a vocabulary's softmax": (lambda x: x.softmax(-1), torch.float32, (256, 128256)),
    "GELU's and its bias's gradients": (gelu_gradients, torch.float32, (8192, 2048), (8192, 2048)),
}


def times(timer, function, inputs):
    program = trace(function, inputs, present_target(inputs[0].device), updates=False, varying=False)
    ROW_KERNELS.apply(program, {})
    results = run(program, *inputs)
    torch.testing.assert_close(results, function(*inputs), rtol=2e-2, atol=2e-2)
    tensors = [*inputs, *(results if isinstance(results, tuple) else [results])]
    half = torch.ones(sum(tensor.nbytes for tensor in tensors) // 8, device="cuda")
    calls = {
        "ours": functools.partial(run, program, *inputs),
        "copy": functools.partial(operator.neg, half),
        "Inductor": functools.partial(torch.compile(function, dynamic=False), *inputs),
    }
    return timer.medians(calls)


def main():
    require_hopper()
    timer = Timer(head_start=HEAD_START)
    print(f"| {torch.cuda.get_device_name()}, us | ours | copy | Inductor |\n|---|---|---|---|")
    for name, (function, dtype, *shapes) in CASES.items():
        seconds = times(timer, function, [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes])
        print(f"| {name} | " + " | ".join(f"{1e6 * one:.1f}" for one in seconds.values()) + " |")


if __name__ == "__main__":
    main()
