"""Gradients through the backend."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.backend import Block, compiled, taken

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


class Heads(nn.Module):
    def __init__(self, has_break):
        super().__init__()
        self.has_break = has_break
        self.parts = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        trunk, main, side, late, written = self.parts
        hidden = trunk(x).tanh()
        apart = side(x)
        if self.has_break:
            torch._dynamo.graph_break()
        first = main(hidden) * 2
        view = first[1:]
        first[2] += written(x)[0]
        return view, late(apart).sin(), late(hidden.detach()).cos(), x.shape[0]


@pytest.mark.parametrize("has_break", [False, True])
def test_only_the_outputs_that_are_used_give_gradients(has_break, monkeypatch):
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, _: aot_eager(graph, inputs))
    heads = Heads(has_break)
    x = torch.randn(4, 4)

    def gradients(model, used):
        heads.zero_grad()
        with torch.enable_grad():
            outputs = model(x)
            sum(outputs[at].sum() for at in used).backward()
        return [weight.grad for weight in heads.parameters()]

    fast = compiled(heads)
    for used in ([0], [1], [2], [0, 2], [0, 1, 2]):
        assert_close(gradients(fast, used), gradients(heads, used))
    heads.parts[3].weight.register_hook(lambda gradient: gradient * 2)
    assert not gradients(fast, [0])[6].any()


@pytest.mark.gpu
def test_on_a_gpu_training_is_right():
    block = Block().cuda()
    x = torch.randn(4, 8, device="cuda")
    with torch.enable_grad():
        found = torch.autograd.grad(compiled(block)(x).sum(), block.inner.weight)
        assert_close(found, torch.autograd.grad(block(x).sum(), block.inner.weight))
    assert taken(block) == [("Inductor", 1)]
