"""Gradients through the backend."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import kernelarc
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
def test_only_the_outputs_that_are_used_give_gradients(has_break, graphs):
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
    for weight in heads.parameters():
        weight.register_hook(lambda gradient: gradient * 2)
    for used in ([0], [1]):
        assert_close(gradients(fast, used), gradients(heads, used))


def test_hooks_before_the_graph_are_not_called_for_an_unused_output(graphs):
    weights = [torch.ones(4, requires_grad=True) for _ in range(2)]
    weights[1].register_hook(lambda gradient: gradient * 2)
    with torch.enable_grad():
        inputs = [weight * 2 for weight in weights]
        inputs[1].register_hook(lambda gradient: gradient * 2)
        compiled(lambda a, b: (a.sin(), b.cos()))(*inputs)[0].sum().backward()
    assert [weight.grad is None for weight in weights] == [False, True]


@pytest.mark.parametrize(
    "side",
    [
        lambda hidden: hidden.sqrt(),
        lambda hidden: (hidden * hidden.log()).sum(),
        lambda hidden: (hidden / hidden.sum(-1, keepdim=True))[1:],
        lambda hidden: (hidden * 1).pow_(0.5) @ hidden.T,
    ],
)
def test_an_unused_output_with_an_infinite_derivative_spoils_no_gradient(side, graphs):
    def function(x):
        hidden = x.square()
        return hidden.sin(), side(hidden)

    def gradient(model, x, used):
        with torch.enable_grad():
            outputs = model(x.requires_grad_())
            return torch.autograd.grad(sum(outputs[at].sum() for at in used), x)

    fast = compiled(function)
    singular = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    assert_close(gradient(fast, singular, [0]), gradient(function, singular, [0]))
    for used in ([1], [0, 1]):
        assert_close(gradient(fast, singular + 1, used), gradient(function, singular + 1, used))


def with_hidden_states(x, weight):
    hidden = (x @ weight).tanh()
    folded = (hidden * 3).view(2, 8)
    return {"hidden": hidden, "row": hidden[0], "folded": folded, "loss": folded.square().sum(), "side": x.sin()}


@pytest.mark.parametrize(
    ("retained", "used", "is_partial"),
    [
        ("hidden", ["loss"], True),
        ("hidden", ["hidden", "folded"], True),
        ("folded", ["folded", "loss"], True),
        ("hidden", ["hidden", "side", "row"], False),
        ("folded", ["folded", "hidden"], False),
        ("loss", ["loss", "hidden"], False),
    ],
)
@pytest.mark.parametrize("way", ["retain_grad", "autograd.grad"])
def test_an_output_s_gradient_is_eager_code_s_or_is_refused(retained, used, is_partial, way, graphs):
    inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]

    @torch.enable_grad()
    def gradient(function):
        outputs = function(*inputs)
        loss = sum(outputs[name].sum() for name in used)
        if way == "autograd.grad":
            return torch.autograd.grad(loss, [outputs[retained]], allow_unused=True)
        outputs[retained].retain_grad()
        loss.backward()
        return outputs[retained].grad

    if is_partial:
        with pytest.raises(RuntimeError, match=f"`{way}` on this output of shape"):
            gradient(compiled(with_hidden_states))
    else:
        assert_close(gradient(compiled(with_hidden_states)), gradient(with_hidden_states))


def test_a_partial_gradient_is_refused_beside_a_weight_s_and_by_its_edge(graphs):
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    with torch.enable_grad():
        outputs, other = (compiled(with_hidden_states)(x, weight) for _ in range(2))
        edge = torch.autograd.graph.get_gradient_edge(outputs.pop("hidden"))
        with pytest.raises(RuntimeError, match=r"`autograd.grad` on this output of shape \[4, 4\]"):
            torch.autograd.grad(outputs["loss"], [weight, edge])
        assert torch.autograd.grad(other["loss"], [edge], allow_unused=True) == (None,)


def test_a_compiled_function_may_call_backward_after_that(graphs):
    def step(x, weight):
        with_hidden_states(x, weight)["loss"].backward(inputs=[weight])

    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    with torch.enable_grad():
        expected = torch.autograd.grad(compiled(with_hidden_states)(x, weight)["loss"], weight)
        fast = compiled(step)
        fast(x, weight)
    assert_close([weight.grad], list(expected))
    assert "backward_passes" not in str(kernelarc.explain(fast))


@pytest.mark.parametrize(("used", "is_partial"), [("loss", True), ("row", False)])
def test_a_hook_gets_eager_code_s_gradient_or_is_refused_though_its_tensor_is_gone(used, is_partial, graphs):
    inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]

    @torch.enable_grad()
    def gradients(function):
        outputs = function(*inputs)
        outputs["hidden"].register_hook(lambda gradient: gradient / 2)
        loss = outputs[used].sum()
        del outputs
        return torch.autograd.grad(loss, inputs)

    if is_partial:
        with pytest.raises(RuntimeError, match=r"A hook on this output of shape \[4, 4\]"):
            gradients(compiled(with_hidden_states))
    else:
        assert_close(gradients(compiled(with_hidden_states)), gradients(with_hidden_states))


def test_an_input_that_is_updated_counts_as_an_output(graphs):
    with torch.enable_grad():
        hidden = torch.randn(4, requires_grad=True).clone()
        loss = compiled(lambda x: x.mul_(2).sin().sum())(hidden)
        hidden.retain_grad()
        with pytest.raises(RuntimeError, match="`retain_grad` on this output"):
            (loss + hidden.sum()).backward()


def test_fsdp_may_hook_every_output(graphs, one_process):
    class Scored(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).tanh()
            return hidden, hidden.square().sum()

    model = Scored(4, 4)
    sharded = fully_shard(copy.deepcopy(model), mesh=init_device_mesh("cpu", (1,)))
    x = torch.randn(2, 4)
    with torch.enable_grad():
        model(x)[1].backward()
        compiled(sharded)(x)[1].backward()
    assert graphs
    assert_close(sharded.weight.grad.full_tensor(), model.weight.grad)


def test_a_gradient_that_is_retained_before_its_tensor_is_used_is_whole(graphs):
    def retaining(x):
        hidden = x.tanh()
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    with torch.enable_grad():
        hidden, loss = compiled(retaining)(torch.randn(4, requires_grad=True))
        loss.backward()
    assert_close(hidden.grad, 2 * hidden)


def test_ordinary_layers_get_no_guard_for_unused_outputs(graphs):
    def function(x):
        normed = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return x.sin(), (normed @ normed.T / 8).softmax(-1), nn.functional.normalize(normed).tanh()

    with torch.enable_grad():
        compiled(function)(torch.randn(4, 4, requires_grad=True))
    assert "guard_outputs" not in graphs[0].code


@pytest.mark.gpu
def test_on_a_gpu_training_is_right():
    block = Block().cuda()
    x = torch.randn(4, 8, device="cuda")
    with torch.enable_grad():
        found = torch.autograd.grad(compiled(block)(x).sum(), block.inner.weight)
        assert_close(found, torch.autograd.grad(block(x).sum(), block.inner.weight))
    assert taken(block) == [("Inductor", 1)]


def test_compiled_autograd_may_give_the_backend_a_list_of_tensors():
    block = Block()
    x = torch.randn(4, 8)
    with torch.enable_grad():
        expected = torch.autograd.grad(block(x).square().sum(), block.inner.weight)
        with torch._dynamo.compiled_autograd._enable(compiled):
            compiled(block)(x).square().sum().backward()
    assert_close((block.inner.weight.grad,), expected)
