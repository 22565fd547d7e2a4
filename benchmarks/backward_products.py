"""The products of a backward pass beside `torch.compile`, in device time with a cold L2, on a Hopper GPU.

Usage: python benchmarks/backward_products.py
"""

import functools

import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.hopper_backward import HOPPER_BACKWARD

DEVICE = torch.device("cuda", 0)
ROUNDS = 9
HEAD_START = 4e-3  # the graph is interpreted, which takes the host a while
ROWS = 8192
aten = torch.ops.aten


def swiglu(gradient, down, gate, up):
    of_hidden = gradient @ down
    return aten.silu_backward(of_hidden * up, gate), of_hidden * F.silu(gate)


def gelu(gradient, down, x):
    of_x = aten.gelu_backward(gradient @ down, x, approximate="tanh")
    return of_x, of_x.sum(0)


def projections(of_q, of_k, of_v, q, k, v):
    return of_q @ q + of_k @ k + of_v @ v


def weight_under_autocast(x, gradient):
    return (x.T @ gradient).float()


def plain_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


PRODUCTS = {
    "SwiGLU's gradients": (swiglu, (ROWS, 2048), (2048, 8192), (ROWS, 8192), (ROWS, 8192)),
    "GELU's and its bias's gradients": (gelu, (ROWS, 768), (768, 3072), (ROWS, 3072)),
    "the input of Q, K and V": (projections, (ROWS, 2048), *[(ROWS, 512)] * 2, (2048, 2048), *[(512, 2048)] * 2),
    "a weight's gradient in FP32": (weight_under_autocast, (ROWS, 768), (ROWS, 3072)),
}
LOSSES = [(768, 50257), (2048, 128256)]  # widths and classes


def drawn(shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) * (1 if shape[0] == ROWS else 0.02)


def gradients(loss, hidden, weight, labels):
    return torch.autograd.grad(loss(hidden, weight, labels), (hidden, weight))


def report(timer, name, ours, compiled, inputs):
    calls = {"ours": functools.partial(ours, *inputs), "compiled": functools.partial(compiled, *inputs)}
    seconds = timer.medians(calls, ROUNDS)
    times = "   ".join(f"{label} {one * 1e6:8.1f} us" for label, one in seconds.items())
    print(f"{name:34} {times}   {seconds['compiled'] / seconds['ours']:.2f}x", flush=True)


def main():
    require_hopper(DEVICE)
    timer = Timer(head_start=HEAD_START)
    for name, (function, *shapes) in PRODUCTS.items():
        inputs = list(map(drawn, shapes))
        program = trace(function, inputs, present_target(DEVICE), updates=False, varying=False)
        assert HOPPER_BACKWARD.apply(program, {"tile": 0})
        report(timer, name, functools.partial(run, program), torch.compile(function), inputs)
    for width, classes in LOSSES:
        leaves = [drawn((rows, width)).requires_grad_() for rows in (ROWS, classes)]
        labels = torch.randint(classes, (ROWS,), device=DEVICE)
        losses = (torch.compile(loss, dynamic=False) for loss in (ops.linear_cross_entropy, plain_loss))
        ours, compiled = (functools.partial(gradients, loss) for loss in losses)
        report(timer, f"the loss over {classes} classes", ours, compiled, [*leaves, labels])


if __name__ == "__main__":
    main()
