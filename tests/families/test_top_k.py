import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import described_target
from kernelarc.families.top_k import SHORT_TOP_K, TOP_K
from kernelarc.kernels.moe import expert_choice


def traced(reference, scores):
    return trace(reference, [scores], described_target(90), updates=False, varying=False)


def best_of_the_best_groups(scores):
    groups = scores.unflatten(-1, (6, 10))
    kept = groups.topk(2).values.sum(-1).topk(3, sorted=False).indices
    is_kept = torch.zeros_like(groups[..., 0]).scatter(1, kept, 1.0).bool()
    return torch.where(is_kept[..., None], groups, -torch.inf).flatten(1).topk(1)


def test_values_and_unsorted_choices_get_the_kernel():
    torch.manual_seed(0)
    scores = torch.randn(7, 60)
    program = traced(best_of_the_best_groups, scores)
    assert SHORT_TOP_K.apply(program, {})
    assert sum(node.target == TOP_K for node in program.nodes) == 3
    torch.testing.assert_close(tuple(run(program, scores)), tuple(best_of_the_best_groups(scores)))


@pytest.mark.parametrize(
    "reference",
    [
        lambda scores: scores.topk(4).indices,
        lambda scores: scores.topk(4, largest=False).values,
        lambda scores: scores.topk(4, dim=0).values,
        lambda scores: scores.topk(33).values,
    ],
)
def test_other_choices_are_left_alone(reference):
    assert not SHORT_TOP_K.apply(traced(reference, torch.randn(7, 60)), {})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "choices"), [((3, 8), 4), ((5000, 256), 8), ((9000, 1000), 32), ((1, 33), 1)])
def test_unsorted_choices_come_in_pytorch_s_order(shape, choices, dtype):
    torch.manual_seed(0)
    scores = torch.randn(shape, device="cuda").mul(8).round().to(dtype)
    scores.view(-1)[::7] = -torch.inf
    scores.view(-1)[5::91] = torch.nan
    expected = tuple(scores.topk(choices, sorted=False))
    torch.testing.assert_close(expert_choice.top_k(scores, choices, False), expected, rtol=0, atol=0, equal_nan=True)
