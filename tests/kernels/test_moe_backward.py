import random

import pytest
import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.kernels.moe import backward, routing

SMALL = backward.Config(32, 32, 128, 2, 32, 32)


def draw(device, tokens=40, experts=5, choices=2, hidden=64, inner=32, dtype=torch.float32):
    torch.manual_seed(0)
    logits, indices = torch.randn(tokens, experts).topk(choices)
    weights = [torch.randn(experts, *shape) * 0.2 for shape in [(inner, hidden), (inner, hidden), (hidden, inner)]]
    tensors = [*torch.randn(2, tokens, hidden), indices, logits.softmax(-1), *weights]
    return [tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in tensors]


def by_autograd(grad_output, x, indices, *rest):
    x, routed, gate, up, down = leaves = [tensor.double().requires_grad_() for tensor in (x, *rest)]
    total = sum(
        (routed * (indices == e)).sum(1, True) * F.linear(F.silu(x @ gate[e].T) * (x @ up[e].T), down[e])
        for e in range(len(gate))
    )
    return torch.autograd.grad(total, leaves, grad_output.double())


def errors(actual, inputs):
    """The largest, over the root mean square of what is not zero."""
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in (inputs[1], *inputs[3:])]
    pairs = zip(actual, by_autograd(*inputs), strict=True)
    return [((mine - exact).abs().max() / exact[exact != 0].square().mean().sqrt()).item() for mine, exact in pairs]


LIMITS = {torch.float32: 2e-5, torch.float16: 1.5e-2, torch.bfloat16: 0.12}


@pytest.mark.parametrize(
    ("sizes", "config"),
    [
        ({}, SMALL),
        ({"dtype": torch.bfloat16}, SMALL),
        ({"tokens": 70, "experts": 2, "hidden": 40, "inner": 50}, SMALL),  # several tiles an expert; no axis is even
        (
            {"tokens": 1, "experts": 9, "choices": 3, "dtype": torch.float16},
            backward.Config(),
        ),  # most experts are empty
        ({"tokens": 33, "experts": 1, "choices": 1}, backward.Config()),  # a tile reaches past the last slot
        *(
            pytest.param(
                {"tokens": 500, "experts": 16, "choices": 8, "hidden": 512, "inner": 256, "dtype": dtype},
                config,
                marks=pytest.mark.gpu,
            )
            for dtype in (torch.float32, torch.bfloat16)
            for config in (backward.Config(), backward.Config(128, 128, 128, 3, 128, 128))
        ),
    ],
)
def test_the_kernels_and_the_op_give_autograd_s_gradients(sizes, config, kernel_device):
    inputs = draw(kernel_device, **sizes)
    assert max(errors(backward.gradients(*inputs, config=config), inputs)) < LIMITS[inputs[0].dtype]
    assert max(errors(ops.moe_backward(*inputs), inputs)) < LIMITS[inputs[0].dtype]


@pytest.mark.parametrize("kind", ["all on one", "dropped", "int32", "transposed"])
def test_any_routing_and_layout(kind, kernel_device):
    inputs = draw(kernel_device)
    if kind == "all on one":
        inputs[2].fill_(3)  # and so every token chooses it twice
    elif kind == "dropped":
        inputs[2][::3, 0] = -1
        inputs[2][1::7] = 5
        inputs[2][2, 0] = (1 << 32) + 1
    elif kind == "int32":
        inputs[2] = inputs[2].int()
    else:
        inputs = [tensor.mT.contiguous().mT for tensor in inputs]
    for result in (backward.gradients(*inputs, config=SMALL), ops.moe_backward(*inputs)):
        assert max(errors(result, inputs)) < LIMITS[torch.float32]
        assert all(not gradient[e].any() for gradient in result[2:] for e in range(5) if e not in inputs[2])
        assert [gradient.stride() for gradient in result[2:]] == [weights.stride() for weights in inputs[4:]]


@pytest.mark.parametrize("scale", [1.0, 1e-20, 1e20])  # FP16 would hold neither of the last
def test_tf32_is_rounded_and_keeps_fp32_s_range(scale, kernel_device):
    inputs = draw(kernel_device)
    inputs[0] *= scale
    result = backward.gradients(*inputs, precision="tf32", config=SMALL)
    for mine, exact in zip(result, by_autograd(*inputs), strict=True):
        assert 1e-4 < (mine - exact).norm() / exact.norm() < 7e-4
        assert abs((mine * exact).sum() / exact.square().sum() - 1) < 2e-4  # each truncation would take 3.5e-4 off


