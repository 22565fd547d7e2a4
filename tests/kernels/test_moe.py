import pytest
import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.kernels.moe import expert_layer
from tests.support import expert_layers
from tests.support.expert_layers import CAPACITY, route


def draw(device, **options):
    """Returns a layer's inputs, and the function's."""
    x, router, *weights = inputs = expert_layers.draw(device=device, **options)
    shares, chosen = route(x, router)
    return inputs, [x, chosen, shares, *weights]


def dense(x, chosen, shares, gate, up, down, activation=F.silu):
    """Every expert on every token, in FP64."""
    x, shares, gate, up, down = (tensor.double() for tensor in (x, shares, gate, up, down))
    each = (activation(x @ gate.mT) * (x @ up.mT)) @ down.mT
    is_chosen = chosen == torch.arange(len(gate), device=x.device)[:, None, None]
    return (each * torch.where(is_chosen, shares, 0).sum(2, True)).sum(0)


def assert_near(actual, expected):
    units = 2 if actual.itemsize == 2 else 16
    assert (actual - expected).norm() < units * torch.finfo(actual.dtype).eps * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernels_and_the_op_agree_with_a_dense_layer(dtype, kernel_device):
    _, arguments = draw(kernel_device, dtype=dtype)
    arguments[1][::3, 0] = -1
    arguments[2][::3, 0] = torch.nan
    arguments[1][1] = 2  # twice the same
    for result in (expert_layer.output(*arguments), ops.moe(*arguments)):
        assert result.dtype == dtype
        assert_near(result, dense(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 333, 4001])
def test_a_layer_of_real_proportions(tokens):
    _, arguments = draw("cuda", tokens=tokens, hidden=520, inner=264, dtype=torch.bfloat16, experts=20)
    assert_near(ops.moe(*arguments), dense(*arguments))


def test_a_capacity_keeps_each_expert_s_first_pairs(device):
    inputs, arguments = draw(device, dtype=torch.float32)
    assert_near(ops.moe(*arguments, capacity=CAPACITY), expert_layers.a_capacity(*inputs))
    assert not ops.moe(*arguments, capacity=0).any()


def test_fp8_weights_with_scales_for_blocks(kernel_device):
    _, arguments = draw(kernel_device, dtype=torch.bfloat16)
    stored = [weights.to(torch.float8_e4m3fn) for weights in arguments[3:]]
    scales = [torch.rand(6, len(weights[0]) // 16, 1, device=kernel_device) + 0.5 for weights in stored]
    exact = [weights.double() * own.repeat_interleave(16, 1) for weights, own in zip(stored, scales, strict=True)]
    expected = dense(*arguments[:3], *exact)
    assert_near(ops.moe(*arguments[:3], *stored, scales=scales), expected)
    assert_near(expert_layer.output(*arguments[:3], *stored, *scales), expected)


@pytest.mark.parametrize(("activation", "function"), [("silu", F.silu), ("gelu", F.gelu)])
def test_its_gradients_are_a_dense_layer_s(activation, function, device):
    _, arguments = draw(device, dtype=torch.float32)
    leaves = [tensor.requires_grad_() for tensor in arguments if tensor.is_floating_point()]
    mine = torch.autograd.grad(ops.moe(*arguments, activation=activation).square().sum(), leaves)
    for pair in zip(mine, torch.autograd.grad(dense(*arguments, function).square().sum(), leaves), strict=True):
        assert_near(*pair)


def test_it_compiles_whole_and_names_wrong_arguments(device):
    _, arguments = draw(device, dtype=torch.float32)
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments, capacity=CAPACITY), ops.moe(*arguments, capacity=CAPACITY))
    assert ops.moe(*(tensor[:0] for tensor in arguments[:3]), *arguments[3:]).shape == (0, 32)
    stored = [weights.to(torch.float8_e4m3fn) for weights in arguments[3:]]
    with pytest.raises(TypeError, match="FP8 weights only with their `scales`"):
        ops.moe(*arguments[:3], *stored)
    with pytest.raises(ValueError, match=r"cannot cut gate of \[6, 16, 32\] into equal blocks"):
        ops.moe(*arguments[:3], *stored, scales=[torch.ones(6, 3, 1, device=device)] * 3)
    with pytest.raises(ValueError, match=r"activation is one of .*, not 'swish'"):
        ops.moe(*arguments, activation="swish")
    with pytest.raises(ValueError, match=r"capacity is a number of tokens, not 1\.25"):
        ops.moe(*arguments, capacity=1.25)
