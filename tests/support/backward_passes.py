"""Attention's backward pass in the ways that people write it. Each case is a function and its arguments."""

import contextlib
import dataclasses
import functools
import math

import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel
from kernelarc.device.target import described_target, present_target
from kernelarc.families.attention_backward import ATTENTION_BACKWARD
from tests.support.exchanges import exchanging

LIMITS = {torch.bfloat16: 1e-2, torch.float16: 1e-3, torch.float32: 1.5e-6}


def _heads(x, group):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, group, length, size).reshape(batch, heads * group, length, size)


def _summed(x, group):
    return x.unflatten(1, (-1, group)).sum(2)


def saved(do, q, k, v, p):
    group = q.shape[1] // k.shape[1]
    dv = _summed(p.mT @ do, group)
    dp = (do @ _heads(v, group).mT).float()
    ds = (p.float() * (dp - (dp * p.float()).sum(-1, keepdim=True))).to(q.dtype) * 0.25
    return ds @ _heads(k, group), _summed(ds.mT @ q, group), dv


def dropped_in_fp32(do, v, p, dropped, keep):
    """The gradient of the scores is a result."""
    group = do.shape[1] // v.shape[1]
    wide = do.float()
    dp = wide @ v.repeat_interleave(group, 1).float().transpose(2, 3) * keep / 0.9
    weighted = dp * p.float()
    ds = weighted - p.float() * weighted.sum(3).unsqueeze(3)
    return ds.to(p.dtype), _summed(dropped.float().transpose(2, 3) @ wide, group).to(v.dtype)


