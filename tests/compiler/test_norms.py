import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import returned_nodes
from kernelarc.compiler.patterns.norms import norm_ending_at
from kernelarc.device.target import described_target
from kernelarc.kernels.norms import Norm, normalised


def unit(x, epsilon=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def layer_norm_by_hand(x, w, b):
    mean = x.float().mean(-1, keepdim=True)
    variance = ((x.float() - mean) ** 2).mean(-1, keepdim=True)
    return ((x.float() - mean) / torch.sqrt(variance + 1e-5) * w + b).to(x.dtype)


def layer_norm_with_var(x, w, b):
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(wide.var(-1, keepdim=True, unbiased=False) + 1e-5)).to(x.dtype) * w + b


NORMS = {
    "rounded first": (lambda x, w, b: w * unit(x.float()).to(x.dtype), Norm(1e-5, rounds_first=True)),
    "one plus the weight": (lambda x, w, b: (unit(x.float()) * (1 + w.float())).type_as(x), Norm(1e-5, offset=1)),
    "promoted": (lambda x, w, b: (w * unit(x.float(), 1e-6)).to(x.dtype), Norm(1e-6)),
    "bare": (lambda x, w, b: (x / (x.float().square().mean(2, True) + 0.5).sqrt()).to(x.dtype), Norm(0.5)),
    "rms_norm": (lambda x, w, b: F.rms_norm(x, (64,), w, 1e-5), Norm(1e-5)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (64,), w, b), Norm(1e-5, is_centred=True)),
    "wide layer_norm": (lambda x, w, b: F.layer_norm(x.float(), (64,)).to(x.dtype), Norm(1e-5, is_centred=True)),
    "by hand": (layer_norm_by_hand, Norm(1e-5, is_centred=True)),
    "with var": (layer_norm_with_var, Norm(1e-5, is_centred=True, rounds_first=True)),
}
LOOK_ALIKES = {
    "statistics in 16 bits": lambda x, w, b: w * unit(x),
    "another axis": lambda x, w, b: (x * torch.rsqrt(x.float().pow(2).mean(1, True) + 1e-5)).to(x.dtype),
    "another tensor's": lambda x, w, b: (x * torch.rsqrt((x + b).float().pow(2).mean(-1, True) + 1e-5)).to(x.dtype),
    "a sum": lambda x, w, b: (x * torch.rsqrt(x.float().pow(2).sum(-1, True) + 1e-5)).to(x.dtype),
    "upside down": lambda x, w, b: ((x.float().pow(2).mean(-1, True) + 1e-5).sqrt() / x).to(x.dtype),
    "the bias first": lambda x, w, b: ((unit(x.float()) + b) * w).to(x.dtype),
    "two weights": lambda x, w, b: (unit(x.float()) * b).to(x.dtype) * w,
    "rounded between": lambda x, w, b: (unit(x.float()) * w).to(x.dtype) + b,
    "two axes": lambda x, w, b: F.layer_norm(x, (3, 64)),
    "another dtype": lambda x, w, b: unit(x.float()).half(),
}


def operands():
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.bfloat16) + 1 for shape in ((2, 3, 64), (64,), (64,))]


def found_in(function):
    program = trace(function, operands(), described_target(90), updates=False, varying=False)
    return norm_ending_at(returned_nodes(program.output)[0]), dict(zip(program.nodes, operands(), strict=False))


@pytest.mark.parametrize(("function", "norm"), NORMS.values(), ids=NORMS)
def test_a_norm_is_found_with_its_roundings(function, norm):
    found, inputs = found_in(function)
    assert found.norm == norm
    result = normalised(inputs[found.source], found.norm, *map(inputs.get, found.vectors))
    assert (result != function(*operands())).float().mean() < 0.01


@pytest.mark.parametrize("function", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_no_norm(function):
    assert found_in(function)[0] is None
