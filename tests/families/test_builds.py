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
from kernelarc.families.hopper_convolution import DENSE, DEPTHWISE
from kernelarc.kernels.convolution import dense, depthwise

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

    for module in (dense, depthwise):
        monkeypatch.setattr(module, "Kernel", kernel)
        monkeypatch.setattr(module, "kernel", module.kernel.__wrapped__)
        monkeypatch.setattr(module, "has_hopper", lambda tensor: True)
    for name in ("_matrix_map", "_window_map", "_weight_map"):
        monkeypatch.setattr(dense, name, lambda *args: b"")
    monkeypatch.setattr(dense, "multiprocessors", lambda device: MULTIPROCESSORS)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return made


@pytest.mark.parametrize("samples", [1, 16])
def test_each_convolution_kernel_is_built_ahead_once(samples, built):
    shapes = [(samples, 3, 48, 48), (32, 3, 4, 4), (32, 32, 3, 3), (32, 1, 3, 3), (32, 16, 3, 3), (32,)]
    inputs = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes]
    program = trace(network, inputs, described_target(90), updates=False, varying=False)
    apply_recipe(program, {"hopper_convolution": {"tile": 0}})
    for future in builds.start(program, MULTIPROCESSORS):
        future.result()
    ahead = sorted(built)
    built.clear()
    for call in program.nodes:
        if call.target in (DENSE, DEPTHWISE):
            args, kwargs = map_arg((call.args, call.kwargs), lambda node: torch.empty_like(value(node), device="cpu"))
            call.target.function(*args, **kwargs)
    assert len(built) == 6
    assert ahead == sorted(set(built))