def capped_and_causal(do, q, k, v):
    """It recomputes the output too."""
    group = q.shape[1] // k.shape[1]
    k = _heads(k, group)
    v = _heads(v, group)
    capped = torch.tanh(q @ k.mT * 0.2 / 3)
    future = torch.ones(capped.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    p = (capped * 3).masked_fill(future, -math.inf).softmax(-1, dtype=torch.float32)
    out = p.to(v.dtype) @ v
    dp = do @ v.mT
    ds = (p * (dp - (p * dp).sum(-1, keepdim=True)) * (1 - capped.pow(2))).to(q.dtype)
    return out, ds @ k * 0.2, _summed(ds.mT @ q, group) * 0.2, _summed(p.to(v.dtype).mT @ do, group)


def biased_einsum(do, q, k, v, bias):
    """The mean comes from the output, and the bias gets a gradient."""
    scores = torch.einsum("bhid,bhjd->bhij", q / math.sqrt(q.shape[-1]), k) + bias
    p = scores.softmax(-1)
    mean = (do * torch.einsum("bhij,bhjd->bhid", p, v)).sum(-1)
    ds = p * (torch.einsum("bhid,bhjd->bhij", do, v) - mean[..., None])
    return torch.einsum("bhij,bhid->bhjd", ds, q), torch.einsum("bhij,bhid->bhjd", p, do), ds.sum(0)


def as_autograd_writes_it(do, q, k, v, p, keep):
    flat = functools.partial(torch.flatten, end_dim=1)
    dp = torch.bmm(flat(do), flat(v).transpose(1, 2)).view(p.shape)
    dp = torch.ops.aten.native_dropout_backward(dp, keep, 1.25)
    ds = flat(torch.ops.aten._softmax_backward_data(dp, p, -1, p.dtype) / 4)
    return torch.bmm(ds, flat(k)), torch.bmm(flat(q).transpose(1, 2), ds)


def windowed_in_fp32(do, q, k, v):
    do, q, k, v = (one.float() for one in (do, q, k, v))
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    p = (q @ k.mT / 4 + torch.where(distance.abs() <= 60, 0.0, -math.inf)).softmax(-1)
    dp = do @ v.mT
    ds = p * (dp - torch.einsum("bhij,bhij->bhi", p, dp)[..., None])
    return ds @ k, ds.mT @ q, p.mT @ do


def in_place(do, q, k, v, p, keep):
    """Its heads come after its tokens."""
    do, q, k, v = (one.transpose(1, 2) for one in (do, q, k, v))
    dp = torch.einsum("bqhd,bkhd->bhqk", do, v)
    dp = torch.where(keep, dp / 0.9, torch.zeros_like(dp))
    dp -= (dp * p).sum(-1, keepdim=True)
    dp.mul_(p).masked_fill_(~keep[:, :1], 0)
    dropped = p * keep.to(p.dtype) / 0.9
    return torch.einsum("bhqk,bkhd->bqhd", dp, k), torch.einsum("bhqk,bqhd->bkhd", dropped, do)


def cast_up(do, q, k, v, p, keep):
    """It computes in FP32, and casts its results back."""
    dtype = q.dtype
    do, q, k, v, p = (one.float() for one in (do, q, k, v, p))
    dp = do @ v.mT * keep / 0.9
    ds = p * (dp - (dp * p).sum(-1, keepdim=True)) / 4
    return (ds @ k).to(dtype), (ds.mT @ q).to(dtype), ((p * keep / 0.9).mT @ do).to(dtype)


def with_a_wide_gradient(do, q, k, v, p, keep):
    """The output's gradient has all of FP32's bits."""
    return cast_up(do.float() / 3, q, k, v, p, keep)


def masked_with_dropout(do, q, k, v, bias, keep):
    """It recomputes the softmax, and both of its masks are inputs."""
    p = (q @ k.mT / 4 + bias).softmax(-1, dtype=torch.float32)
    dp = (do @ v.mT * keep / 0.9).float()
    ds = (p * (dp - (dp * p).sum(-1, keepdim=True))).to(q.dtype) / 4
    return ds @ k, ds.mT @ q, (p.to(v.dtype) * keep / 0.9).mT @ do


def biased_with_the_output(do, q, k, v, bias):
    """It recomputes the softmax in FP32, and the output too."""
    p = ((q @ k.mT).float() / 4 + bias).softmax(-1)
    dp = do @ v.mT
    ds = p * (dp - (dp * p).sum(-1, keepdim=True))
    narrow = ds.to(q.dtype)
    return p.to(v.dtype) @ v, narrow @ k, narrow.mT @ q, p.to(v.dtype).mT @ do


def causal(do, q, k, v):
    """As libraries have it."""
    group = q.shape[1] // k.shape[1]
    k = _heads(k, group)
    v = _heads(v, group)
    mask = torch.full((q.shape[2], k.shape[2]), -math.inf, dtype=q.dtype, device=q.device).triu(1)
    p = (q @ k.mT / 8 + mask).softmax(-1, dtype=torch.float32).to(q.dtype)
    weighted = (do @ v.mT).float() * p
    ds = (weighted - p * weighted.sum(-1, keepdim=True)).to(q.dtype)
    return p @ v, ds @ k / 8, _summed((ds / 8).mT @ q, group), (do.mT @ p).mT


CASES = {
    "causal": (causal, "do q k v"),
    "saved": (saved, "do q k v p"),
    "dropped_in_fp32": (dropped_in_fp32, "do v p dropped keep"),
    "capped_and_causal": (capped_and_causal, "do q k v"),
    "biased_einsum": (biased_einsum, "do q all_k all_v bias"),
    "as_autograd_writes_it": (as_autograd_writes_it, "do q all_k all_v p keep"),
    "windowed_in_fp32": (windowed_in_fp32, "do q all_k all_v"),
    "cast_up": (cast_up, "do q all_k all_v p keep"),
    "masked_with_dropout": (masked_with_dropout, "do q all_k all_v bias keep"),
    "biased_with_the_output": (biased_with_the_output, "do q all_k all_v bias"),
    "with_a_wide_gradient": (with_a_wide_gradient, "do q all_k all_v p keep"),
    "in_place": (in_place, "do q all_k all_v p keep"),
}


def case(name, dtype, sizes, device="cpu"):
    """The saved weights are neither a softmax nor causal."""
    function, parameters = CASES[name]
    batch, heads, group, queries, keys, size = sizes
    generator = torch.Generator(device).manual_seed(0)

    def draw(parameter):
        normal = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
        if parameter in ("do", "q"):
            return normal(batch, queries, heads, size).transpose(1, 2)
        if parameter in ("k", "v", "all_k", "all_v"):
            return normal(batch, heads if "all" in parameter else heads // group, keys, size)
        if parameter == "bias":
            return normal(heads, queries, keys)
        weights = normal(batch, heads, queries, keys)
        return weights > -1 if parameter == "keep" else weights / math.sqrt(keys)

    return function, [draw(parameter) for parameter in parameters.split()]


def rewritten(function, arguments, **knobs):
    """Returns its program after the move, or None if that leaves it alone."""
    device = arguments[0].device
    target = present_target(device) if device.type == "cuda" else described_target(90)
    program = trace(function, arguments, target, updates=False, varying=False)
    usual = ATTENTION_BACKWARD.options([program], strict=True)[1][0] | {"kernel": "sweeps"}
    return program if ATTENTION_BACKWARD.apply(program, usual | knobs) else None


def launched(program, arguments):
    """Runs its kernels even without a GPU, where a graph would run their definitions."""
    program = program.copy()
    for node in program.nodes:
        if isinstance(node.target, Kernel):
            node.target = dataclasses.replace(node.target, needs_gpu=False)
    with contextlib.nullcontext() if arguments[0].is_cuda else exchanging():
        return run(program, *arguments)


def kernels(program):
    return [node.target.name for node in program.nodes if isinstance(node.target, Kernel)]


def assert_close(found, expected):
    for mine, wanted in zip(found, expected, strict=True):
        assert (mine.shape, mine.dtype) == (wanted.shape, wanted.dtype)
        assert (mine.double() - wanted.double()).norm() <= LIMITS[wanted.dtype] * wanted.double().norm()
