"""Under `exact_fusion`, convolutions keep cuDNN's bits, and other sums see the reference's layouts."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation, value
from kernelarc.compiler.passes.exact_fusion import EXACT_FUSION
from kernelarc.kernels.convolution import same_bits
from tests.families.test_row_kernels import drawn, rewritten

SHAPES = (2, 3, 18, 22), (32, 3, 3, 3), (64, 32, 3, 3), (64, 32, 2, 2), (32, 64, 3, 3), (32,), (64,)
FORM = [1, 1], [1, 1], [1, 1], False, [0, 0], 1


def encoder_and_decoder(x, stem, down, up, head, narrow_bias, wide_bias):
    skipped = F.conv2d(x, stem, narrow_bias, padding=1).relu()
    coarse = F.conv2d(skipped, down, wide_bias, stride=2, padding=1).relu()
    both = torch.cat([F.conv_transpose2d(coarse, up, stride=2), skipped], 1)
    last = F.conv2d(both, head, narrow_bias, padding=1) * 2
    return last.mean((2, 3)), last.view(2, -1)


@pytest.mark.parametrize("turns", [True, False])
def test_convolutions_keep_their_values(device, turns):
    inputs = drawn(torch.bfloat16 if device.type == "cuda" else torch.float32, *SHAPES, device=device)
    program = rewritten(encoder_and_decoder, inputs, EXACT_FUSION, channels_last=turns)
    turned = [node for node in program.nodes if isinstance(node.target, Kernel) and node.target.name == "convolve"]
    assert len(turned) == (3 if turns else 0)
    slack = {"rtol": 0, "atol": 0} if device.type == "cuda" else {"rtol": 1e-4, "atol": 0.1}
    torch.testing.assert_close(run(program, *inputs), encoder_and_decoder(*inputs), **slack)


def test_an_image_is_turned_back_only_for_another_kind_of_sum():
    program = rewritten(encoder_and_decoder, drawn(torch.float32, *SHAPES), EXACT_FUSION, channels_last=True)
    [both] = [node for node in program.nodes if operation(node) == "cat"]
    [mean] = [node for node in program.nodes if operation(node) == "mean"]
    assert value(both).is_contiguous(memory_format=torch.channels_last)
    assert run(program, *drawn(torch.float32, *SHAPES))[1].is_contiguous() and value(mean.args[0]).is_contiguous()


def test_a_depthwise_convolution_keeps_its_bias():
    """PyTorch's own kernel starts its sum from it."""
    inputs = drawn(torch.float32, (2, 8, 9, 9), (8, 1, 3, 3), (8,))
    program = rewritten(lambda *operands: F.conv2d(*operands, groups=8), inputs, EXACT_FUSION, channels_last=True)
    assert [operation(node) for node in program.nodes if node.op == "call_function"] == ["conv2d"]


def test_channels_stay_first_where_the_bits_would_differ(monkeypatch):
    def by_layout(source, *_):
        return torch.full_like(source, float(source.is_contiguous()))

    monkeypatch.setattr(torch, "convolution", by_layout)
    monkeypatch.setattr(same_bits, "_is_same", {})
    operands = drawn(torch.float32, (2, 8, 5, 5), (8, 8, 3, 3))
    result = same_bits.convolve(*(one.contiguous(memory_format=torch.channels_last) for one in operands), *FORM)
    assert result.eq(1).all() and result.is_contiguous(memory_format=torch.channels_last)
