"""The move that joins LoRA's thin products to their frozen weight."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.api.backend.training import lora, lora_builds
from kernelarc.kernels.gemm import launch as gemm
from kernelarc.kernels.lora import launch
from kernelarc.ops.lora import adapted_linears, adapted_mlp
from tests.support.backend import compiled

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


@pytest.fixture(autouse=True)
def with_gradients(fresh):
    with torch.enable_grad():
        yield


@pytest.fixture
def fused(graphs, monkeypatch):
    """Lets the move apply on a CPU. Returns the calls that it has put in, each with its number of layers."""
    monkeypatch.setattr(lora, "has_kernels", lambda _: True)
    monkeypatch.setattr(lora_builds, "start", lambda _: None)
    monkeypatch.setattr(lora_builds, "tilings_of", lambda *_: ())

    def calls():
        nodes = [node for graph in graphs for module in graph.modules() for node in module.graph.nodes]
        return [(node.target, len(node.args[1])) for node in nodes if node.target in (adapted_linears, adapted_mlp)]

    return calls


def as_peft(layer, x):
    result = functional.linear(x, layer.weight, layer.bias)
    dropped = functional.dropout(x.to(layer.down.dtype), layer.rate, layer.training)
    return (result + functional.linear(functional.linear(dropped, layer.down), layer.up) * 0.5).to(result.dtype)


def as_loralib(layer, x):
    result = functional.linear(x, layer.weight, bias=layer.bias)
    result += (x @ layer.down.transpose(0, 1) @ layer.up.transpose(0, 1)) * 2
    return result


def as_conv1d(layer, x):
    result = torch.addmm(layer.bias, x.view(-1, x.size(-1)), layer.weight.T).view(*x.shape[:-1], len(layer.bias))
    return functional.linear(functional.linear(x, layer.down) / 4, layer.up) + result


def by_hand(layer, x):
    return torch.add(x.matmul(layer.weight.t()), 3 * torch.matmul(x @ layer.down.T.to(x.dtype), layer.up.mT))


class Layer(nn.Module):
    def __init__(self, inputs=8, outputs=12, rank=4, rate=0.0, spelling=as_peft):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5, requires_grad=False)
        self.bias = nn.Parameter(torch.randn(outputs), requires_grad=False)
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.randn(outputs, rank) / rank**0.5)
        self.rate = rate
        self.spelling = spelling

    def forward(self, x):
        return self.spelling(self, x)


class Block(nn.Module):
    def __init__(self, width=8, inner=12, activation=functional.silu, **settings):
        super().__init__()
        self.heads = nn.ModuleList(Layer(width, width, **settings) for _ in range(4))
        self.gate = Layer(width, inner, **settings)
        self.value = Layer(width, inner, **settings)
        self.last = Layer(inner, width, **settings)
        self.activation = activation

    def forward(self, x):
        query, key, value = (head(x).tanh() for head in self.heads[:3])
        x = x + self.heads[3](query * key + value)
        return x + self.last(self.activation(self.gate(x)) * self.value(x))


def step(call, model, x):
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = call(x)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out))
    return [out.detach(), x.grad, *(one.grad for one in model.parameters() if one.requires_grad)]


def assert_as_eager(model, x, **settings):
    assert_close(step(compiled(model, **settings), model, x), step(model, model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("spelling", [as_loralib, as_conv1d, by_hand])
def test_other_spellings_are_found(fused, spelling):
    assert_as_eager(Layer(spelling=spelling), torch.randn(2, 5, 8))
    assert fused() == [(adapted_linears, 1)]


def test_a_block_of_any_length_becomes_three_calls(fused):
    model = Block()
    assert_as_eager(model, torch.randn(2, 5, 8), dynamic=True)
    assert_as_eager(model, torch.randn(3, 7, 8), dynamic=True)
    assert fused() == [(adapted_linears, 3), (adapted_linears, 1), (adapted_mlp, 3)]
    assert "LoRA adapters run beside their frozen weights (7)" in str(kernelarc.explain(model))


def test_an_adapter_that_the_loss_does_not_use_gets_no_gradient(fused):
    used, unused = Layer(), Layer()
    compiled(lambda x: (used(x), unused(x)))(torch.randn(5, 8))[0].sum().backward()
    assert fused() == [(adapted_linears, 1)] * 2
    assert used.up.grad.any() and unused.up.grad is None


def test_an_mlp_with_another_activation_keeps_it(fused):
    assert_as_eager(Block(activation=functional.gelu), torch.randn(5, 8))
    assert fused()[2:] == [(adapted_linears, 2), (adapted_linears, 1)]


def test_a_tangent_goes_through_plain_calls(fused):
    model = Block()
    call = compiled(model)
    x, tangent = torch.randn(2, 5, 8)
    call(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="with a tangent"):
        found, right = (forward_ad.unpack_dual(one(forward_ad.make_dual(x, tangent))) for one in (call, model))
    assert_close(found, right)
    assert len(fused()) == 3


def with_another_input(layer, x):
    return functional.linear(x, layer.weight) + x.tanh() @ layer.down.T @ layer.up.T


def with_a_used_part(layer, x):
    low = x @ layer.down.T
    return functional.linear(x, layer.weight) + low @ layer.up.T + low.sum()


def with_a_write_between(layer, x):
    x = x * 2
    result = functional.linear(x, layer.weight)
    return result + x.add_(1) @ layer.down.T @ layer.up.T


def with_a_coarser_cast(layer, x):
    return functional.linear(x, layer.weight) + x.bfloat16().float() @ layer.down.T @ layer.up.T


def with_a_trained_weight(layer, x):
    return functional.linear(x, layer.up @ layer.down) + x @ layer.down.T @ layer.up.T


def with_a_part_without_gradients(layer, x):
    with torch.no_grad():
        result = functional.linear(x, layer.weight)
    return result + x @ layer.down.T @ layer.up.T


def test_look_alikes_are_left_alone(fused):
    spellings = [with_another_input, with_a_used_part, with_a_write_between, with_a_coarser_cast]
    spellings += [with_a_trained_weight, with_a_part_without_gradients]
    assert_as_eager(Layer(spelling=lambda layer, x: sum(one(layer, x * 1) for one in spellings)), torch.randn(5, 8))
    assert not fused()


def showing_its_mask(device, dtype):
    """Its result and the gradient of its input are both the mask."""
    layer = Layer(32, 32, rank=32, rate=0.25)
    layer.load_state_dict(
        {"weight": torch.zeros(32, 32), "bias": torch.zeros(32), "down": torch.eye(32), "up": 1.5 * torch.eye(32)}
    )
    return layer.to(device, dtype)


WAYS = {
    "plain": lambda layer: compiled(layer),
    "checkpoint inside": lambda layer: compiled(lambda x: checkpoint(layer, x, use_reentrant=False)),
    "checkpoint outside": lambda layer: lambda x: checkpoint(compiled(layer), x, use_reentrant=False),
    "reentrant outside": lambda layer: lambda x: checkpoint(compiled(layer), x, use_reentrant=True),
}


def check_masks(way, device, dtype):
    layer = showing_its_mask(device, dtype)
    call = WAYS[way](layer)

    def mask():
        x = torch.ones(256, 32, device=device, dtype=dtype, requires_grad=True)
        layer.zero_grad()
        out = call(x)
        out.sum().backward()
        kept = out != 0
        assert_close(out, kept.to(dtype))
        assert_close(x.grad, kept.to(dtype))
        assert_close(layer.down.grad[0], kept.sum(0).to(dtype))
        return kept

    torch.manual_seed(1)
    first = mask()
    assert first.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert (first & mask()).float().mean().item() == pytest.approx(0.75**2, abs=0.03)
    torch.manual_seed(1)
    assert torch.equal(mask(), first)


@pytest.mark.parametrize("way", WAYS)
def test_masks_have_their_rate_change_follow_the_seed_and_serve_both_passes(fused, way):
    check_masks(way, "cpu", torch.float32)
    assert fused()


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_masks_under_inductor(way):
    check_masks(way, "cuda", torch.bfloat16)


def test_an_mlp_with_dropout_has_the_gradient_of_its_result(fused):
    model = Block(rate=0.25, activation=lambda x: functional.gelu(x, approximate="tanh"))
    call = compiled(model)

    def seeded(x):
        torch.manual_seed(1)
        return call(x)

    x = torch.randn(5, 8, requires_grad=True)
    leaves = [x, *(one for one in model.parameters() if one.requires_grad)]
    gradients = torch.autograd.grad(seeded(x).sum(), leaves)
    for leaf, gradient in zip(leaves, gradients, strict=True):
        sums = []
        for distance in (1e-2, -2e-2, 1e-2):
            leaf.data += distance * gradient / gradient.norm()
            sums.append(seeded(x).sum().item())
        assert (sums[0] - sums[1]) / 2e-2 == pytest.approx(gradient.norm().item(), rel=1e-2)
    assert fused()[-1] == (adapted_mlp, 3)


@pytest.mark.gpu
def test_the_kernels_that_are_built_ahead_are_those_that_run(monkeypatch):
    ahead = []
    monkeypatch.setattr(lora_builds, "start", ahead.extend)
    walking = mock.Mock(wraps=launch.walking_kernel)
    summing = mock.Mock(wraps=gemm.kernel)
    monkeypatch.setattr(launch, "walking_kernel", walking)
    monkeypatch.setattr(gemm, "kernel", summing)
    model = Block(264, 520, rank=8, rate=0.1).cuda().bfloat16()
    step(compiled(model), model, torch.randn(321, 264, device="cuda").bfloat16())
    used = {(walking, call.args) for call in walking.call_args_list}
    used |= {
        (summing, call.args[:2]) for call in summing.call_args_list if call.args[0].residual or call.args[0].terms > 1
    }
    assert len(used) > 8
    assert used <= set(ahead)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [8, 64])
def test_every_gradient_is_as_accurate_as_eager(rank):
    model = Block(512, 1408, rank=rank).cuda()
    for frozen in (one for one in model.parameters() if not one.requires_grad):
        frozen.data = frozen.data.bfloat16()
    exact = copy.deepcopy(model).double()
    x = torch.randn(3, 333, 512, device="cuda").bfloat16()
    right = step(exact, exact, x.double())
    mixed = torch.autocast("cuda", torch.bfloat16)
    eager = step(mixed(model.forward), model, x)
    found = step(mixed(compiled(model, dynamic=rank > 8).forward), model, x)
    assert "LoRA" in str(kernelarc.explain(model))
    for ours, theirs, truth in zip(found, eager, right, strict=True):
        assert (ours - truth).norm() <= 1.05 * (theirs - truth).norm()