def test_a_nan_stays_a_nan_and_stays_with_its_expert(kernel_device):
    inputs = draw(kernel_device)
    inputs[4].view(torch.int32)[1, 0, 0] = 0x7FFFFFFF  # a GPU's own NaN, which a carry would turn into zero
    grad_hidden, _, grad_gate, *_ = backward.gradients(*inputs, precision="tf32", config=SMALL)
    assert torch.equal(grad_hidden.isnan().any(1), (inputs[2] == 1).any(1))
    assert grad_gate.isnan().flatten(1).any(1).tolist() == [False, True, False, False, False]


def test_nan_in_an_unused_expert_or_a_dropped_token_is_never_read(kernel_device):
    inputs = draw(kernel_device, tokens=6, experts=3)
    inputs[2][inputs[2] == 0] = 1
    inputs[2][0] = -1
    expected = backward.gradients(*inputs, config=SMALL)
    for position in (0, 1, 3, 4, 5, 6):
        inputs[position][0] = torch.nan
    torch.testing.assert_close(backward.gradients(*inputs, config=SMALL), expected, atol=0, rtol=0)


def test_a_gradient_may_be_too_large_for_fp16_until_its_routing_weight_is_applied(kernel_device):
    inputs = draw(kernel_device, tokens=6, experts=3, dtype=torch.float16)
    inputs[0] *= 1e4
    inputs[1] /= 100
    inputs[3] /= 10
    inputs[6] *= 4
    assert (inputs[0].float() @ inputs[6].float()).abs().max() > 1e5
    assert max(errors(backward.gradients(*inputs, config=SMALL), inputs)) < 2 * LIMITS[torch.float16]


@pytest.mark.parametrize("seed", range(4))
def test_the_sort_is_stable_and_its_tiles_cover_each_pair_once(seed, kernel_device):
    rng = random.Random(seed)
    experts = rng.randint(1, 12)
    tile = rng.choice([32, 64, 128])
    skewed = [min(int(rng.expovariate(0.5)), experts) for _ in range(rng.choice([7, 2500]))]
    indices = torch.tensor(skewed, device=kernel_device)
    pairs, spans, tiles = (part.tolist() for part in routing.padded(indices, experts, tile))
    for expert, (_, end) in enumerate(spans):
        covered = [pair for own, first in tiles if own == expert for pair in pairs[first : min(first + tile, end)]]
        wanted = [pair for pair, index in enumerate(skewed) if index == expert]
        assert covered == wanted + [-1] * (-len(wanted) % 32)


def test_offsets_beyond_32_bits(kernel_device):
    inputs = draw(kernel_device, experts=3, dtype=torch.bfloat16)
    far = inputs[4].new_empty(2 * (1 << 30) + 2048).as_strided((3, 32, 64), (1 << 30, 64, 1))  # mostly never touched
    inputs[4] = far.copy_(inputs[4])
    assert max(errors(backward.gradients(*inputs, config=SMALL), inputs)) < LIMITS[torch.bfloat16]


def test_the_op_compiles_whole_and_names_wrong_arguments(device):
    inputs = draw(device)
    compiled = torch.compile(ops.moe_backward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), ops.moe_backward(*inputs), atol=0, rtol=0)
    assert not any(gradient.any() for gradient in ops.moe_backward(*(t[:0] for t in inputs[:4]), *inputs[4:]))
    with pytest.raises(ValueError, match=r"takes down as \[experts=5, hidden=64, inner=32\], not \[5, 32, 64\]"):
        ops.moe_backward(*inputs[:6], inputs[6].mT)
    with pytest.raises(ValueError, match=r"precision is one of .*, not 'fp16'"):
        ops.moe_backward(*inputs, precision="fp16")


def test_the_bundled_reference_is_autograd_s(bundled):
    inputs = draw("cpu")
    assert max(errors(bundled("moe-backward").run(*inputs), inputs)) < LIMITS[torch.float32]
