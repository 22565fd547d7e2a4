"""Under `exact_fusion`, convolutions keep cuDNN's bits, and other sums see the reference's layouts."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation, value
from kernelarc.compiler.passes import exact_convolutions
from kernelarc.compiler.passes.exact_fusion import EXACT_FUSION
from kernelarc.device import convolution_bits
from kernelarc.device.convolution_bits import Sameness
from tests.families.test_row_kernels import drawn, rewritten

SHAPES = (2, 3, 18, 22), (32, 3, 3, 3), (64, 32, 3, 3), (64, 32, 2, 2), (32, 64, 3, 3), (32,), (64,)


def encoder_and_decoder(x, stem, down, up, head, narrow_bias, wide_bias):
    skipped = F.conv2d(x, stem, narrow_bias, padding=1).relu()
    coarse = F.conv2d(skipped, down, wide_bias, stride=2, padding=1).relu()
    both = torch.cat([F.conv_transpose2d(coarse, up, stride=2), skipped], 1)
    last = F.conv2d(both, head, narrow_bias, padding=1) * 2
    return last.mean((2, 3)), last.view(2, -1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("turns", [True, False])
def test_convolutions_keep_their_bits(dtype, turns):
    inputs = drawn(dtype, *SHAPES, device="cuda")
    program = rewritten(encoder_and_decoder, inputs, EXACT_FUSION, channels_last=turns)
    torch.testing.assert_close(run(program, *inputs), encoder_and_decoder(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("same", [Sameness.ALWAYS, Sameness.WITHOUT_TIES])
def test_an_image_is_turned_back_only_for_another_kind_of_sum(same, monkeypatch):
    monkeypatch.setattr(exact_convolutions, "_sameness", lambda *_: same)
    inputs = drawn(torch.float32, *SHAPES)
    program = rewritten(encoder_and_decoder, inputs, EXACT_FUSION, channels_last=True)
    [both] = [node for node in program.nodes if operation(node) == "cat"]
    [mean] = [node for node in program.nodes if operation(node) == "mean"]
    assert value(both).is_contiguous(memory_format=torch.channels_last)
    assert value(mean.args[0]).is_contiguous()
    torch.testing.assert_close(run(program, *inputs), encoder_and_decoder(*inputs), rtol=1e-4, atol=0.1)


def test_a_reference_whose_channels_are_last_keeps_them_so():
    def pixels(x, weight, bias):
        return F.conv2d(x, weight, bias).relu().permute(0, 2, 3, 1).view(-1, 8).sum(0)

    x, weight, bias = drawn(torch.float32, (2, 4, 9, 9), (8, 4, 3, 3), (8,))
    inputs = [x.contiguous(memory_format=torch.channels_last), weight, bias]
    program = rewritten(pixels, inputs, EXACT_FUSION, channels_last=True)
    torch.testing.assert_close(run(program, *inputs), pixels(*inputs))


def test_a_depthwise_convolution_keeps_its_bias():
    """PyTorch's own kernel starts its sum from it."""
    inputs = drawn(torch.float32, (2, 8, 9, 9), (8, 1, 3, 3), (8,))
    program = rewritten(lambda *operands: F.conv2d(*operands, groups=8), inputs, EXACT_FUSION, channels_last=True)
    assert [operation(node) for node in program.nodes if node.op == "call_function"] == ["conv2d"]


def test_without_ties_both_roundings_to_tf32_go_away_from_zero():
    def away(bits):
        return (bits + 0x1000) >> 13

    def to_even(bits):
        return (bits + 0xFFF + (bits >> 13 & 1)) >> 13

    bits = torch.arange(1 << 15, dtype=torch.int32) + torch.tensor([[1.0], [-3e-20], [7e30]]).view(torch.int32)
    moved = convolution_bits.without_ties(bits.view(torch.float32)).view(torch.int32)
    assert not torch.equal(to_even(bits), away(bits))
    assert torch.equal(to_even(moved), away(bits)) and torch.equal(away(moved), away(bits))
    special = torch.tensor([0.0, -torch.inf, torch.nan, 3.4e38])
    torch.testing.assert_close(convolution_bits.without_ties(special), special, rtol=0, atol=0, equal_nan=True)
