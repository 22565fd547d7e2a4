"""What a roofline counts."""

import pytest
import torch

from kernelarc.device.ceilings import share_of_16_bit_rate
from kernelarc.guard.survey import take_survey
from kernelarc.problem.reference import Reference
from tests.support.helpers import problem


def observed(expression):
    posed = problem(f"import torch\ndef run(x, w):\n    return {expression}", {"x": [4, 8], "w": [100, 8, 8]})
    return take_survey(Reference(posed, torch.device("cpu"))).observations[0]


@pytest.mark.parametrize(
    ("expression", "matrices"),
    [
        ("x @ w.sum(0) @ w.mean(0)", 100),
        ("x @ w[3] + x @ w[7].T", 2),
        ("(x @ w[torch.tensor([1, 2, 3])]).sum(0)", 3),
        ("(x @ w.double()[torch.tensor([1, 2, 3])].float()).sum(0)", 3),
        ("x @ w.double().sum(0).float()", 100),
    ],
)
def test_only_the_weights_that_are_read_count(expression, matrices):
    assert observed(expression).moved_bytes == 4 * (32 + 64 * matrices + 32)


@pytest.mark.parametrize(
    ("expression", "share"),
    [
        ("x @ w[0]", 1 / 3),
        ("x.to(torch.float8_e4m3fn).float() @ w[0]", 2),
        ("torch.conv1d(x.T, w[0, :, :, None])", 1 / 2),
    ],
)
def test_the_rate_is_that_of_the_tensor_cores_that_suit_the_numbers(expression, share):
    seen = observed(expression)
    assert share_of_16_bit_rate(90, seen.dtype, seen.bits) == share
    assert share_of_16_bit_rate(75, torch.float32, None) == 0
