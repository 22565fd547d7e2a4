"""The backend follows changes to a model, its classes and torch that come after the first call."""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernelarc.runtime.guards import add_missing_guards
from tests.support.backend import Block, compiled

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


def guarding(graph, inputs):
    add_missing_guards()
    return graph


class Heir(Block):
    pass


def negating_linears(module, *inputs):
    output = module.forward(*inputs)
    return -output if isinstance(module, nn.Linear) else output


CHANGES = {
    "a class attribute": lambda block: (Block, "gain", 3.0),
    "an attribute over a class default": lambda block: (block, "gain", 3.0),
    "a field of a settings object": lambda block: (block.settings, "scale", 3.0),
    "a method": lambda block: (Block, "finish", lambda self, x: x - 5),
    "a method over an inherited one": lambda block: (Heir, "finish", lambda self, x: x - 5),
    "a method on the instance": lambda block: (block, "finish", lambda x: x - 5),
    "a submodule's forward": lambda block: (block.inner, "forward", lambda x: x * 2),
    "a library's forward": lambda block: (nn.Linear, "forward", lambda self, x: x * 2),
    "a module's call": lambda block: (nn.Linear, "__call__", lambda self, x: x * 2),
    "a method of all modules": lambda block: (nn.Module, "_call_impl", negating_linears),
    "a function of torch": lambda block: (nn.functional, "linear", lambda x, weight, bias: x @ weight),
    "a method of tensors": lambda block: (torch.Tensor, "tanh", lambda x: x.sin()),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_followed(what, inductor, monkeypatch):
    block = Heir()
    fast = compiled(block)
    x = torch.randn(4, 8)
    before = fast(x)
    monkeypatch.setattr(*CHANGES[what](block))
    assert_close(fast(x), block(x))
    assert not torch.allclose(block(x), before)


class Helper:
    @staticmethod
    def first(x):
        return x.sin()

    def second(self, x):
        return x.cos()

    def third(self, x):
        return x.exp()


class Assistant(Helper):
    def third(self, x):
        return super().third(x) + 1


@pytest.mark.parametrize(("owner", "name"), [(Helper, "first"), (Assistant, "second"), (Helper, "third")])
def test_a_class_that_no_input_has_is_followed(owner, name, monkeypatch):
    def function(x):
        return Assistant().third(Assistant().second(Helper.first(x)))

    fast = torch.compile(function, backend=guarding)
    x = torch.ones(4)
    before = fast(x)
    monkeypatch.setattr(owner, name, lambda *given: given[-1] * 5)
    assert_close(fast(x), function(x))
    assert not torch.allclose(function(x), before)


def test_an_environment_variable_that_is_set_later_is_followed(inductor, monkeypatch):
    monkeypatch.delenv("SOME_SCALE", raising=False)
    fast = compiled(lambda x: x.sin() * int(os.getenv("SOME_SCALE", "1")))
    x = torch.ones(4)
    assert_close(fast(x), x.sin())
    monkeypatch.setenv("SOME_SCALE", "3")
    assert_close(fast(x), x.sin() * 3)


HOOKS = {
    "after": lambda module: module.register_forward_hook(lambda module, inputs, output: -output),
    "before": lambda module: module.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,)),
    "after, with keywords": lambda module: module.register_forward_hook(lambda *given: given[3] * 2, with_kwargs=True),
    "before, with keywords": lambda module: module.register_forward_pre_hook(
        lambda module, inputs, keywords: ((inputs[0] * 3,), keywords), with_kwargs=True
    ),
}


@pytest.mark.parametrize("first", HOOKS)
def test_each_hook_added_later_runs(first, inductor):
    block = Block()
    fast = compiled(block)
    x = torch.randn(4, 8)
    for name in sorted(HOOKS, key=lambda name: name != first):
        before = fast(x)
        HOOKS[name](block.inner)
        assert_close(fast(x), block(x))
        assert not torch.allclose(block(x), before)


@pytest.mark.parametrize("is_enabled_outside", [True, False])
@pytest.mark.parametrize("layer", [nn.Tanh, nn.Identity])  # Dynamo drops a change of mode around no operator
def test_a_backward_hook_added_later_runs_wherever_gradients_are_enabled(layer, is_enabled_outside):
    def function(x):
        other = x.sin()
        with torch.enable_grad():
            return module(x), other

    def gradient(call):
        with torch.set_grad_enabled(is_enabled_outside):
            output, _ = call(x)
        return torch.autograd.grad(output, x, torch.ones_like(output))

    module = layer()
    fast = torch.compile(function, backend=guarding)
    x = torch.randn(4, requires_grad=True)
    [before] = gradient(fast)
    module.register_full_backward_pre_hook(lambda module, given: (-given[0],))
    assert_close(gradient(fast), (-before,))


@pytest.mark.parametrize("change", ["a hook", "a method"])
@pytest.mark.parametrize("breaks", [True, False])
def test_a_change_is_followed_in_code_that_ran_no_operator(breaks, change, inductor, monkeypatch):
    def function(x):
        with torch.enable_grad():
            y = module(x)
        if breaks:
            torch._dynamo.graph_break()
        return [y]

    module = nn.Identity()
    fast = compiled(function)
    x = torch.ones(4)
    assert_close(fast(x), [x])
    if change == "a hook":
        module.register_forward_hook(lambda module, inputs, output: -output)
    else:
        monkeypatch.setattr(nn.Identity, "forward", lambda module, given: -given)
    assert_close(fast(x), [-x])
