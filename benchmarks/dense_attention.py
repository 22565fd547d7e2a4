"""Dense attention under `backend="kernelarc"` beside `scaled_dot_product_attention`, in device time with a cold L2.

Each row is written out as a model would write it. The library gets the same scores through its mask, which is made
beforehand. Errors are relative, against FP64.

Usage: python benchmarks/dense_attention.py
"""

import functools

import torch
import torch.nn.functional as F

from kernelarc.bench.products import Timer, require_hopper

HEAD_START = 2e-3
WINDOW = 512


def lags(q):
    positions = torch.arange(q.shape[2], device=q.device)
    return positions[None, :] - positions[:, None]


def nothing(q, given):
    return None


def as_given(q, given):
    return given


def window(q, given):
    return torch.where((lags(q) <= 0) & (lags(q) > -WINDOW), 0.0, -torch.inf).to(q.dtype)


def alibi(q, given):
    slopes = torch.exp2(-torch.arange(1, q.shape[1] + 1, device=q.device) * (8 / q.shape[1]))
    return (slopes[:, None, None] * -lags(q).abs()).to(q.dtype)


CASES = [  # batch, heads, length and head size
    (torch.float32, (4, 16, 1024, 64), nothing),
    (torch.float32, (1, 16, 2048, 128), as_given),
    (torch.bfloat16, (1, 16, 4096, 128), as_given),
    (torch.bfloat16, (1, 16, 4096, 128), window),
    (torch.bfloat16, (1, 16, 2048, 64), alibi),
]


def written_out(bias_of, q, k, v, given):
    scores = q @ k.mT * q.shape[3] ** -0.5
    bias = bias_of(q, given)
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def measure(timer, dtype, shape, bias_of):
    q, k, v = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(3))
    causal = q.new_full((1, 1, shape[2], shape[2]), torch.finfo(dtype).min).triu(1)
    bias = bias_of(q, causal)
    mask = None if bias is None else bias.expand(*shape[:3], -1)
    compiled = torch.compile(lambda *inputs: written_out(bias_of, *inputs), backend="kernelarc", dynamic=False)
    calls = {
        "SDPA": functools.partial(F.scaled_dot_product_attention, q, k, v, mask),
        "ours": functools.partial(compiled, q, k, v, causal),
    }
    expected = written_out(as_given, *(x[:1, :1].double() for x in (q, k, v)), None if mask is None else mask[:1, :1])
    errors = {name: ((call()[:1, :1] - expected).norm() / expected.norm()).item() for name, call in calls.items()}
    return timer.medians(calls), errors


@torch.no_grad()
def main():
    require_hopper(torch.device("cuda"))
    torch.manual_seed(0)
    timer = Timer(head_start=HEAD_START)
    for dtype, shape, bias_of in CASES:
        times, errors = measure(timer, dtype, shape, bias_of)
        listed = ", ".join(f"{name} {times[name] * 1e6:.1f} us (error {errors[name]:.1e})" for name in times)
        speed_up = times["SDPA"] / times["ours"]
        print(f"{' x '.join(map(str, shape))}, {dtype}, {bias_of.__name__}: {listed}; {speed_up:.2f}x", flush=True)


if __name__ == "__main__":
    main()
