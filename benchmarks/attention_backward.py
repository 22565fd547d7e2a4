"""Attention's backward pass, written out, beside `torch.compile`, in device time with a cold L2, on a Hopper GPU.

Ours is the move `attention_backward` alone: its default, its sweeps, and the member that reads each [queries, keys]
element once. Each is replayed as a CUDA graph, which leaves the host's time out.

Usage: python benchmarks/attention_backward.py [--tokens 1024]
"""

import argparse
import functools
import math

import torch

from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.attention_backward import ATTENTION_BACKWARD

DEVICE = torch.device("cuda")
HEADS = 32
HEAD_SIZE = 128
ROUNDS = 21


def saved(do, q, k, v, p):
    dp = (do @ v.mT).float()
    ds = (p * (dp - (p * dp).sum(-1, keepdim=True))).to(q.dtype) / math.sqrt(q.shape[-1])
    return ds @ k, ds.mT @ q, p.mT @ do


def recomputed(do, q, k, v):
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
    return saved(do, q, k, v, scores.softmax(-1))


def cast_up(*inputs):
    return [result.bfloat16() for result in saved(*(one.float() for one in inputs))]


def biased(do, q, k, v, bias):
    return saved(do, q, k, v, (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1))


def rewritten(function, inputs, kernel):
    program = trace(function, inputs, present_target(DEVICE), updates=False, varying=False)
    assert ATTENTION_BACKWARD.apply(
        program, ATTENTION_BACKWARD.options([program], strict=True)[1][0] | {"kernel": kernel}
    )
    return functools.partial(run, program)


def checked_graph(contender, function, inputs):
    for found, expected in zip(contender(*inputs), function(*inputs), strict=True):
        assert (found - expected).float().norm() < 2e-2 * expected.float().norm()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        contender(*inputs)
    return graph


def report(function, inputs):
    contenders = {"torch.compile": torch.compile(function)}
    contenders |= {kernel: rewritten(function, inputs, kernel) for kernel in ("auto", "sweeps", "one_pass")}
    replays = {name: checked_graph(contender, function, inputs).replay for name, contender in contenders.items()}
    times = Timer().medians(replays, ROUNDS)
    for name, seconds in times.items():
        print(f"{function.__name__:12}{name:18}{seconds * 1e6:8.0f} us{times['torch.compile'] / seconds:8.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    tokens = parser.parse_args().tokens
    require_hopper(DEVICE)
    draw = functools.partial(torch.randn, 1, HEADS, tokens, dtype=torch.bfloat16, device=DEVICE)
    operands = [draw(HEAD_SIZE) for _ in range(4)]
    weights = draw(tokens).softmax(-1)
    report(saved, [*operands, weights])
    report(cast_up, [*operands, weights])
    report(biased, [*operands, draw(tokens)])
    report(recomputed, operands)


if __name__ == "__main__":
    main()
