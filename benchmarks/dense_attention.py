"""Dense attention beside FlexAttention and `scaled_dot_product_attention`, in device time with a cold L2.

Each row is written out as a model would write it. Ours is the move `scored_attention` alone, and FlexAttention is that
move with `kernel=flex`. SDPA gets the same scores through a mask that is made beforehand, and has no soft cap.
All are replayed as CUDA graphs. Errors are relative, against FP64.

Usage: python benchmarks/dense_attention.py
"""

import functools

import torch
import torch.nn.functional as F

from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.any_scores import SCORED_ATTENTION

DEVICE = torch.device("cuda")
WINDOW = 512
FARTHEST = 128  # relative position that has a bias of its own
CAP = 30


def lags(scores):
    positions = torch.arange(scores.shape[-1], device=scores.device)
    return positions[None, :] - positions[:, None]


def plain(scores, given):
    return scores


def bias(scores, given):
    return scores + given


def alibi(scores, slopes):
    return scores - slopes[:, None, None].abs() * lags(scores).abs()


def relative(scores, table):
    return scores + table[:, lags(scores).clamp(-FARTHEST, FARTHEST) + FARTHEST]


def capped(scores, given):
    return torch.tanh(scores / CAP) * CAP


def window(scores, given):
    return scores.masked_fill((lags(scores) > 0) | (lags(scores) <= -WINDOW), -torch.inf)


CASES = [  # with batch, heads, length and head size; and the shape of what the scores take
    (plain, torch.float32, (4, 16, 1024, 64), [1]),
    (bias, torch.bfloat16, (2, 16, 2048, 64), [16, 2048, 2048]),
    (alibi, torch.bfloat16, (1, 16, 2048, 128), [16]),
    (relative, torch.bfloat16, (1, 16, 2048, 64), [16, 2 * FARTHEST + 1]),
    (capped, torch.bfloat16, (1, 16, 2048, 128), [1]),
    (window, torch.bfloat16, (1, 16, 2048, 128), [1]),
]


def written_out(modified, q, k, v, given):
    return modified(q @ k.mT * q.shape[3] ** -0.5, given).softmax(-1) @ v


def rewritten(function, inputs, **knobs):
    program = trace(function, inputs, present_target(DEVICE), updates=False, varying=False)
    assert SCORED_ATTENTION.apply(program, SCORED_ATTENTION.options([program], strict=True)[1][0] | knobs)
    return functools.partial(run, program, *inputs)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def measure(timer, modified, dtype, shape, given_shape):
    inputs = [torch.randn(own, device=DEVICE, dtype=dtype) for own in (shape, shape, shape, given_shape)]
    q, k, v, given = inputs
    function = functools.partial(written_out, modified)
    calls = {"ours": rewritten(function, inputs), "FlexAttention": rewritten(function, inputs, kernel="flex")}
    if modified is not capped:
        mask = None if modified is plain else modified(q.new_zeros(1, 1, shape[2], shape[2]), given).contiguous()
        calls["SDPA"] = functools.partial(F.scaled_dot_product_attention, q, k, v, mask)
    expected = function(q[:1].double(), k[:1].double(), v[:1].double(), given.double())
    errors = {name: ((call()[:1] - expected).norm() / expected.norm()).item() for name, call in calls.items()}
    return timer.medians({name: captured(call) for name, call in calls.items()}, rounds=21), errors


@torch.no_grad()
def main():
    require_hopper(DEVICE)
    torch.manual_seed(0)
    timer = Timer()
    for modified, dtype, shape, given_shape in CASES:
        times, errors = measure(timer, modified, dtype, shape, given_shape)
        print(f"{modified.__name__}, {dtype}, {' x '.join(map(str, shape))}")
        for name, time in times.items():
            print(f"  {name:14}{time * 1e6:7.1f} us  {time / times['ours']:.2f}x ours  error {errors[name]:.1e}")


if __name__ == "__main__":
    main()
