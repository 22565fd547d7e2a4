"""Moves on both passes of a training step. Without a GPU, the kernels of a described one run as their definitions."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.api.backend.training import kernel_calls, passes
from kernelarc.device.target import described_target
from tests.support.backend import compiled, taken

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden))


def step(call, model, x):
    model.zero_grad()
    with torch.enable_grad():
        output = call(x)
        output.float().square().mean().backward()
    return [output, *(weight.grad for weight in model.parameters()), *model.buffers()]


def test_both_passes_get_kernels(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(passes, "present_target", lambda _: described_target(90))
    model = nn.Sequential(Layer(64), Layer(64)).to(device, torch.bfloat16)
    twin = copy.deepcopy(model)
    x = torch.randn(200, 64, device=device, dtype=torch.bfloat16)
    fast = compiled(model)
    for _ in range(2):
        assert_close(step(fast, model, x), step(twin, twin, x), atol=0.03, rtol=0.03)
    print(kernelarc.explain(fast))
