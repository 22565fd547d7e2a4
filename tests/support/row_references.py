"""Chains of pointwise calls and reductions, as people write them, and row kernels that run on a CPU."""

import contextlib
import dataclasses
import random
import shutil
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from kernelarc.compiler.rows import rewriting
from kernelarc.kernels.rows import row_pass
from tests.support import emulation


def rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), total


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def layer_norm_gradients(gradient, x, weight):
    mean = x.float().mean(-1, keepdim=True)
    scale = (x.float().var(-1, keepdim=True, unbiased=False) + 1e-5).rsqrt()
    normalised = (x.float() - mean) * scale
    inner = gradient.float() * weight
    centred = inner - inner.mean(-1, keepdim=True) - normalised * (inner * normalised).mean(-1, keepdim=True)
    flat = gradient.flatten(0, -2).float()
    return (centred * scale).to(x.dtype), (flat * normalised.flatten(0, -2)).sum(0).to(x.dtype), flat.sum(0)


def native_gradients(gradient, x, mean, scale, weight):
    return torch.ops.aten.native_layer_norm_backward(gradient, x, x.shape[-1:], mean, scale, weight, weight, [True] * 3)


def softmax(x):
    return x.softmax(-1)


def softmax_gradient(gradient, weights, is_kept):
    gradient = torch.where(is_kept, gradient / 0.9, 0.0)
    return (gradient - (gradient * weights).sum(-1, keepdim=True)) * weights


def gate(both):
    first, second = both.chunk(2, -1)
    return F.silu(first) * second


def bias_gradient(gradient, x):
    before = gradient * torch.sigmoid(x) * (x > -0.7)
    return before, before.sum((0, 1))


def modulation_gradients(gradient, x, scale):
    return gradient * (1 + scale[:, None]), (gradient * x).sum(1), gradient.sum(1)


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 4, weight, bias))


def channel_statistics(x):
    variance, mean = torch.var_mean(x, (0, 2, 3), keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt(), mean


def normed_rotation(queries, weight, cos, sin):
    heads = F.rms_norm(queries.unflatten(-1, (-1, len(weight))), weight.shape, weight, 1e-6).transpose(1, 2)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def weighted_experts(outputs, weights, residual):
    return residual + (outputs * weights.unsqueeze(-1)).sum(1)


def instance_norm_gradients(gradient, x, weight):
    normalised = F.instance_norm(x)
    inner = gradient * weight[:, None, None]
    centred = inner - inner.mean((2, 3), keepdim=True) - normalised * (inner * normalised).mean((2, 3), keepdim=True)
    return centred, (gradient * normalised).sum((0, 2, 3)), gradient.mean((0, 2, 3))


def paired_rotation(x, cos, sin):
    even = x[..., :16:2]
    odd = x[..., 1:16:2]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return torch.cat([turned, x[..., 16:]], -1)


def written_out_softmax(x):
    powers = (x - x.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True)


def random_chain(seed):
    """Returns a function of two tensors, and their shape. It mixes views, broadcasts and reductions."""
    shape = random.Random(seed).choices([2, 3, 4, 9, 12, 16, 40], k=3)

    def chain(x, y):
        chance = random.Random(seed)
        values = [x, y]
        for _ in range(8):
            latest = values[-1]
            other = chance.choice([one for one in values if one.shape == latest.shape])
            axis = chance.randrange(latest.ndim)
            steps = [
                lambda a, b, _: a * b.tanh(),
                lambda a, b, _: torch.where(a > 0.5, b, a + 1),
                lambda a, b, axis: a - b.mean(axis, keepdim=True),
                lambda a, b, axis: a + b.amax(axis, keepdim=True),
                lambda a, b, axis: a * b.select(axis, 1).unsqueeze(axis).cos(),
                lambda a, _, axis: a.softmax(axis),
                lambda a, _, axis: a.transpose(0, axis) + 1,
                lambda a, _, axis: a.reshape(a.shape[axis], -1).abs(),
                lambda a, b, axis: torch.cat([a.narrow(axis, 1, a.shape[axis] - 1), -b.narrow(axis, 0, 1)], axis),
            ]
            values.append(chance.choice(steps)(latest, other, axis))
        return values[-1], chance.choice(values[2:]) * 2, chance.choice(values).sum(chance.randrange(2))

    return chain, shape


class _Emulated(emulation.EmulatedKernel):
    def __call__(self, grid, block, job, shared=0, cluster=1, early=False):
        super().__call__(grid, block, job, cluster=cluster)


@contextlib.contextmanager
def emulated(folder):
    """Within it, row kernels run on a CPU, which has two multiprocessors."""
    shutil.copytree(Path(row_pass.__file__).parent, folder, dirs_exist_ok=True)
    shutil.copy(Path(emulation.__file__).with_name("emulator") / "rows.h", folder / "instructions.cuh")

    def kernel(source, name, **macros):
        (folder / "generated.cu").write_text(source.text)
        return _Emulated(folder / "generated.cu", name, "-O0", SHARED_BYTES=32 << 10, **macros)

    with (
        mock.patch.multiple(row_pass, Kernel=kernel, multiprocessors=lambda _: 2),
        mock.patch.object(rewriting, "RUN", dataclasses.replace(rewriting.RUN, needs_gpu=False)),
    ):
        yield
