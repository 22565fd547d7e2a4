"""The kernels that are built ahead are those that the launches then ask for."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.fx.node import map_arg

from kernelarc.agents.pipeline import apply_recipe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import value
from kernelarc.device.target import described_target
from kernelarc.families import builds
from kernelarc.families.fp32_convolution import DIRECT, HALO
from kernelarc.families.hopper_convolution import DENSE, DEPTHWISE
from kernelarc.kernels.convolution import dense, depthwise
from kernelarc.kernels.convolution.fp32 import launch

MULTIPROCESSORS = 4


def network(x, patches, w, d, grouped, u):
    x = F.conv2d(x, patches, u, stride=4)
    for _ in range(2):
        x = F.batch_norm(F.conv2d(x, w, padding=1), u, u, u, u).relu() + x
    x = F.silu(F.conv2d(F.conv2d(x, grouped, groups=2), d, u, stride=2, groups=32))
    return F.layer_norm(F.conv2d(x, d, groups=32).permute(0, 2, 3, 1), [32], u, u)


@pytest.fixture
def built(monkeypatch):
    """The options of each kernel that is made, in their order, which is part of its key on disk."""
    made = []

    def kernel(path, *options, **macros):
        made.append(repr([path.name, options, macros]))
        return lambda *args, **kwargs: None

    for module, name in ((dense, "kernel"), (depthwise, "kernel"), (launch, "halo_kernel"), (launch, "direct_kernel")):
        monkeypatch.setattr(module, "Kernel", kernel)
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
        monkeypatch.setattr(module, "has_hopper", lambda tensor: True)
    monkeypatch.setattr(launch, "tf32_map", lambda *args: b"")
    for name in ("_matrix_map", "_window_map", "_weight_map"):
        monkeypatch.setattr(dense, name, lambda *args: b"")
    for module in (dense, launch):
        monkeypatch.setattr(module, "multiprocessors", lambda device: MULTIPROCESSORS)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return made


@pytest.mark.parametrize(
    ("samples", "dtype", "kernels"), [(1, torch.float16, 6), (16, torch.float16, 6), (16, torch.float32, 5)]
)
def test_each_convolution_kernel_is_built_ahead_once(samples, dtype, kernels, built):
    shapes = [(samples, 3, 48, 48), (32, 3, 4, 4), (32, 32, 3, 3), (32, 1, 3, 3), (32, 16, 3, 3), (32,)]
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    program = trace(network, inputs, described_target(90), updates=False, varying=False)
    apply_recipe(program, {"hopper_convolution": {"tile": 0}, "fp32_convolution": {"tile": 0}})
    for future in builds.start(program, MULTIPROCESSORS):
        future.result()
    ahead = sorted(built)
    built.clear()
    for call in program.nodes:
        if call.target in (DENSE, DEPTHWISE, HALO, DIRECT):
            args, kwargs = map_arg((call.args, call.kwargs), lambda node: torch.empty_like(value(node), device="cpu"))
            call.target.function(*args, **kwargs)
    assert len(built) == kernels
    assert ahead == sorted(set(built))
