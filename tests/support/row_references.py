"""Chains of pointwise calls and reductions, as people write them, and row kernels that run on a CPU."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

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


class _Emulated(emulation.EmulatedKernel):
    def __call__(self, grid, block, job, shared, cluster=1, early=False):
        super().__call__(grid, block, job, cluster=cluster)


@contextlib.contextmanager
def emulated(folder):
    """Within it, `row_pass.run` takes tensors on the CPU, which has two multiprocessors."""
    shutil.copytree(Path(row_pass.__file__).parent, folder, dirs_exist_ok=True)
    shutil.copy(Path(emulation.__file__).with_name("emulator") / "rows.h", folder / "instructions.cuh")

    def kernel(source, name, **macros):
        (folder / "generated.cu").write_text(source.text)
        return _Emulated(folder / "generated.cu", name, "-O0", SHARED_BYTES=48 << 10, **macros)

    with (
        mock.patch.multiple(row_pass, Kernel=kernel, multiprocessors=lambda _: 2),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield
